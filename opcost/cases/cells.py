"""A table's rows as cases. A case's flags name the columns, and say how cells are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opcost.errors import InputError
from opcost.files.engine_formats import cache_dtype, weights_format
from opcost.files.reads import locate
from opcost.files.sheet import Sheet, header_key
from opcost.spec.fields import Flag

_ENGINE_VALUES = {"quantization": weights_format, "kv_cache_dtype": cache_dtype}
# SGLang's options that count all DP attention ranks together, where opcost's count one.
_SGLANG_TOTALS = {"tp": "tp_size", "token_budget": "chunked_prefill_size", "max_seqs": "max_running_requests"}


def _parse_cells(sheet: Sheet, header: str, setting: Flag, folder: Path | None) -> Sequence[Any]:
    """One value per row, and None for a blank cell."""
    if setting.values.kind is float:
        numbers = sheet.numbers(header, infinite=setting.values.most == math.inf).tolist()
        return [None if math.isnan(number) else number for number in numbers]
    if setting.values.kind is int:
        numbers = sheet.numbers(header, whole=True).tolist()
        return [None if math.isnan(number) else int(number) for number in numbers]
    if setting.values.kind is bool:
        labels = sheet.labels(header, lambda label: str(setting.parse(label.removesuffix(".0"))))
        return [label == "True" if label else None for label in labels]
    if setting.values.kind is Path:
        return [path or None for path in sheet.labels(header, lambda label: locate(label, folder))]
    if "none" in setting.values.choices:
        return [str(cell).strip().lower() or None for cell in sheet.cells[header].fillna("")]
    labels = sheet.labels(header, _ENGINE_VALUES.get(header_key(header), str.lower))
    if setting.values.kind is tuple:
        return [tuple(label.replace(";", " ").split()) or None for label in labels]
    return [label or None for label in labels]


def _isolating_errors(sheet: Sheet, header: str, parse: Callable[[Sheet], Sequence[Any]]) -> list[Any]:
    """Parse a column. A bad cell becomes its error, by halving until it is alone."""
    try:
        return list(parse(sheet))
    except InputError as error:
        if len(sheet.cells) == 1:
            return [error]
    first = np.arange(len(sheet.cells)) < len(sheet.cells) // 2
    narrow = Sheet(sheet.origin, sheet.cells[[header]])
    halves = (narrow.select(first), narrow.select(~first))
    return [value for half in halves for value in _isolating_errors(half, header, parse)]


def _read_column(sheet: Sheet, header: str, setting: Flag, folder: Path | None) -> list[Any]:
    return _isolating_errors(sheet, header, lambda part: _parse_cells(part, header, setting, folder))


def _per_rank(totals: list[Any], ranks: list[Any]) -> list[Any]:
    shares = []
    for total, count in zip(totals, ranks, strict=True):
        known = isinstance(total, int) and isinstance(count, int) and count > 0
        shares.append(total // count if known else total)
    return shares


def read_columns(
    sheet: Sheet, headers: Mapping[str, str], settings: Mapping[str, Flag], folder: Path | None
) -> dict[str, list[Any]]:
    """By setting, one value per row: None for a blank cell, or an InputError. Paths start at `folder`."""
    columns = {name: _read_column(sheet, header, settings[name], folder) for name, header in headers.items()}
    spelling = {name: header_key(header) for name, header in headers.items()}
    if spelling.get("attention_dp") == "attn_dp_size":
        for name, option in _SGLANG_TOTALS.items():
            if spelling.get(name) == option:
                columns[name] = _per_rank(columns[name], columns["attention_dp"])
    return columns


def _build_case(case: type, given: Mapping[str, Any]) -> Any:
    for value in given.values():
        if type(value) is InputError:
            return value
    for name in ("model", "gpu"):
        if name not in given:
            return InputError(f"the cell '{name}' is blank.")
    try:
        return case(**given)
    except InputError as error:
        return error


def build_cases(case: type, columns: Mapping[str, list[Any]], defaults: Mapping[str, Any], count: int) -> list[Any]:
    """One case or InputError for each of `count` rows. `defaults` fill absent columns and blank cells."""
    rows = zip(*columns.values(), strict=True) if columns else [()] * count
    cases = []
    for values in rows:
        filled = {name: value for name, value in zip(columns, values, strict=True) if value is not None}
        cases.append(_build_case(case, {**defaults, **filled}))
    return cases
