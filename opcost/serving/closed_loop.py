"""Clients in a closed loop: the closed form answers, and the simulator wherever that does not hold."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opcost.context import Context
from opcost.progress import progress
from opcost.results import ServingEstimate
from opcost.serving.steady.batch import ServingBatch, prepare
from opcost.serving.steady.case_arrays import Flags
from opcost.serving.steady.cycle import Schedule, schedule
from opcost.serving.steady.estimate import describe
from opcost.serving.step.costs import EngineCosts
from opcost.spec.cases import ServingCase, SimulationCase

# Clients beyond this multiple of those that run only lengthen the queue, and later requests only repeat the first.
_MOST_CLIENTS_PER_RUNNING = 4
_MOST_REQUESTS_PER_CLIENT = 20


def _simulated(context: Context, case: ServingCase, running: float, costs: EngineCosts) -> dict[str, float]:
    """The arrays of a `Schedule`, for one case."""
    from opcost.serving.simulate import scenario

    whole = SimulationCase.of(case, concurrency=case.clients, requests=None)
    requests = case.requests or whole.request_count
    clients = min(case.clients, requests)
    played_clients = min(clients, round(_MOST_CLIENTS_PER_RUNNING * running))
    played_requests = min(requests * played_clients // clients, max(_MOST_REQUESTS_PER_CLIENT * played_clients, 100))
    played = scenario.prepare(context, replace(whole, concurrency=played_clients, requests=played_requests), costs)
    log = played.run()
    results = played.measure(log)
    # An opening request has only half of the queue before it.
    further_ms = 1000 * (clients - played_clients) * (1 - clients / requests / 2) / results["requests_per_s"]
    latency_ms = results["request_latency_ms"] + further_ms
    return {
        "ttft_ms": results["ttft_ms"] + further_ms,
        "tpot_ms": results["tpot_ms"],
        "queue_ms": float(np.mean(log.queued_ms)) + further_ms,
        "busy_share": results["requests_per_s"] * latency_ms / 1000 / clients,
    }


def schedule_of(
    context: Context,
    batch: ServingBatch,
    case_at: Callable[[int], ServingCase],
    costs: EngineCosts | None = None,
    wanted: Flags | bool = True,
) -> Schedule:
    """`case_at` gives the case of a row of the batch. Rows that are not `wanted` are spared the simulator."""
    costs = costs or batch.costs
    result = schedule(batch.stack, batch.work, costs)
    rows = np.flatnonzero(batch.admission.needs_simulator & wanted).tolist()
    for row in progress(rows, len(rows), "Simulating what has no closed form"):
        case = case_at(row)
        own = {name: float(np.broadcast_to(cost, len(batch.index))[row]) for name, cost in vars(costs).items()}
        running = batch.work.admitted[row] * case.attention_dp * case.replicas
        for name, value in _simulated(context, case, running, EngineCosts(**own)).items():
            getattr(result, name)[row] = value
    return result


def estimate_serving(context: Context, case: ServingCase) -> ServingEstimate:
    """One case is a batch of one, so that it gets the very numbers that a table of cases or a plan does."""
    batch, failures = prepare(context, [case])
    if batch is None:
        raise failures[0]
    return describe(context, case, batch, schedule_of(context, batch, lambda _: case))
