"""The columns of a trace that is a table, under all the names that they go by."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats, Ints
from opcost.files.sheet import Sheet, header_key
from opcost.files.trace_times import MS_PER_UNIT, read_arrivals_ms
from opcost.values import MAX_COUNT

_TIME_NAMES = ("arrival", "arrival_time", "arrived_at", "timestamp")
# The formats whose time column states no unit: the columns that mark each, and its unit in milliseconds.
_KNOWN_UNITS = (
    ({"timestamp", "chat_id", "input_length"}, 1000.0),  # Bailian
    ({"timestamp", "input_length", "hash_ids"}, 1.0),  # Mooncake
    ({"timestamp", "input_length", "session_id", "delay"}, 1.0),  # Mooncake, as AIPerf writes it
    ({"timestamp", "request_tokens", "response_tokens"}, 1000.0),  # BurstGPT
    ({"arrived_at", "num_prefill_tokens"}, 1000.0),  # Vidur
)
_NAMES = {
    "arrival_s": (*_TIME_NAMES, *(f"{name}_{unit}" for name in _TIME_NAMES for unit in MS_PER_UNIT)),
    "created": ("created_at",),
    "input_len": (
        *("input_length", "input_tokens", "context_tokens", "contexttokens", "request_tokens", "prompt_len"),
        *("prompt_tokens", "num_prefill_tokens", "isl", "input_tokens_total"),
    ),
    "output_len": (
        *("output_length", "output_tokens", "generated_tokens", "generatedtokens", "response_tokens"),
        *("completion_tokens", "num_decode_tokens", "osl"),
    ),
    "session": ("session_id", "conversation_id"),
    "think_s": ("think_time_s", "think_time", "delay_s"),
    "think_ms": ("think_time_ms", "delay", "delay_ms"),
    "shared_len": ("prefix_tokens",),
    "cached_tokens": (),
    "usage": (),
    "chat_id": (),
    "parent_chat_id": (),
    "hash_ids": (),
    "num_images": ("numimages",),
}
ALIASES = {alias: name for name, aliases in _NAMES.items() for alias in (name, *aliases)}
# The keys of a `usage` record that add up to each column. Anthropic's input tokens lack the cached ones.
_USAGE_KEYS = {
    "input_len": ("prompt_tokens|input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    "output_len": ("completion_tokens|output_tokens",),
    "cached_tokens": ("cached_tokens|cache_read_input_tokens",),
}
# The prompt tokens that one hash stands for.
_MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16


def _hashes(cell: object) -> list[str] | None:
    if isinstance(cell, list | tuple | np.ndarray):
        return [str(each) for each in cell]
    if not isinstance(cell, str):
        return [] if pd.isna(cell) else [str(cell).removesuffix(".0")]
    cell = re.sub(r"\.0\b", "", cell)
    return re.findall(r"-?\w+", cell) if re.fullmatch(r"[\w\s,;|\[\]()'\"-]*", cell) else None


def _with_usage_unpacked(sheet: Sheet, header: str) -> Sheet:
    """A request that failed has no usage, and so no tokens."""
    usage = sheet.cells[header].astype("str").fillna("")

    def found(keys: str) -> pd.Series:
        return usage.str.extract(rf"""["'](?:{keys})["']\s*:\s*["']?([^,}}"']+)""")[0]

    def counted(keys: str) -> Floats:
        header = f"usage.{keys.partition('|')[0]}"
        return np.nan_to_num(replace(sheet, cells=found(keys).to_frame(header)).numbers(header, whole=True))

    # Proxies that give both spellings already count the cached tokens in `prompt_tokens`.
    is_whole = found("prompt_tokens").notna().to_numpy()
    columns = {
        name: counted(first) + ~is_whole * sum(map(counted, others)) for name, (first, *others) in _USAGE_KEYS.items()
    }
    others = [each for each in sheet.cells.columns if ALIASES.get(header_key(each)) not in columns]
    return replace(sheet, cells=sheet.cells[others].assign(**columns))


@dataclass(frozen=True)
class TraceColumns:
    sheet: Sheet

    @classmethod
    def of(cls, sheet: Sheet) -> TraceColumns:
        columns = cls(sheet)
        if columns.has("usage") and not columns.has("input_len"):
            columns = cls(_with_usage_unpacked(sheet, columns.headers["usage"]))
        if missing := [name for name in ("input_len", "output_len") if not columns.has(name)]:
            found = ", ".join(map(str, sheet.cells.columns[:8]))
            raise InputError(
                f"{sheet.origin}: no column gives {' or '.join(missing)} (it has {found}). Use arrival_s, input_len and"
                " output_len, or a trace from Azure, Mooncake or BurstGPT."
            )
        return columns

    @cached_property
    def headers(self) -> dict[str, str]:
        return self.sheet.headers(ALIASES)

    @cached_property
    def keys(self) -> set[str]:
        return set(map(header_key, self.sheet.cells.columns))

    def has(self, name: str) -> bool:
        return name in self.headers

    @property
    def time_header(self) -> str | None:
        return self.headers.get("arrival_s") or self.headers.get("created")

    def select(self, rows: object) -> TraceColumns:
        return TraceColumns(self.sheet.select(rows))

    def numbers(self, name: str, *, whole: bool = False) -> Floats:
        """NaN for a blank cell, and throughout if there is no such column."""
        if not self.has(name):
            return np.full(len(self.sheet.cells), np.nan)
        return self.sheet.numbers(self.headers[name], whole=whole)

    def labels(self, name: str) -> pd.Series:
        """A spreadsheet may have turned the label 7 into 7.0."""
        return self.sheet.labels(self.headers.get(name), lambda text: re.sub(r"^(-?\d+)\.0$", r"\1", text))

    def token_counts(self, name: str) -> Ints:
        counts = self.numbers(name, whole=True)
        header = self.headers[name]
        if np.isnan(counts).any():
            raise self.sheet.error(np.isnan(counts), header, "the cell is blank")
        if (counts > MAX_COUNT).any():
            raise self.sheet.error(counts > MAX_COUNT, header, f"{{value}} is over the limit of {MAX_COUNT:,} tokens")
        return counts.astype(np.int64)

    def think_ms(self) -> Floats:
        return self.numbers("think_ms") if self.has("think_ms") else 1000 * self.numbers("think_s")

    def arrivals_ms(self, may_be_blank: object) -> Floats:
        """From any start, and NaN where a cell may be blank and is."""
        header = self.time_header
        assert header is not None
        key = header_key(header)
        of_format = next((ms for columns, ms in _KNOWN_UNITS if key in columns and columns <= self.keys), None)
        is_timed = ~np.asarray(may_be_blank)
        if not is_timed.all():
            is_timed |= (self.sheet.labels(header, str) != "").to_numpy()
        times_ms = np.full(len(is_timed), np.nan)
        ms_per_unit = MS_PER_UNIT.get(key.rpartition("_")[2], of_format)
        times_ms[is_timed] = read_arrivals_ms(self.sheet.select(is_timed), header, ms_per_unit)
        return times_ms

    @property
    def hashed_tokens(self) -> int:
        return _BAILIAN_BLOCK_TOKENS if self.has("chat_id") else _MOONCAKE_BLOCK_TOKENS

    def hashes(self, row: int, cell: object, input_len: int) -> list[str]:
        hashes = _hashes(cell)
        if hashes is None or len(hashes) > -(-input_len // self.hashed_tokens) + 1:
            cause = f"{{value}} is not a list with one hash for each {self.hashed_tokens} prompt tokens"
            raise self.sheet.error(np.arange(len(self.sheet.cells)) == row, self.headers["hash_ids"], cause)
        return hashes
