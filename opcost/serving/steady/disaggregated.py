"""Disaggregated serving: prefill and decode workers, joined by a transfer of the KV cache."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.hardware.gpus import Gpu
from opcost.serving.handover import HANDOVER_MS, transfer_bytes_per_ms
from opcost.serving.steady.batch import ServingBatch
from opcost.serving.steady.case_arrays import CaseArrays
from opcost.serving.step.sureness import Steps, bound_ms, in_closed_loop, sureness
from opcost.serving.step.time import StepLoad, step_parts, total_ms

# Beyond this load a prefill pool's queue grows faster than any estimate of it can be trusted.
MAX_PREFILL_LOAD = 0.9
_FULLEST_QUEUE = 0.97


@dataclass(frozen=True, kw_only=True)
class Workers(CaseArrays):
    """One kind of worker for each case of a batch, at that case's concurrency."""

    step_ms: Floats
    bound_ms: Floats  # the least that the data sheet allows for that step
    sequences: Floats  # in progress on one worker
    gpus: Ints
    # For a prefill worker, the front end's time. For a decode worker, the cache's way to it.
    delay_ms: Floats
    wave_share: Floats
    evidence: dict[str, Floats]
    basis: Floats


def _workers(batch: ServingBatch, load: StepLoad, delay_ms: Floats) -> Workers:
    costs = batch.costs
    parts = step_parts(batch.stack, load, costs, batch.work)
    sure = sureness(batch.stack, [Steps(count=np.ones_like(delay_ms), load=load, parts=parts)])
    always = np.ones_like(delay_ms)
    return Workers(
        step_ms=total_ms(parts),
        bound_ms=bound_ms(batch.stack, load),
        sequences=batch.admission.loads.clients,
        gpus=batch.admission.total_gpus,
        delay_ms=delay_ms,
        wave_share=np.asarray(costs.wave_share),
        evidence=in_closed_loop(sure.evidence, always, always) | {"disaggregated": always},
        basis=sure.basis,
    )


def prefill_workers(batch: ServingBatch) -> Workers:
    work = batch.work
    costs = batch.costs
    tokens = np.maximum(work.clients / work.pipeline_depth, 1) * work.input_len
    load = StepLoad(decoding=0 * tokens, context_len=work.input_len, prompt_tokens=tokens, prompt_len=work.input_len)
    return _workers(batch, load, costs.request_ms + costs.tokenize_ms_per_token * work.input_len)


def decode_workers(batch: ServingBatch, prefill_gpu: Gpu | None = None) -> Workers:
    work = batch.work
    load = StepLoad(
        decoding=np.maximum(work.clients / work.pipeline_depth, 1),
        context_len=work.input_len + work.output_len / 2,
        graph_batch=work.graph_batch,
    )
    gpus = [each.placement.gpu for each in batch.deployments]
    bytes_per_ms = np.array([transfer_bytes_per_ms(prefill_gpu or gpu, gpu) for gpu in gpus])[batch.index]
    prompt_bytes = batch.admission.memory.per_sequence * work.input_len / (work.input_len + work.output_len)
    return _workers(batch, load, HANDOVER_MS + prompt_bytes / bytes_per_ms)


def requests_per_ms(decode: Workers, count: Ints | int, output_len: int) -> Floats:
    return np.asarray(count * decode.sequences / (np.maximum(output_len - 1, 1) * decode.step_ms))


def prefill_load(prefill: Workers, count: Ints | int, rate_per_ms: Floats) -> Floats:
    return np.asarray(rate_per_ms * prefill.step_ms / (count * prefill.sequences))


def first_token_ms(
    prefill: Workers, prefill_count: Ints | int, decode: Workers, decode_count: Ints | int, output_len: int
) -> Floats:
    """TTFT while the decode workers run at their concurrency and the prefill workers keep up with them."""
    rate_per_ms = requests_per_ms(decode, decode_count, output_len)
    load = np.minimum(prefill_load(prefill, prefill_count, rate_per_ms), _FULLEST_QUEUE)
    queue_steps = load / (2 * prefill_count * (1 - load))  # random arrivals, fixed service time
    wave_steps = np.maximum(decode_count * decode.sequences / (prefill_count * prefill.sequences) - 1, 0) / 2
    steps = 1 + (1 - prefill.wave_share) * queue_steps + prefill.wave_share * wave_steps
    return np.asarray(prefill.delay_ms + steps * prefill.step_ms + decode.delay_ms + decode.step_ms)


def closed_loop(
    prefill: Workers, prefill_count: int, decode: Workers, decode_count: int, output_len: int, clients: int
) -> tuple[float, float]:
    """Return (TTFT, TPOT) for a fixed number of clients. `decode` lists one worker at rising concurrencies."""
    rate = requests_per_ms(decode, decode_count, output_len)
    ttft_ms = first_token_ms(prefill, prefill_count, decode, decode_count, output_len)
    in_system = rate * ttft_ms + decode_count * decode.sequences
    sustained = (prefill_load(prefill, prefill_count, rate) <= 1) & (in_system <= clients)
    row = int(np.flatnonzero(sustained).max(initial=0))
    # Clients that neither pool has room for wait in front of them.
    saturated = row + 1 == len(rate) or in_system[row + 1] <= clients
    waiting_ms = max(clients - in_system[row], 0) / rate[row] if saturated else 0
    return float(ttft_ms[row] + waiting_ms), float(decode.step_ms[row])
