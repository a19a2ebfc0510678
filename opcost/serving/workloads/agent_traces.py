"""AgentX's traces: one session a line, whose requests may nest those of sub-agents."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opcost.errors import InputError
from opcost.files.text import decode, json_text, json_values
from opcost.serving.workloads.prefixes import NO_SOURCE
from opcost.serving.workloads.repeats import HashedRepeats
from opcost.serving.workloads.traffic import Traffic
from opcost.serving.workloads.turns import Turns
from opcost.values import amount, count

_HEAD_BYTES = 65536
_USUAL_BLOCK_TOKENS = 64
_TOKENS = count(least=0)
_BLOCK_TOKENS = count()
_SECONDS = amount(1e8, least=0)


def is_agent_trace(content: bytes) -> bool:
    return bool(re.search(rb'[{,]\s*"requests"\s*:\s*\[', content[:_HEAD_BYTES].replace(b"\0", b"")))


def _seconds(entry: Mapping[str, Any], key: str) -> float | None:
    return None if entry.get(key) is None else _SECONDS.parse(key, entry[key])


def _entries(holder: object) -> list[Mapping[str, Any]]:
    entries = holder.get("requests") if isinstance(holder, Mapping) else None
    if not isinstance(entries, list) or not all(isinstance(each, Mapping) for each in entries):
        raise InputError("requests must be a list of objects.")
    return entries


@dataclass
class _Reader:
    """Lists are by request."""

    session: list[int] = field(default_factory=list)
    number: list[int] = field(default_factory=list)
    lengths: list[tuple[int, int]] = field(default_factory=list)
    waits_for: list[tuple[int, ...]] = field(default_factory=list)
    think_s: list[float] = field(default_factory=list)
    ended_s: list[float] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    repeats: HashedRepeats = field(default_factory=HashedRepeats)
    failures: int = 0
    block_tokens: int = _USUAL_BLOCK_TOKENS

    def read_session(self, record: Any) -> None:
        entries = _entries(record)
        self.block_tokens = _BLOCK_TOKENS.parse("block_size", record.get("block_size") or _USUAL_BLOCK_TOKENS)
        self.repeats.forget()
        self.names.append(str(record.get("id", len(self.names) + 1)))
        self._read_agent(entries, NO_SOURCE, 0.0)

    def _read_agent(self, entries: list[Mapping[str, Any]], caller: int, start_s: float) -> int:
        """Return its last request. It waits for those of its sub-agents that had ended when it went on."""
        last = NO_SOURCE
        sub_agents: list[int] = []
        # Some traces count a sub-agent's times from its own start.
        origin_s = start_s if entries and (_seconds(entries[0], "t") or 0.0) < start_s else 0.0
        for entry in entries:
            sent_s = origin_s + (_seconds(entry, "t") or 0.0)
            before = caller if last == NO_SOURCE else last
            if "requests" in entry:
                sub_agents.append(self._read_agent(_entries(entry), before, sent_s))
                continue
            ended = [row for row in sub_agents if row != NO_SOURCE and self.ended_s[row] <= sent_s]
            if self._add(entry, sent_s, last, tuple(row for row in (before, *ended) if row != NO_SOURCE)):
                sub_agents = [row for row in sub_agents if row not in ended]
                last = len(self.session) - 1
        return last

    def _add(self, entry: Mapping[str, Any], sent_s: float, last: int, waits_for: tuple[int, ...]) -> bool:
        input_len, output_len = (_TOKENS.parse(key, entry.get(key, "")) for key in ("in", "out"))
        hashes = entry.get("hash_ids") or []
        if not isinstance(hashes, list) or not set(map(type, hashes)) <= {int, float, str}:
            raise InputError("hash_ids must be a list of numbers.")
        if not (input_len and output_len):
            self.failures += 1
            return False
        think_s = _seconds(entry, "think_time") if waits_for == (last,) else None
        if think_s is None:
            think_s = max(sent_s - max((self.ended_s[row] for row in waits_for), default=sent_s), 0.0)
        self.repeats.add(input_len, output_len, hashes, self.block_tokens, last)
        is_first = not self.session or self.session[-1] != len(self.names) - 1
        self.number.append(0 if is_first else self.number[-1] + 1)
        self.session.append(len(self.names) - 1)
        self.lengths.append((input_len, output_len))
        self.waits_for.append(waits_for)
        self.think_s.append(think_s)
        self.ended_s.append(sent_s + (_seconds(entry, "api_time") or 0.0))
        return True


def read_agent_trace(content: bytes, path: Path) -> tuple[Traffic, int]:
    """The sessions, which have no common clock, and how many requests failed."""
    reader = _Reader()
    for line, value in json_values(json_text(text := decode(content, path)) or text, path):
        try:
            for record in value if isinstance(value, list) else [value]:
                reader.read_session(record)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from error
    if not reader.session:
        raise InputError(f"{path}: no request has both input and output tokens.")
    input_len, output_len = np.array(reader.lengths).T
    turns = Turns(
        session=np.array(reader.session),
        number=np.array(reader.number),
        waits_for=reader.waits_for,
        think_ms=1000 * np.array(reader.think_s),
        names=reader.names,
    )
    traffic = Traffic(
        arrival_ms=np.zeros(len(input_len)),
        input_len=input_len,
        output_len=output_len,
        prefixes=reader.repeats.prefixes(),
        turns=turns,
    )
    return traffic, reader.failures
