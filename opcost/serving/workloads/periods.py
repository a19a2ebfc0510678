"""A load that changes over the day."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opcost.serving.workloads.traffic import Traffic

_HOUR_MS = 3_600_000


class Period(NamedTuple):
    hour: float
    duration_h: float
    request_rate: float
    # Of a trace, its requests in this time.
    rows: range = range(0)


def hours_of(trace: Traffic) -> list[Period]:
    """From its first request. A last part of an hour, if it is less than half, joins the one before."""
    span_h = float(trace.arrival_ms[-1]) / _HOUR_MS
    starts_h = np.arange(max(round(span_h), 1))
    firsts = [*np.searchsorted(trace.arrival_ms, _HOUR_MS * starts_h).tolist(), len(trace)]
    return [
        Period(start_h, end_h - start_h, (stop - first) / (3600 * (end_h - start_h)), range(first, stop))
        for (start_h, end_h), (first, stop) in zip(
            pairwise([*starts_h.tolist(), span_h]), pairwise(firsts), strict=True
        )
    ]
