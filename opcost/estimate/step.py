"""A static batch, priced op by op with no tabulation: the plain path that the fast one is checked against."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opcost.estimate.cases import StepCase
from opcost.estimate.context import Context
from opcost.estimate.engine.costs import EngineCosts, engine_profile
from opcost.estimate.engine.memory import GB, does_not_fit, footprint, sequence_bytes
from opcost.estimate.engine.rules import default_scheduler
from opcost.estimate.engine.step_time import StepLoad, part_scale, untabled_ms
from opcost.estimate.forward.calls import PARTS, Call, forward_calls
from opcost.estimate.forward.deployment import Deployment, check_length
from opcost.estimate.forward.pricing import call_shape, price, total
from opcost.estimate.forward.small_kernels import uncovered_work
from opcost.estimate.results import Part, Range, StepEstimate
from opcost.estimate.steady.estimate import deployment_inputs
from opcost.estimate.steady.ranges import range_factors
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Floats
from opcost.models.ranges import Basis, Latency

_MAX_PASS_TOKENS = 16384


def _sizes(call: Call, load: StepLoad) -> tuple[Floats, Floats | None, Floats | float]:
    """A call's two sizes, and the share of it that the step runs: a chunk is part of one prompt's attention."""
    axis = PARTS[call.part]
    if axis == "decode":
        return load.decoding, load.context_len, 1.0
    if axis == "prefill":
        return np.maximum(load.prompts, 1), load.prompt_len, np.minimum(load.prompts, 1)
    return load.tokens if axis == "tokens" else np.maximum(load.decoding + load.prompts, 1), None, 1.0


def _price_in_step(context: Context, deployment: Deployment, call: Call, load: StepLoad) -> Latency:
    first, second, share = _sizes(call, load)
    latency = price(context.bank, deployment.source, call, first, second)
    return replace(latency, ms=latency.ms * share)


def _floor_ms(deployment: Deployment, load: StepLoad) -> float:
    """What the data sheet allows for a step's dense GEMMs, whose work no routing or cache layout can shrink."""
    gemms = [call for call in forward_calls(deployment) if call.op == "gemm" and call.part != "prefill_attention"]
    floor_ms = 0.0
    for call in gemms:
        shape = call_shape(call, _sizes(call, load)[0])
        floor_ms += call.count * float(OPS["gemm"].hardware_limit_ms(shape, deployment.gpu, warm_l2=False)[0])
    return floor_ms


def price_phase(
    context: Context, deployment: Deployment, load: StepLoad, costs: EngineCosts, passes: int = 1
) -> tuple[list[Part], Latency]:
    """Return the parts of `passes` equal steps that only prefill or only decode, and the total of their ops."""
    phase, other = ("decode", "prefill") if load.prompt_tokens is None else ("prefill", "decode")
    every_call = forward_calls(deployment)
    calls = [call for call in every_call if PARTS[call.part] != other]
    latencies = [_price_in_step(context, deployment, call, load) for call in calls]
    counts = [call.count * float(np.ravel(part_scale(call.part, load.tokens, costs))[0]) for call in calls]
    ops = total(latencies, counts)
    rest = untabled_ms(ops.ms, load, uncovered_work(deployment, every_call), costs, default_scheduler(deployment))
    lines = [
        (call.name, call.op, count * latency.ms[0], Basis(latency.basis[0]))
        for call, count, latency in zip(calls, counts, latencies, strict=True)
    ]
    lines += [(name, "analytic", ms[0], Basis.ANALYTIC) for name, ms in rest.items() if ms[0] > 0]
    return [Part(phase=phase, name=n, op=op, ms=float(passes * ms), basis=b.label) for n, op, ms, b in lines], ops


def estimate_step(context: Context, case: StepCase) -> StepEstimate:
    deployment = context.deployment(case)
    check_length(deployment.architecture, "input_len", case.input_len)
    batch = math.ceil(case.batch / case.attention_dp)
    passes = math.ceil(batch * case.input_len / _MAX_PASS_TOKENS)
    pass_tokens = batch * case.input_len / passes

    def room_bytes(candidate: Deployment) -> float:
        pool = footprint(candidate, pass_tokens, batch, None).cache_pool
        return float(pool - batch * sequence_bytes(candidate, case.input_len + 1))

    if room_bytes(deployment) < 0:
        raise does_not_fit(deployment, room_bytes, f"the cache of {batch:,} x {case.input_len:,} tokens")
    profile, length = engine_profile(context.export.sections, deployment.source), np.array([float(case.input_len)])
    prefill = StepLoad(
        decoding=np.zeros(1), context_len=length, prompt_tokens=np.array([pass_tokens]), prompt_len=length
    )
    decode = StepLoad(decoding=np.array([float(batch)]), context_len=length + 1)
    phases = {
        "prefill_ms": price_phase(context, deployment, prefill, profile.costs, passes),
        "decode_ms": price_phase(context, deployment, decode, profile.costs),
    }
    times_ms, ranges = {name: sum(part.ms for part in parts) for name, (parts, _) in phases.items()}, {}
    floors_ms = {"prefill_ms": passes * _floor_ms(deployment, prefill), "decode_ms": _floor_ms(deployment, decode)}
    for name, (_, ops) in phases.items():
        low, high = (float(times_ms[name] * end) for end in range_factors(profile.tpot_range, ops.log_width[0]))
        ranges[name] = Range(min(max(low, floors_ms[name]), times_ms[name]), high)
    memory = footprint(deployment, pass_tokens, batch, None)
    return StepEstimate(
        inputs=deployment_inputs(deployment) | {"batch": case.batch, "input_len": case.input_len},
        basis=Basis(max(ops.basis[0] for _, ops in phases.values())).label,
        ranges=ranges,
        breakdown=tuple(part for parts, _ in phases.values() for part in parts),
        memory_gb={
            "weights": memory.weights / GB,
            "kv_cache": float(memory.cache_pool - room_bytes(deployment)) / GB,
            "activations": float(memory.activations) / GB,
            "reserve": float(memory.reserve) / GB,
            "free": room_bytes(deployment) / GB,
        },
        notes=deployment.notes,
        prefill_ms=times_ms["prefill_ms"],
        decode_ms=times_ms["decode_ms"],
    )
