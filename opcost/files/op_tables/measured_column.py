"""The column of an op table that holds its measurements, as times or as rates of arithmetic."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opcost.errors import InputError, unknown_name
from opcost.features.ops.declaration import Floats, Op
from opcost.files.op_tables.columns import LATENCY_COLUMNS
from opcost.files.sheet import Sheet, header_key

_MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
_FLOPS_PER_MS = {"tflops": 1e9, "gflops": 1e6}
_RATE = r"([tg])(?:fl)?ops?(?:_(?:per_)?s(?:ec)?)?"


@dataclass(frozen=True)
class MeasuredColumn:
    """One of the two factors is given."""

    header: str
    ms_per_unit: float | None = None
    flops_per_ms: float | None = None

    def latency_ms(self, sheet: Sheet, op: Op, sizes: Mapping[str, Floats]) -> Floats:
        values = sheet.numbers(self.header)
        if self.ms_per_unit is not None:
            return values * self.ms_per_unit
        if op.name != "gemm" or self.flops_per_ms is None:
            raise InputError(
                f"{sheet.origin}, column '{self.header}': only a GEMM's time follows from its TFLOP/s, since"
                f" benchmarks count the arithmetic of {op.name} in different ways. Give the times."
            )
        flops = 2 * sizes["m"] * sizes["n"] * sizes["k"]
        return flops / np.where(values > 0, values * self.flops_per_ms, np.nan)


def _unit_in(key: str) -> str | None:
    """The unit that ends a header's key."""
    if rate := re.search(rf"(?:^|_){_RATE}$", key):
        return f"{rate[1]}flops"
    ending = key.rpartition("_")[2]
    return ending if ending in _MS_PER_UNIT else None


def _with_unit(header: str, unit: str) -> MeasuredColumn:
    key = _unit_in(header_key(unit))
    if key is None:
        raise unknown_name("unit", unit, [*_MS_PER_UNIT, *_FLOPS_PER_MS])
    return MeasuredColumn(header, _MS_PER_UNIT.get(key), _FLOPS_PER_MS.get(key))


def _named_header(sheet: Sheet, column: str) -> str:
    """`cuBLAS` also names `cuBLAS (TFLOPS)`."""
    headers = [str(header) for header in sheet.cells.columns]
    for spell in (header_key, lambda header: header_key(re.sub(r"[(\[].*", "", header))):
        if matches := [header for header in headers if spell(header).replace("_", "") == _squashed(column)]:
            return matches[0]
    raise InputError(f"{sheet.origin}: {unknown_name('column', column, headers)}")


def _squashed(name: str) -> str:
    return header_key(name).replace("_", "")


def _usual_header(sheet: Sheet) -> str | None:
    """Of several times, the first in LATENCY_COLUMNS wins. A rate counts only if it is the one measurement."""
    headers = sheet.headers({name: name for name in LATENCY_COLUMNS})
    if headers:
        return next(headers[name] for name in LATENCY_COLUMNS if name in headers)
    rates = [header for header in sheet.cells.columns if re.fullmatch(_RATE, header_key(header))]
    is_gemm = {"m", "n", "k"} <= set(map(header_key, sheet.cells.columns))
    return rates[0] if is_gemm and len(rates) == 1 else None


def find_measured_column(sheet: Sheet, column: str | None, unit: str | None) -> MeasuredColumn | None:
    """`column` and `unit` are the user's flags. None for a table of shapes alone."""
    header = _named_header(sheet, column) if column else _usual_header(sheet)
    if header is None:
        if unit:
            raise InputError(f"{sheet.origin}: say with --column which of its columns is in {unit}.")
        return None
    key = header_key(header)
    if unit:
        return _with_unit(header, unit)
    if key in LATENCY_COLUMNS:
        return MeasuredColumn(header, ms_per_unit=LATENCY_COLUMNS[key])
    if named_unit := _unit_in(key):
        return _with_unit(header, named_unit)
    units = ", ".join([*_MS_PER_UNIT, *_FLOPS_PER_MS])
    raise InputError(f"{sheet.origin}: the column '{header}' does not name its unit; give --unit ({units}).")
