"""Run a load that goes on for as long as it takes to settle, and to decide each limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opcost.context import Context
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.ongoing import prepare_ongoing
from opcost.serving.simulate.parts import part_of
from opcost.serving.simulate.saturation import Verdict, judge, rate_verdict, requests_to_fill, session_verdict
from opcost.serving.simulate.scenario import Scenario
from opcost.spec.cases import SimulationCase
from opcost.spec.limits import Limit, latency_of
from opcost.spec.workload import DEFAULT_REQUESTS, MAX_REQUESTS

# A run's first and last requests meet a lighter load. Over this many latencies they lower its means by a few percent.
SETTLED_LATENCIES = 20
# A larger fleet absorbs bursts hardly better, so a part of it is simulated.
_MOST_REPLICAS = 64
# A longer run has a longer latency, so it is given this much more than the last one asked for.
_SPARE = 1.2
_GROWTH = 4
# The part is made small enough to settle within the first of these. At the second, a close call is left as it is.
_MOST_REQUESTS_TO_SETTLE = 160_000
_MOST_REQUESTS_TO_DECIDE = 200_000
_SECTIONS = 12
_INNER_SECTIONS = slice(3, -1)
# The sections of a run are alike for longer than chance would have it, and their tails are short.
_STANDARD_ERRORS = 4.0
# Log errors. A result that is known this well decides any limit, and one that drifts less than this has settled.
_CLOSE_ENOUGH = 0.04
_DRIFT = 0.04
# Equally long requests fall into step, or out of it, too slowly for a run that has just settled to show.
_SLOW_DRIFT = 0.1
# A latency that rises all through a run is judged as it would be after this many such runs.
_HORIZON = 10


@dataclass(frozen=True, kw_only=True)
class Run:
    """`scenario` may hold only a part of the fleet of `case`. The verdict is on the whole."""

    case: SimulationCase
    scenario: Scenario
    log: Log
    verdict: Verdict
    undecided: tuple[Limit, ...] = ()
    # Met so far, by a latency that rises fast enough to break them.
    rising: tuple[Limit, ...] = ()

    @property
    def copies(self) -> float:
        return self.case.replicas / self.scenario.case.replicas

    @property
    def queue_grows(self) -> bool:
        """Behind a cap on the requests in flight, the wait is in the client and on no request's clock."""
        return self.case.is_sustained and self.verdict.saturated and not self.case.concurrency

    @property
    def settled_requests(self) -> int:
        """How many requests it takes for its load to last `SETTLED_LATENCIES` latencies."""
        latency_s = (sum(self.log.finished_ms) - sum(self.log.sent_ms)) / len(self.log.sent_ms) / 1000
        return math.ceil(SETTLED_LATENCIES * self.scenario.traffic.rate_per_s * latency_s)


def run_once(scenario: Scenario) -> Run:
    log = scenario.run()
    return Run(case=scenario.case, scenario=scenario, log=log, verdict=judge(scenario, log))


def _run_part(context: Context, case: SimulationCase, part: SimulationCase, requests: float) -> Run:
    """`requests` is rounded up to hundreds."""
    count = min(100 * math.ceil(max(requests, DEFAULT_REQUESTS) / 100) + part.warmup_requests, MAX_REQUESTS)
    run = replace(run_once(prepare_ongoing(context, replace(part, requests=count))), case=case)
    if run.copies == 1:
        return run
    capacity = run.verdict.capacity_per_s
    rate = run.copies * run.scenario.traffic.rate_per_s
    capacity = capacity and run.copies * capacity
    has_sessions = run.scenario.traffic.turns is not None
    verdict = session_verdict(rate, capacity) if has_sessions else rate_verdict(rate, capacity, case.concurrency)
    return replace(run, verdict=verdict)


class _Spread(NamedTuple):
    value: float
    # In logs: how far the value lies below the level of the run's middle, and its standard error.
    drift: float
    error: float
    # What it gains over the run, if that is more than chance.
    rise: float


