"""What a batch search is asked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opcost.errors import InputError, unknown_name
from opcost.plan.serving.request import ServingRequest, serving_request
from opcost.spec.cases import SimulationCase
from opcost.spec.fleet import FleetSpec
from opcost.spec.search import BatchSearch
from opcost.spec.workload import SessionSpec

# All requests wait from the start, no one waits for an answer, and each replica works through its own share.
_NOT_FOR_A_BATCH = {
    *("request_rate", "burstiness", "concurrency", "trace", "speed_up", "warmup_requests", *SessionSpec.FLAGS),
    *("max_ttft_ms", "max_tpot_ms", "offload_gb", *FleetSpec.FLAGS.keys() - {"replicas"}),
}
BATCH_FLAGS = {**SimulationCase.FLAGS, **BatchSearch.FLAGS}.keys() - _NOT_FOR_A_BATCH
_AS_A_SERVING_SEARCH = {"search": "simulate", "mode": "aggregated", "router": "least-loaded", "offload_gb": 0.0}


def batch_request(flags: Mapping[str, Any]) -> tuple[BatchSearch, ServingRequest]:
    """The job, and the search among deployments. None means not given."""
    if unknown := sorted(name for name, value in flags.items() if value is not None and name not in BATCH_FLAGS):
        raise unknown_name("argument", unknown[0], sorted(BATCH_FLAGS))
    job = BatchSearch.of({"requests": None, **flags})
    given = {name: value for name, value in flags.items() if name not in ("requests", "deadline_h")}
    request = serving_request(given | _AS_A_SERVING_SEARCH)
    if other := next((each for each in (*request.limits, *request.budgets) if each.metric != "cost_per_hour"), None):
        raise InputError(f"slo is '{other}', but a batch takes only a limit on cost_per_hour, and --deadline-h.")
    return job, request
