"""The hit rate at other numbers of live sessions, up to and past where the caches overflow."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opcost.context import Context
from opcost.progress import progress
from opcost.serving.simulate.metrics import hit_rates
from opcost.serving.simulate.ongoing import prepare_ongoing
from opcost.serving.simulate.parts import part_of
from opcost.serving.workloads.drawing import session_pool
from opcost.spec.cases import SimulationCase

_POINTS = 10
_PAST_THE_CLIFF = 1.6
_MOST_CLIENTS = 4000
_TURNS_PER_CLIENT = 6
_LEAST_REQUESTS = 600


def hit_rate_curve(context: Context, case: SimulationCase, live_sessions: float) -> list[dict[str, float]]:
    """Of the case's sessions, in a closed loop. Empty if it has none to draw from."""
    if not session_pool(case):
        return []
    part = part_of(replace(case, request_rate=None, concurrency=None, warmup_requests=0), 1)
    copies = case.replicas / part.replicas
    sample = prepare_ongoing(context, replace(part, concurrency=_LEAST_REQUESTS // 2, requests=_LEAST_REQUESTS))
    front = sample.prefiller or sample.engine
    caches = (part.prefill_workers or part.replicas) * front.placement.layout.attention_dp
    cliff = caches * front.limits.cached_tokens / float(np.mean(sample.traffic.input_len + sample.traffic.output_len))
    most = min(max(_PAST_THE_CLIFF * cliff, live_sessions / copies), _MOST_CLIENTS)
    counts = np.unique(np.ceil(np.linspace(0, most, _POINTS + 1)[1:])).astype(int).tolist()
    rows = []
    for clients in progress(counts, len(counts), "Simulating other numbers of sessions"):
        requests = max(_TURNS_PER_CLIENT * clients, _LEAST_REQUESTS)
        log = prepare_ongoing(context, replace(part, concurrency=clients, requests=requests)).run()
        rows.append({"live_sessions": copies * clients, **hit_rates(log)})
    return rows
