"""A table of the request rate by the hour."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats
from opcost.files.sheet import Sheet
from opcost.files.tabular import parse_sheet
from opcost.files.text import MAX_DOCUMENT_BYTES, read_bytes
from opcost.serving.workloads.periods import Period

_MAX_ROWS = 10_000
_ALIASES = {
    **dict.fromkeys(("hour", "hours", "hour_of_day", "hour_utc", "time", "timestamp"), "hour"),
    **dict.fromkeys(("request_rate", "requests_per_s", "requests_per_second", "rps", "qps"), "request_rate"),
    **dict.fromkeys(("request_rate_per_s", "request_rate_req_s", "request_rate_rps"), "request_rate"),
}
_CLOCK = r"^(?P<date>.*?)(?P<hour>\d\d?)(?=:\d\d|\s*[ap]\.?m)(?::(?P<minute>\d\d))?(?::\d\d)?\s*(?P<half>[ap])?"
_LONGEST_STEP_H = 12
_SECOND_H = 1 / 3600


def _hours(sheet: Sheet, header: str) -> Floats:
    """Numbers, or times of day. Each new date before them is the next day, however it is spelled."""
    clock = sheet.cells[header].astype("str").fillna("").str.lower().str.extract(_CLOCK)
    if clock.hour.isna().all():
        return sheet.numbers(header)
    if clock.hour.isna().any():
        raise sheet.error(clock.hour.isna(), header, "{value} is no time of day, as other rows have")
    hours = clock.hour.astype(float)
    hours = hours.where(clock.half.isna(), hours % 12 + 12 * clock.half.eq("p"))
    return np.asarray(24 * pd.factorize(clock.date)[0] + hours + clock.minute.astype(float).fillna(0) / 60)


def _step_h(hours: Floats, origin: str) -> float:
    """The rows must be evenly spaced over whole days. A gap could mean no load, or the same load as before."""
    gaps_h = np.diff(hours)
    step_h = float(gaps_h.min()) if len(gaps_h) else 1.0
    if step_h > _LONGEST_STEP_H:
        raise InputError(f"{origin}: its rows are {step_h:g} hours apart. Give the hours of a day, such as 0 to 23.")
    uneven = np.flatnonzero(gaps_h > step_h + _SECOND_H)
    days = step_h * len(hours) / 24
    if len(uneven) or abs(days - round(days)) > _SECOND_H:
        missing = hours[uneven[0] if len(uneven) else -1] + step_h
        raise InputError(
            f"{origin}: hour {missing % 24:g} has no row. Give every hour of the day one, with a rate of 0 for no load."
        )
    return step_h


def read_daily_load(path: Path) -> list[Period]:
    """One day or several, in order."""
    sheet = parse_sheet(read_bytes(path, MAX_DOCUMENT_BYTES), path, set(_ALIASES))
    if len(sheet.cells) > _MAX_ROWS:
        raise InputError(f"{path}: {len(sheet.cells):,} rows are over the limit of {_MAX_ROWS:,}.")
    headers = sheet.headers(_ALIASES)
    if missing := [name for name in ("hour", "request_rate") if name not in headers]:
        raise InputError(f"{path}: it has no column {missing[0]}. Give hour, and request_rate in requests a second.")
    hours, rates = _hours(sheet, headers["hour"]), sheet.numbers(headers["request_rate"])
    for name, values in (("hour", hours), ("request_rate", rates)):
        if np.isnan(values).any():
            raise sheet.error(np.isnan(values), headers[name], "the cell is blank")
    if (repeated := pd.Series(hours).duplicated()).any():
        raise sheet.error(repeated, headers["hour"], "{value} is given twice. Count a second day on from 24")
    if not rates.any():
        raise InputError(f"{path}: every request_rate is 0.")
    order = np.argsort(hours)
    hours, rates = hours[order], rates[order]
    if hours[-1] - hours[0] == 24 and rates[-1] == rates[0]:  # a curve that is closed at midnight
        hours, rates = hours[:-1], rates[:-1]
    step_h = _step_h(hours, sheet.origin)
    return [Period(hour, step_h, rate) for hour, rate in zip(hours.tolist(), rates.tolist(), strict=True)]
