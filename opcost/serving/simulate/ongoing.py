"""A load that has long been going on: its caches are warm, and its sessions are at all stages."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opcost.context import Context
from opcost.serving.simulate.saturation import kept_pace, queue_strain
from opcost.serving.simulate.scenario import Scenario, prepare
from opcost.serving.workloads.drawing import ongoing_traffic, session_pool
from opcost.spec.cases import SimulationCase

_CLOSE_ENOUGH = 0.025
_MOST_REDRAWS = 3


def _fastest_ms_per_token(context: Context, case: SimulationCase) -> float:
    """A guess that was too slow would draw too many sessions, whose contexts might overflow a cache that is enough."""
    pool = session_pool(case)
    if pool is None:
        return 0.0
    shortest = np.argmin(pool.traffic.input_len + pool.traffic.output_len, keepdims=True)
    engine = prepare(context, case, traffic=pool.traffic.take(shortest)).engine
    return engine.prices.table.step_ms((), 1, float(pool.traffic.input_len.mean())) / engine.limits.accepted_length


def prepare_ongoing(
    context: Context, case: SimulationCase, slowdown: float = 1.0, is_hopeless: Callable[[Scenario], bool] | None = None
) -> Scenario:
    """How many sessions it takes to bring a rate depends on their latency, so they are drawn again until it fits.

    `slowdown` multiplies every step's time. A draw that brings too little load is kept if it `is_hopeless` already.
    """
    max_positions = context.architecture(case.model).max_positions

    def at_pace(ms_per_token: float) -> Scenario:
        scenario = prepare(context, case, traffic=ongoing_traffic(case, ms_per_token, case.replicas, max_positions))
        return replace(scenario, cluster=scenario.cluster.with_time_scale(slowdown))

    scenario = at_pace(_fastest_ms_per_token(context, case))
    if not scenario.traffic.usual_session or scenario.traffic.rate_per_s == math.inf:
        return scenario
    for redraw in range(_MOST_REDRAWS):
        pace = kept_pace(scenario)
        if abs(pace - 1) <= _CLOSE_ENOUGH:
            break
        if pace < 1 and (queue_strain(scenario) > 1 or (is_hopeless and is_hopeless(scenario))):
            break
        # Without their waits, the turns show at once what the latency is at the full rate.
        log = (scenario if redraw else replace(scenario, traffic=scenario.traffic.without_waits())).run()
        latency_ms = np.sum(log.finished_ms) - np.sum(log.sent_ms)
        scenario = at_pace(float(latency_ms / log.traffic.output_len.sum()))
    return scenario
