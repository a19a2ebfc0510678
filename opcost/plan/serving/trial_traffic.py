"""The traffic that one trial of a search runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opcost.context import Context
from opcost.plan.serving.demand import Demand
from opcost.serving.simulate.ongoing import prepare_ongoing
from opcost.serving.simulate.saturation import queue_strain
from opcost.serving.simulate.scenario import Scenario
from opcost.serving.workloads.traffic import Traffic
from opcost.spec.cases import SimulationCase

# The requests in flight are replaced at least this often, within so many requests.
_LEAST_ROUNDS = 6
_MOST_REQUESTS = 40_000
_SPARE = 1.3


def share_of_stretch(demand: Demand, replicas: int, fleet_replicas: int, pace: float) -> Traffic:
    """A part of the fleet gets its share of a trace's sessions, or of its requests."""
    assert demand.trace is not None
    traffic = demand.trace.stretch(demand.stretch).faster(pace)
    if replicas == fleet_replicas:
        return traffic
    owners = traffic.turns.session if traffic.turns else np.arange(len(traffic))
    return traffic.take(np.flatnonzero((owners - owners[0]) * replicas % fleet_replicas < replicas))


def settled_scenario(
    context: Context,
    demand: Demand,
    case: SimulationCase,
    slowdown: float,
    is_hopeless: Callable[[Scenario], bool] | None,
) -> Scenario:
    """The case's length was set as if every repeat were a hit. Where they are not, it needs longer to settle."""
    while True:
        scenario = prepare_ongoing(context, case, slowdown, is_hopeless)
        if not (demand.has_reuse and case.request_rate) or (is_hopeless and is_hopeless(scenario)):
            return scenario
        in_flight = case.request_rate * scenario.measure(scenario.run())["request_latency_ms"] / 1000
        needed = min(_LEAST_ROUNDS * in_flight, _MOST_REQUESTS)
        if case.request_count >= needed or queue_strain(scenario) > 1:
            return scenario
        case = replace(case, requests=math.ceil(_SPARE * needed))
