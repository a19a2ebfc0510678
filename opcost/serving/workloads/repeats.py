"""Which earlier request each one repeats, and how far, from what a trace records."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from opcost.features.ops.declaration import Floats
from opcost.serving.workloads.history import History
from opcost.serving.workloads.prefixes import NO_SOURCE, Prefix, prefixes_from
from opcost.serving.workloads.traffic import Traffic

# OpenAI counts cached tokens in steps of this many.
_CACHED_STEP = 128
_CANDIDATES = 8
# Any large odd number, so that a block's place changes its hash.
_PLACE_FACTOR = 0x9E3779B97F4A7C1


class HashedRepeats:
    """Takes requests one by one. Equal hashes mean equal text only behind equal hashes."""

    def __init__(self) -> None:
        self._sources: list[int] = []
        self._shared_lens: list[int] = []
        # By request: its prompt's and answer's lengths, its whole blocks, and the hash of them all.
        self._requests: list[tuple[int, int, int, int]] = []
        self._first_with: dict[int, int] = {}

    def forget(self) -> None:
        """The hashes to come mean other text than the same ones did so far."""
        self._first_with = {}

    def add(self, input_len: int, output_len: int, hashes: Sequence[Hashable], block_tokens: int, last: int) -> None:
        """`last` is the turn before it, whose answer no hash covers but which a longer prompt repeats."""
        blocks = np.fromiter(map(hash, hashes), dtype=np.int64, count=len(hashes))
        running = [0, *np.cumsum(pd.util.hash_array(blocks + _PLACE_FACTOR * np.arange(len(blocks)))).tolist()]
        matched = bisect_left(running, True, 1, key=lambda each: each not in self._first_with) - 1
        source = self._first_with[running[matched]] if matched else NO_SOURCE
        shared = min(matched * block_tokens, input_len, self._requests[source][0]) if matched else 0
        if last != NO_SOURCE:
            prompt_len, answer_len, whole, whole_hash = self._requests[last]
            repeated = prompt_len + answer_len * (input_len >= prompt_len + answer_len)
            if running[whole : whole + 1] == [whole_hash] and shared < repeated <= input_len:
                source, shared = last, repeated
        self._first_with |= dict.fromkeys(running[matched + 1 :], len(self._requests))
        whole = min(input_len // block_tokens, len(hashes))
        self._requests.append((input_len, output_len, whole, running[whole]))
        self._sources.append(source)
        self._shared_lens.append(shared)

    def prefixes(self) -> list[Prefix]:
        return prefixes_from(self._sources, self._shared_lens)


def last_turns(traffic: Traffic) -> list[int]:
    if not traffic.turns:
        return [NO_SOURCE] * len(traffic)
    return [rows[0] if rows else NO_SOURCE for rows in traffic.turns.waits_for]


def with_counted_repeats(traffic: Traffic, shared_lens: Floats) -> Traffic:
    """Each turn repeats so many tokens of the last, or with NaN all that fit.

    Tokens that no last turn explains were cached before the trace began, and equal counts are taken as equal text.
    """
    sources = np.array(last_turns(traffic))
    is_later = sources != NO_SOURCE
    fitting = np.minimum((traffic.input_len + traffic.output_len)[sources], traffic.input_len)
    shared = np.where(is_later, np.fmin(shared_lens, fitting), np.nan_to_num(shared_lens)).astype(np.int64)
    rows = np.flatnonzero(~is_later & (shared > 0)).tolist()
    known: dict[int, Prefix] = {row: ((len(traffic) + int(shared[row]), int(shared[row])),) for row in rows}
    traffic = replace(traffic, prefixes=prefixes_from(sources.tolist(), shared.tolist(), known))
    if not known:
        return traffic
    earlier = list(dict.fromkeys(known.values()))[::-1]
    lengths = np.array([prefix[0][1] for prefix in earlier])
    ones = np.ones_like(lengths)
    history = History(input_len=lengths, output_len=ones, prefixes=earlier, session=-ones)
    return replace(traffic, history=history)


def likely_sessions(traffic: Traffic, cached_lens: Floats) -> list[int]:
    """A request carries on the latest one whose text its cached tokens end in, if it holds that one's answer too.

    It must have more cached than that one had, or they might share no more than a system prompt.
    """
    cached = np.nan_to_num(cached_lens).astype(np.int64).tolist()
    input_len = traffic.input_len.tolist()
    ends = (traffic.input_len + traffic.output_len).tolist()
    ending_near: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_CANDIDATES))
    carried_on: set[int] = set()
    sessions: list[int] = []
    for row, tokens in enumerate(cached):
        candidates = (each for each in reversed(ending_near[tokens // _CACHED_STEP]) if each not in carried_on)
        last = next((each for each in candidates if cached[each] < tokens <= ends[each] <= input_len[row]), NO_SOURCE)
        carried_on.add(last)
        sessions.append(row if last == NO_SOURCE else sessions[last])
        for step in range(input_len[row] // _CACHED_STEP, ends[row] // _CACHED_STEP + 1):
            ending_near[step].append(row)
    return sessions
