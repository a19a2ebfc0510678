"""The simulator as a kind of run, for tables of cases."""

from __future__ import annotations

from opcost.estimate.runs import RunKind, one_by_one
from opcost.simulate.case import SimulationCase
from opcost.simulate.run import simulate
from opcost.simulate.slo import LATENCY_METRICS, RATE_METRICS

_LEADING = ("ttft_ms", "ttft_p99_ms", "tpot_ms", "output_tokens_per_s")
_METRICS = (*_LEADING, *(name for name in (*LATENCY_METRICS, *RATE_METRICS) if name not in _LEADING))

SIMULATION = RunKind(case=SimulationCase, metrics=_METRICS, answer=one_by_one(simulate))
