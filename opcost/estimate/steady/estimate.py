"""Serving estimates: latency, throughput, their ranges, and where the time goes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from opcost.estimate.cases import ServingCase
from opcost.estimate.context import Context
from opcost.estimate.engine.costs import EngineCosts, EngineProfile
from opcost.estimate.engine.memory import GB
from opcost.estimate.engine.step_time import StepLoad, read_tables
from opcost.estimate.forward.calls import PARTS, forward_calls
from opcost.estimate.forward.curves import BASIS, WIDTH, CurveStack
from opcost.estimate.forward.deployment import Deployment
from opcost.estimate.forward.pricing import overall_basis
from opcost.estimate.results import Part, Range, ServingEstimate
from opcost.estimate.steady.batch import ServingBatch, prepare
from opcost.estimate.steady.cycle import Schedule, schedule
from opcost.features.ops.declaration import Floats
from opcost.models.ranges import Basis

RANGED_METRICS = (
    "ttft_ms",
    "tpot_ms",
    "request_latency_ms",
    "output_tokens_per_s",
    "tokens_per_s_per_user",
    "tokens_per_s_per_gpu",
    "requests_per_s",
)


@dataclass(frozen=True)
class Sureness:
    """The ops' own log half-width and basis, weighted by the time that each part takes."""

    log_width: Floats
    basis: Floats


def sureness(stack: CurveStack, steps: list[tuple[StepLoad, dict[str, Floats]]]) -> Sureness:
    times_ms = np.array([parts[part] for _, parts in steps for part in PARTS])
    readings = ([read_tables(stack, load, field) for load, _ in steps] for field in (WIDTH, BASIS))
    widths, bases = (np.array([values[part] for values in reading for part in PARTS]) for reading in readings)
    return Sureness((times_ms * widths).sum(axis=0) / times_ms.sum(axis=0), overall_basis(times_ms, bases))


def schedule_sureness(batch: ServingBatch, result: Schedule) -> Sureness:
    return sureness(batch.stack, [(result.mixed, result.mixed_parts), (result.decode, result.decode_parts)])


def range_factors(log_range: Any, op_width: Any) -> tuple[Floats, Floats]:
    """Multipliers for the two ends. `log_range` has shape (2,) or (2, cases)."""
    return np.exp(-np.hypot(log_range[0], op_width)), np.exp(np.hypot(log_range[1], op_width))


def rate_metrics(ttft_ms: Floats, tpot_ms: Floats, clients: Any, output_len: Any, gpus: Any) -> dict[str, Floats]:
    """Throughput follows from Little's law."""
    latency_ms = ttft_ms + (output_len - 1) * tpot_ms
    requests_per_s = 1000 * clients / latency_ms
    return {
        "ttft_ms": ttft_ms,
        "tpot_ms": tpot_ms,
        "request_latency_ms": latency_ms,
        "output_tokens_per_s": requests_per_s * output_len,
        "tokens_per_s_per_user": 1000 / tpot_ms,
        "tokens_per_s_per_gpu": requests_per_s * output_len / gpus,
        "requests_per_s": requests_per_s,
    }


def ranged_metrics(
    ttft_ms: Floats, tpot_ms: Floats, profiles: list[EngineProfile], index: Any, op_width: Floats, *load: Any
) -> dict[str, Floats]:
    """Every metric with its `_low` and `_high`. `load` is (clients, output_len, gpus)."""
    ttft = range_factors(np.array([profile.ttft_range for profile in profiles])[index].T, op_width)
    tpot = range_factors(np.array([profile.tpot_range for profile in profiles])[index].T, op_width)
    metrics = rate_metrics(ttft_ms, tpot_ms, *load)
    # Time moves between waiting and decoding without changing their sum, so totals are as sure as TPOT is.
    fast, slow = (rate_metrics(ttft_ms * factor, tpot_ms * factor, *load) for factor in tpot)
    fast["ttft_ms"], slow["ttft_ms"] = ttft_ms * ttft[0], ttft_ms * ttft[1]
    for name in RANGED_METRICS:
        metrics[f"{name}_low"], metrics[f"{name}_high"] = np.sort([fast[name], slow[name]], axis=0)
    return metrics


