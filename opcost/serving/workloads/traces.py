"""Traces and tables of lengths: our own, Azure's, Mooncake's and BurstGPT's, told apart by their columns."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats, Ints
from opcost.files.reads import file_stamp
from opcost.files.sheet import Sheet, header_key
from opcost.files.tabular import read_sheet
from opcost.files.trace_times import MS_PER_UNIT, describe_span, read_arrivals_ms
from opcost.serving.workloads.traffic import Prefix, Traffic
from opcost.spec.workload import MAX_REQUESTS
from opcost.values import MAX_COUNT

_TIME_NAMES = ("arrival", "arrival_time", "arrived_at", "timestamp")
# The formats whose time column states no unit: the columns that mark each, and its unit in milliseconds.
_KNOWN_UNITS = (
    ({"timestamp", "chat_id", "input_length"}, 1000.0),  # Bailian
    ({"timestamp", "input_length", "hash_ids"}, 1.0),  # Mooncake
    ({"timestamp", "request_tokens", "response_tokens"}, 1000.0),  # BurstGPT
    ({"arrived_at", "num_prefill_tokens"}, 1000.0),  # Vidur
)
_NAMES = {
    "arrival_s": (*_TIME_NAMES, *(f"{name}_{unit}" for name in _TIME_NAMES for unit in MS_PER_UNIT)),
    "input_len": (
        *("input_length", "input_tokens", "context_tokens", "contexttokens", "request_tokens", "prompt_len"),
        *("prompt_tokens", "num_prefill_tokens", "isl"),
    ),
    "output_len": (
        *("output_length", "output_tokens", "generated_tokens", "generatedtokens", "response_tokens"),
        *("completion_tokens", "num_decode_tokens", "osl"),
    ),
    "hash_ids": (),
    "num_images": ("numimages",),
}
_ALIASES = {alias: name for name, aliases in _NAMES.items() for alias in (name, *aliases)}
# Mooncake gives one hash for each block of this many prompt tokens.
_HASHED_TOKENS = 512


def read_trace(path: Path, first: int | None = None) -> Traffic:
    """The requests in order of arrival, from time 0. `first` keeps only so many."""
    traffic = _read(path, file_stamp(path), True)
    if first and first > len(traffic):
        traffic = replace(traffic, notes=(*traffic.notes, f"the trace has only {len(traffic):,} requests."))
    elif first:
        traffic = traffic.take(np.arange(first))
    if len(traffic) > MAX_REQUESTS:
        raise InputError(
            f"{path}: it has {len(traffic):,} requests; the limit is {MAX_REQUESTS:,}. Take fewer with --requests."
        )
    return traffic


def read_lengths(path: Path) -> Traffic:
    """The length pairs of a table or a trace, with no arrivals or hashes."""
    return _read(path, file_stamp(path), False)


@lru_cache(maxsize=2)  # a search or a load curve replays one file many times
def _read(path: Path, _file_stamp: object, with_arrivals: bool) -> Traffic:
    sheet = read_sheet(path, set(_ALIASES))
    headers = sheet.headers(_ALIASES)
    _require_columns(sheet, headers, with_arrivals)
    input_len = _token_counts(sheet, headers["input_len"])
    output_len = _token_counts(sheet, headers["output_len"])
    notes = [f"{path.name}: skipped: {reason} ({rows:,})." for reason, rows in sheet.skipped.items()]
    served = (input_len > 0) & (output_len > 0)
    if not served.any():
        raise InputError(f"{path}: no row has both input and output tokens.")
    if not served.all():
        notes.append(f"{path.name}: rows with no input or output tokens are failures, and left out ({sum(~served):,}).")
    if "num_images" in headers and np.nansum(sheet.numbers(headers["num_images"])):
        notes.append(f"{path.name}: images are not modelled; only each request's tokens count.")
    traffic = Traffic(arrival_ms=np.zeros(len(served)), input_len=input_len, output_len=output_len, notes=tuple(notes))
    if not with_arrivals:
        return traffic.take(np.flatnonzero(served))
    arrival_ms = _arrivals_ms(sheet, headers)
    prefixes = _prefixes(sheet, headers["hash_ids"], input_len) if "hash_ids" in headers else ()
    order = np.argsort(arrival_ms, kind="stable")
    traffic = replace(traffic, arrival_ms=arrival_ms - arrival_ms[served].min(), prefixes=prefixes)
    traffic = traffic.take(order[served[order]])
    span = f"{path.name}: read {len(traffic):,} requests that span {describe_span(traffic.arrival_ms[-1])}."
    return replace(traffic, notes=(span, *traffic.notes))


def _require_columns(sheet: Sheet, headers: dict[str, str], with_arrivals: bool) -> None:
    if "input_len" not in headers or "output_len" not in headers:
        missing = " or ".join(name for name in ("input_len", "output_len") if name not in headers)
        found = ", ".join(map(str, sheet.cells.columns[:8]))
        raise InputError(
            f"{sheet.origin}: no column gives {missing} (it has {found}). Use arrival_s, input_len and output_len,"
            " or a trace from Azure, Mooncake or BurstGPT."
        )
    if with_arrivals and "arrival_s" not in headers:
        raise InputError(f"{sheet.origin}: no column gives arrival_s. To draw its lengths only, give it as --lengths.")


def _token_counts(sheet: Sheet, header: str) -> Ints:
    counts = sheet.numbers(header, whole=True)
    if np.isnan(counts).any():
        raise sheet.error(np.isnan(counts), header, "the cell is blank")
    if (counts > MAX_COUNT).any():
        raise sheet.error(counts > MAX_COUNT, header, f"{{value}} is over the limit of {MAX_COUNT:,} tokens")
    return counts.astype(np.int64)


def _arrivals_ms(sheet: Sheet, headers: dict[str, str]) -> Floats:
    keys = set(map(header_key, sheet.cells.columns))
    key = header_key(headers["arrival_s"])
    of_format = next((ms for columns, ms in _KNOWN_UNITS if key in columns and columns <= keys), None)
    return read_arrivals_ms(sheet, headers["arrival_s"], MS_PER_UNIT.get(key.rpartition("_")[2], of_format))


def _hashes(cell: object) -> list[str] | None:
    if isinstance(cell, list | tuple | np.ndarray):
        return [str(each) for each in cell]
    if not isinstance(cell, str):
        return [] if pd.isna(cell) else [str(cell).removesuffix(".0")]
    cell = re.sub(r"\.0\b", "", cell)
    return re.findall(r"-?\w+", cell) if re.fullmatch(r"[\w\s,;|\[\]()'\"-]*", cell) else None


def _prefixes(sheet: Sheet, header: str, input_len: Ints) -> list[Prefix]:
    """A block is shared only behind the same blocks, so its key is made from the key before it."""
    parts: dict[tuple[int, str, int], tuple[int, int]] = {}
    prefixes = []
    for row, (cell, length) in enumerate(zip(sheet.cells[header].tolist(), input_len.tolist(), strict=True)):
        hashes = _hashes(cell)
        if hashes is None or len(hashes) > -(-length // _HASHED_TOKENS) + 1:
            cause = f"{{value}} is not a list with one hash for each {_HASHED_TOKENS} prompt tokens"
            raise sheet.error(np.arange(len(input_len)) == row, header, cause)
        prefix = []
        key = -1
        for start, block in zip(range(0, length, _HASHED_TOKENS), hashes, strict=False):
            tokens = min(length - start, _HASHED_TOKENS)
            prefix.append(parts.setdefault((key, block, tokens), (len(parts), tokens)))
            key = prefix[-1][0]
        prefixes.append(tuple(prefix))
    return prefixes
