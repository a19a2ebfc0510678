"""Which stretch of a long trace a search replays. Only what it then shows is run on the whole."""

from __future__ import annotations

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.workloads.traffic import Traffic, heaviest_rows

_LEAST_REQUESTS = 3000
_MOST_REQUESTS = 24_000
# A stretch lasts ten latencies if it can, at a usual speed.
_MS_PER_OUTPUT_TOKEN = 10 * 30
# An output token takes about as much of a busy GPU as this many prompt tokens.
_OUTPUT_WEIGHT = 5


def _span_ms(trace: Traffic, rows: range) -> float:
    return float(trace.arrival_ms[rows[-1]] - trace.arrival_ms[rows[0]])


def busiest_stretch(trace: Traffic, shared_lens: Ints) -> range:
    """The consecutive requests that bring the most work a second."""
    work = np.concatenate([[0], np.cumsum(trace.input_len - shared_lens + _OUTPUT_WEIGHT * trace.output_len)])
    settled_ms = _MS_PER_OUTPUT_TOKEN * float(trace.output_len.mean())
    count = _LEAST_REQUESTS
    while count < len(trace):
        spans_ms = trace.arrival_ms[count - 1 :] - trace.arrival_ms[: 1 - count]
        start = int(np.argmax((work[count:] - work[:-count]) / np.maximum(spans_ms, 1e-3)))
        if spans_ms[start] >= settled_ms or (spans_ms[start] > 0 and count >= _MOST_REQUESTS):
            return range(start, start + count)
        count *= 2
    return range(len(trace))


def slowest_stretch(trace: Traffic, latencies_ms: Floats, tried: range) -> range:
    """Where a fleet sized for `tried` did worst. It is twice as long, so that a search ends at the whole trace."""
    rows = heaviest_rows(latencies_ms, 2 * len(tried))
    return rows if _span_ms(trace, rows) > 0 else slowest_stretch(trace, latencies_ms, rows)