def _rise(values: Sequence[float]) -> float:
    (slope, _), covariance = np.polyfit(np.arange(len(values)), values, 1, cov=True)
    is_clear = slope > _STANDARD_ERRORS * math.sqrt(covariance[0, 0]) and values[-1] > (1 + _SLOW_DRIFT) * values[0]
    return float(slope * _SECTIONS) if is_clear else 0.0


def _spread(run: Run) -> dict[str, _Spread]:
    scenario = run.scenario
    traffic = run.log.traffic

    def results(start: int, stop: int) -> dict[str, float]:
        log = run.log.section(start, stop)
        found = scenario.measure(log) | scenario.count(log)
        found["goodput_per_s"] *= run.copies * scenario.traffic.rate_per_s / found["requests_per_s"]
        return found

    bounds = list(pairwise(np.linspace(0, len(traffic), _SECTIONS + 1).astype(int).tolist()))[_INNER_SECTIONS]
    sections = [results(start, stop) for start, stop in bounds]
    middle = results(bounds[0][0], bounds[-1][1])
    spread = {}
    for metric, value in results(0, len(traffic)).items():
        if value and middle[metric] and (latency_of(metric) or metric in ("goodput_per_s", "prefix_hit_rate")):
            values = [each[metric] for each in sections]
            error = float(np.std(values, ddof=1)) / math.sqrt(len(values)) / value
            spread[metric] = _Spread(value, math.log(middle[metric] / value), error, _rise(values))
    return spread


def _examined(run: Run) -> tuple[Run, bool]:
    """The run with the limits that a longer one might judge otherwise, and whether its means still drift."""
    if len(run.log.traffic) < _SECTIONS:
        return run, False
    spread = _spread(run)
    means = [spread[metric] for metric in ("ttft_ms", "tpot_ms", "prefix_hit_rate") if metric in spread]
    unseen_drift = _SLOW_DRIFT * run.settled_requests / len(run.log.traffic)
    undecided = []
    rising = []
    for limit in run.case.limits:
        if limit.metric in spread and limit.value:
            value, drift, error, rise = spread[limit.metric]
            doubt = abs(drift) + _STANDARD_ERRORS * error + unseen_drift
            later = value * math.exp(drift) + (_HORIZON - 1) * rise
            if not limit.is_floor and value <= limit.value < later and math.log(later / value) > _CLOSE_ENOUGH:
                rising.append(limit)
            elif doubt > max(abs(math.log(limit.value / value)), _CLOSE_ENOUGH):
                undecided.append(limit)
    drifts = any(abs(mean.drift) > _DRIFT + 2 * mean.error for mean in means)
    return replace(run, undecided=tuple(undecided), rising=tuple(rising)), drifts


def _past_the_ramp(context: Context, case: SimulationCase, part: SimulationCase, requests: float) -> Run:
    """The batch grows with the latency and the latency with the batch, so the length is found in steps."""
    while True:
        run = _run_part(context, case, part, requests)
        requests = run.scenario.case.request_count
        needed = requests_to_fill(run.scenario) if run.verdict.saturated else run.settled_requests
        if requests >= min(needed * requests / len(run.log.traffic), MAX_REQUESTS):
            return run
        requests = _SPARE * max(needed, requests)


def settle(context: Context, case: SimulationCase) -> Run:
    """The smallest part of the fleet shows how long the run must be, and whether the load can be served at all."""
    run = _past_the_ramp(context, case, part_of(case, 1), DEFAULT_REQUESTS)
    if run.copies > 1 and not run.verdict.saturated:
        per_replica = _SPARE * run.settled_requests / run.scenario.case.replicas
        part = part_of(case, int(np.clip(_MOST_REQUESTS_TO_SETTLE / per_replica, 1, _MOST_REPLICAS)))
        run = _past_the_ramp(context, case, part, per_replica * part.replicas)
    while not run.verdict.saturated:
        run, drifts = _examined(run)
        requests = run.scenario.case.request_count
        if not (drifts or run.undecided or run.rising) or requests >= _MOST_REQUESTS_TO_DECIDE / _SPARE:
            return run
        run = _run_part(context, case, run.scenario.case, min(_GROWTH * requests, _MOST_REQUESTS_TO_DECIDE))
    return run
