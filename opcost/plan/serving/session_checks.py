"""The load test for a plan of sessions. The flags are those of AIPerf 0.13."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opcost.context import Context
from opcost.engines.launching import flag_words
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow
from opcost.serving.simulate.parts import part_of
from opcost.serving.simulate.scenario import prepare
from opcost.serving.workloads.drawing import make_traffic
from opcost.spec.workload import MAX_REQUESTS, MAX_TURNS, WorkloadSpec

_SESSIONS_PER_CLIENT = 3
# Longer sessions are cut to this, as far as their reuse allows.
_LONGEST_SESSION_S = 600
_MOST_SIMULATED_REQUESTS = 100_000


def _like_sessions(request: ServingRequest, demand: Demand, winner: PlanRow, rate_per_s: float) -> WorkloadSpec:
    """Equal sessions with the plan's rate, its mean prompt and answer, and as many new tokens in a mean prompt.

    They take the median pause. A few long ones make the mean, and if all were so long, far more would be evicted.
    """
    results = winner.results
    planned_turns = results["requests_per_session"]
    latency_s = results["request_latency_ms"] / 1000
    mean_think_s = max(results["session_duration_s"] - planned_turns * latency_s, 0.0) / (planned_turns - 1)
    think_s = round(mean_think_s if demand.think_s is None else demand.think_s, 3)
    prefix_len = request.base.prefix_len
    own_len = demand.input_len - prefix_len
    new_len = demand.input_len - demand.shared_len
    half_answer = demand.output_len / 2
    fewest = math.ceil((own_len + half_answer) / (new_len + half_answer))
    turns = int(
        np.clip(min(round(planned_turns), max(_LONGEST_SESSION_S / (think_s + latency_s), fewest)), 2, MAX_TURNS)
    )
    added_len = max(round(2 * (new_len * turns - own_len) / (turns - 1) + demand.output_len), 1)
    first_len = round(own_len - (turns - 1) * (added_len + demand.output_len) / 2)
    clients = max(round(rate_per_s * (latency_s + think_s * (turns - 1) / turns)), 1)
    return WorkloadSpec(
        prefix_len=prefix_len,
        input_len=prefix_len + max(first_len, added_len),
        output_len=max(round(demand.output_len), 1),
        turns=turns,
        turn_input_len=added_len,
        think_time_s=think_s,
        concurrency=clients,
        requests=min(_SESSIONS_PER_CLIENT * clients, MAX_REQUESTS // turns) * turns,
    )


def session_test(
    context: Context, request: ServingRequest, demand: Demand, winner: PlanRow, address: str, *, covers_fleet: bool
) -> tuple[str, dict[str, float]]:
    """The command, and what it should measure. Its clients start over one session's time, so that they are spread."""
    replicas = winner.replicas.count if covers_fleet else 1
    rate_per_s = winner.results.get("peak_request_rate", winner.results["requests_per_s"])
    sessions = _like_sessions(request, demand, winner, rate_per_s * replicas / winner.replicas.count)
    ramp_s = math.ceil(sessions.turns * (sessions.think_time_s + winner.results["request_latency_ms"] / 1000))
    flags = {
        "--model": winner.replicas.deployment.placement.architecture.repository,
        "--url": f"http://{address}",
        "--endpoint-type": "chat",
        "--streaming": True,
        "--concurrency": sessions.concurrency,
        "--concurrency-ramp-duration": ramp_s,
        "--conversation-num": sessions.request_count // sessions.turns,
        "--num-dataset-entries": sessions.request_count // sessions.turns,
        "--conversation-turn-mean": sessions.turns,
        "--conversation-turn-delay-mean": round(1000 * sessions.think_time_s),
        "--shared-system-prompt-length": sessions.prefix_len,
        "--user-context-prompt-length": sessions.input_len - sessions.prefix_len - sessions.turn_input_len,
        "--synthetic-input-tokens-mean": sessions.turn_input_len,
        "--output-tokens-mean": sessions.output_len,
        "--extra-inputs": "ignore_eos:true",
    }
    part = part_of(request.case(**winner.flags | {"replicas": replicas}, **vars(sessions)), 1)
    in_flight = part.concurrency or 1
    part = replace(part, requests=min(_SESSIONS_PER_CLIENT * in_flight * sessions.turns, _MOST_SIMULATED_REQUESTS))
    traffic = make_traffic(part)
    assert traffic.turns is not None
    share = traffic.turns.session / in_flight
    scenario = prepare(context, part, traffic=replace(traffic, arrival_ms=1000 * ramp_s * share * (share < 1)))
    return f"aiperf profile {flag_words(flags)}", scenario.measure(scenario.run())
