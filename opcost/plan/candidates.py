"""Every candidate of a serving search with its metrics, for one replica."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from opcost.estimate.context import Context
from opcost.estimate.forward.deployment import Deployment
from opcost.estimate.steady.admission import Loads
from opcost.estimate.steady.batch import ServingBatch, assemble
from opcost.estimate.steady.disaggregated import (
    DISAGGREGATED_WIDTH,
    MAX_PREFILL_LOAD,
    Workers,
    decode_workers,
    first_token_ms,
    prefill_load,
    prefill_workers,
    requests_per_ms,
)
from opcost.estimate.steady.estimate import evaluate
from opcost.estimate.steady.ranges import RANGED_METRICS, Served, ranged_metrics
from opcost.features.ops.declaration import Floats, Ints
from opcost.plan.request import ServingRequest
from opcost.plan.space import at_loads, unqueued_loads

NO_WORKER = -1
_METRICS = [name + end for name in RANGED_METRICS for end in ("", "_low", "_high")]
_MAX_DECODE_WORKERS = 8
_PREFILL_STEP_TOKENS = 8192
Found = list[tuple[Deployment, Loads]]
# `deployment` and `prefill_deployment` are positions in the list of deployments found.
Candidates = dict[str, Floats]


def aggregated(context: Context, request: ServingRequest, found: Found) -> Candidates:
    def loads(deployment: Deployment, row: Loads) -> Floats:
        return np.array([request.concurrency]) if request.concurrency else unqueued_loads(deployment, row, 1.02)

    batch = assemble(context, [(each, at_loads(each, row, loads(each, row))) for each, row in found])
    metrics, none = evaluate(batch)[0], np.zeros(len(batch.index))
    return {name: metrics[name] for name in (*_METRICS, "basis")} | {
        "deployment": batch.index + none,
        "prefill_deployment": none + NO_WORKER,
        "prefill_workers": none,
        "prefill_batch": none,
        "decode_workers": none,
        "decode_batch": none,
        "concurrency": batch.admission.loads.concurrency,
        "replica_gpus": metrics["total_gpus"],
    }


def _prefill_loads(deployment: Deployment, row: Loads, input_len: int) -> Floats:
    """One prompt per step for latency, and a full step for throughput."""
    lanes = deployment.layout.attention_dp * deployment.layout.pp
    most = unqueued_loads(deployment, row, 2, every_up_to=8)[-1]
    return np.unique(np.minimum(lanes * np.array([1, max(1, _PREFILL_STEP_TOKENS // input_len)]), most))


def _undominated(prefill: Workers, rows: Ints) -> list[int]:
    """Those that no other beats in GPUs, latency and throughput at once."""
    gpus, step_ms = prefill.gpus[rows], prefill.step_ms[rows]
    scores = np.column_stack([gpus, step_ms, step_ms / prefill.sequences[rows]])
    gaps = scores[:, None] - scores
    beaten = np.any((gaps.min(axis=2) >= 0) & (gaps.max(axis=2) > 0), axis=1)
    return [int(row) for row in rows[~beaten]]


def _pairings(
    request: ServingRequest, prefill: Workers, prefill_rows: Ints, decode: Workers, decode_rows: Ints
) -> Iterator[Floats]:
    """Rows of (prefill row, prefill workers, decode row, decode workers): the fewest that keep up, and one more."""
    decoders = decode.take(decode_rows)
    counts = range(1, min(request.max_gpus, _MAX_DECODE_WORKERS) + 1)
    for row, decode_count in product(_undominated(prefill, prefill_rows), counts):
        load = prefill_load(prefill.take(row), 1, requests_per_ms(decoders, decode_count, request.output_len))
        for prefill_count in (np.ceil(load / MAX_PREFILL_LOAD) + spare for spare in (0, 1)):
            fits = prefill_count * prefill.gpus[row] + decode_count * decoders.gpus <= request.max_gpus
            yield np.column_stack(np.broadcast_arrays(row, prefill_count, decode_rows, decode_count))[fits]


def _rows_by_source(batch: ServingBatch) -> dict[object, Ints]:
    members = defaultdict(list)
    for number, deployment in enumerate(batch.deployments):
        members[deployment.source].append(number)
    return {source: np.flatnonzero(np.isin(batch.index, numbers)) for source, numbers in members.items()}


def disaggregated(context: Context, request: ServingRequest, found: Found) -> Candidates | None:
    """Both pools use one kind of GPU and one engine."""
    prefills = assemble(context, [(d, at_loads(d, row, _prefill_loads(d, row, request.input_len))) for d, row in found])
    decodes = assemble(context, [(d, at_loads(d, row, unqueued_loads(d, row, 1.06, 64))) for d, row in found])
    all_prefill, all_decode, decode_rows = prefill_workers(prefills), decode_workers(decodes), _rows_by_source(decodes)
    pairings = np.vstack(
        [
            rows
            for source, prefill_rows in _rows_by_source(prefills).items()
            for rows in _pairings(request, all_prefill, prefill_rows, all_decode, decode_rows[source])
        ]
    )
    if not len(pairings):
        return None
    prefill_row, prefill_count, decode_row, decode_count = pairings.astype(np.int64).T
    prefill, decode = all_prefill.take(prefill_row), all_decode.take(decode_row)
    ttft_ms = first_token_ms(prefill, prefill_count, decode, decode_count, request.output_len)
    latency_ms = ttft_ms + (request.output_len - 1) * decode.step_ms
    clients = requests_per_ms(decode, decode_count, request.output_len) * latency_ms
    gpus, index = prefill_count * prefill.gpus + decode_count * decode.gpus, decodes.index[decode_row]
    width = np.hypot(decode.log_width, DISAGGREGATED_WIDTH)
    return ranged_metrics(
        ttft_ms,
        decode.step_ms,
        decodes.profiles,
        index,
        width,
        Served(clients=clients, output_len=request.output_len, gpus=gpus),
    ) | {
        "basis": np.maximum(prefill.basis, decode.basis),
        "deployment": index.astype(float),
        "prefill_deployment": prefills.index[prefill_row].astype(float),
        "prefill_workers": prefill_count,
        "prefill_batch": prefill.sequences,
        "decode_workers": decode_count,
        "decode_batch": decode.sequences,
        "concurrency": np.round(clients),
        "replica_gpus": gpus,
    }
