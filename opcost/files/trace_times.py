"""A trace's column of times: plain numbers, or dates as programs and spreadsheets write them."""

from __future__ import annotations

import numpy as np
import pandas as pd

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats
from opcost.files.sheet import Sheet

_DATE_OR_CLOCK = r"\d:\d\d|\d[-/]\d+[-/]\d|\d\.\d\d?\.\d{4}|^\d{8}T\d"
_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.]\d{2,4}\b"
_MS_PER_DAY = 86_400_000
_MS_PER_YEAR = 365 * _MS_PER_DAY
MS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1000.0),
    **dict.fromkeys(("ms", "millis", "milliseconds"), 1.0),
    "us": 1e-3,
    "ns": 1e-6,
}
# The Unix times of 2014 to 2039. A number that falls among them in one unit does so in no other.
_UNIX_MS = (1.4e12, 2.2e12)


def describe_span(span_ms: float) -> str:
    for unit, unit_ms in (("days", _MS_PER_DAY), ("hours", 3_600_000), ("minutes", 60_000)):
        if span_ms >= 2 * unit_ms:
            return f"{span_ms / 1000:,.0f} s ({span_ms / unit_ms:.3g} {unit})"
    return f"{span_ms / 1000:.3g} s"


def read_arrivals_ms(sheet: Sheet, header: str, ms_per_unit: float | None) -> Floats:
    """Times from any start. `ms_per_unit` is the unit that the header or the format states, if either does."""
    column = sheet.cells[header]
    if pd.api.types.is_numeric_dtype(column) or not column.head(100).astype("str").str.contains(_DATE_OR_CLOCK).any():
        times_ms = _from_numbers(sheet, header, ms_per_unit)
    else:
        times_ms = _from_dates(sheet, header)
    if np.isnan(times_ms).any():
        raise sheet.error(np.isnan(times_ms), header, "{value} is not a time")
    strays = np.abs(times_ms - np.median(times_ms)) > _MS_PER_YEAR
    if strays.any():
        raise sheet.error(strays, header, "{value} lies over a year from the other times. Correct or remove the row")
    return times_ms


def _from_numbers(sheet: Sheet, header: str, ms_per_unit: float | None) -> Floats:
    numbers = sheet.numbers(header)
    if np.isnan(numbers).any():
        return numbers
    first = numbers.min()
    typical = np.median(numbers)
    unix_unit = next((ms for ms in MS_PER_UNIT.values() if _UNIX_MS[0] <= typical * ms < _UNIX_MS[1]), None)
    # A stated unit that would put Unix times thousands of years ahead is wrong.
    ms_per_unit = min(filter(None, (ms_per_unit, unix_unit)), default=None)
    if ms_per_unit is None:
        span = float(np.ptp(numbers))
        raise InputError(
            f"{sheet.origin}: the column '{header}' states no unit, so the trace could span"
            f" {describe_span(1000 * span)} or {describe_span(span)}. Name it arrival_s or arrival_ms."
        )
    return np.asarray((numbers - first) * ms_per_unit)


def _parse(text: pd.Series, *, day_first: bool) -> Floats:
    dates = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return np.asarray(((dates - dates.min()) / pd.Timedelta(milliseconds=1)).to_numpy(dtype=float, na_value=np.nan))


def _from_dates(sheet: Sheet, header: str) -> Floats:
    """Only the gaps matter, so the order of day and month is in doubt only if it changes them."""
    text = sheet.cells[header].astype("str").str.strip().str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    if text.str.fullmatch(r"\d\d?:\d\d\.\d*").any():
        cause = "{value} has lost its date and hour, as spreadsheets do when they save. Use the original file"
        raise sheet.error(text.str.fullmatch(r"\d\d?:\d\d\.\d*"), header, cause)
    first, second = text.str.extract(_YEAR_LAST).astype(float).max()
    times_ms = _parse(text, day_first=bool(first > 12))
    if first <= 12 and second <= 12:
        differs = np.abs(times_ms - _parse(text, day_first=True)) > _MS_PER_DAY / 2
        if differs.any():
            raise sheet.error(differs, header, "{value} could have its day or its month first; write it as YYYY-MM-DD")
    return times_ms