def evaluate(batch: ServingBatch, costs: EngineCosts | None = None) -> tuple[dict[str, Floats], Schedule]:
    """One array per result column. `basis` holds numbers of `Basis`."""
    columns, result = batch.columns, schedule(batch.stack, batch.work, costs or batch.costs)
    sure, load = (
        schedule_sureness(batch, result),
        (columns["concurrency"], columns["output_len"], columns["total_gpus"]),
    )
    metrics = ranged_metrics(result.ttft_ms, result.tpot_ms, batch.profiles, batch.index, sure.log_width, *load)
    cache_bytes = np.ceil(columns["admitted"]) * columns["sequence_bytes"]
    return metrics | {
        "queue_ms": result.queue_ms,
        "total_gpus": columns["total_gpus"],
        "running_sequences": np.round(columns["concurrency"] * columns["admitted"] / columns["clients"]),
        "max_sequences": columns["max_sequences"],
        "weights_gb": columns["weights"] / GB,
        "kv_cache_gb": np.minimum(cache_bytes, columns["cache_pool"]) / GB,
        "basis": sure.basis,
    }, result


def deployment_inputs(deployment: Deployment) -> dict[str, Any]:
    layout = deployment.layout
    return {
        "model": deployment.architecture.name,
        "gpu": deployment.gpu.name,
        "engine": deployment.source.engine,
        "engine_version": deployment.source.version,
        "weights": deployment.formats.weights,
        "kv_cache": deployment.formats.kv_cache,
        **{name: getattr(layout, name) for name in ("tp", "pp", "ep", "attention_dp")},
    }


def _breakdown(batch: ServingBatch, result: Schedule) -> tuple[Part, ...]:
    calls, parts = forward_calls(batch.deployments[0]), []
    ops = {part: "+".join(dict.fromkeys(call.op for call in calls if call.part == part)) for part in PARTS}
    phases = (("prefill", result.mixed, result.mixed_parts), ("decode", result.decode, result.decode_parts))
    for phase, load, times_ms in phases:
        bases = read_tables(batch.stack, load, BASIS)
        for name, ms in times_ms.items():
            basis = Basis(int(bases[name][0])) if name in bases else Basis.ANALYTIC
            if ms[0] > 1e-4:
                parts.append(
                    Part(phase=phase, name=name, op=ops.get(name, "analytic"), ms=float(ms[0]), basis=basis.label)
                )
    return tuple(parts)


def estimate_serving(context: Context, case: ServingCase) -> ServingEstimate:
    batch, failures = prepare(context, [case])
    if batch is None:
        raise failures[0]
    arrays, result = evaluate(batch)
    values = {name: float(column[0]) for name, column in (batch.columns | arrays).items()}
    deployment, running = batch.deployments[0], int(values["running_sequences"])
    notes = list(deployment.notes)
    if running < case.concurrency:
        cause = "the KV cache holds" if running >= values["max_sequences"] else "the engine's sequence cap allows"
        notes.append(f"{cause} {running:,} of the {case.concurrency:,} requests; the rest queue, which TTFT includes.")
    if batch.profiles[0].calibrated:
        notes.append(f"calibrated on your runs of {deployment.source.engine} on {deployment.gpu.name}.")
    workload = ("concurrency", "input_len", "output_len", "token_budget", "max_seqs")
    return ServingEstimate(
        inputs=deployment_inputs(deployment)
        | {name: int(values[name]) for name in workload}
        | {"memory_fraction": values["memory_fraction"]},
        basis=Basis(int(values["basis"])).label,
        ranges={name: Range(values[f"{name}_low"], values[f"{name}_high"]) for name in RANGED_METRICS},
        breakdown=_breakdown(batch, result),
        memory_gb={
            "weights": values["weights_gb"],
            "kv_cache": values["kv_cache_gb"],
            "activations": values["activations"] / GB,
            "reserve": values["reserve"] / GB,
            "free": values["cache_pool"] / GB - values["kv_cache_gb"],
        },
        notes=tuple(notes),
        **{name: values[name] for name in (*RANGED_METRICS, "queue_ms")},
        total_gpus=int(values["total_gpus"]),
        running_sequences=running,
        max_sequences=int(values["max_sequences"]),
    )
