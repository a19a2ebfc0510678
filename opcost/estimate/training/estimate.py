"""Training estimates: a step's time from its micro-batches, the pipeline and the data-parallel exchange."""

from __future__ import annotations

import math
from dataclasses import asdict

from opcost.architectures.layers import Architecture, Attention, LatentAttention
from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.context import Context
from opcost.estimate.engine.memory import GB
from opcost.estimate.forward.deployment import check_pipeline, check_tensor_parallel
from opcost.estimate.results import Part, Range
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.costs import TrainingCosts, training_costs
from opcost.estimate.training.memory import peak_memory_bytes, stage_layers, usable_bytes
from opcost.estimate.training.result import TrainingEstimate
from opcost.estimate.training.work import MicroBatchWork
from opcost.features.gpus import Gpu
from opcost.models.ranges import Basis

_HOPPER = 90
_MS_PER_DAY = 86_400_000
_PART_OPS = {"linear": "gemm", "attention": "context_attention", "output_head": "gemm"}
_COMMUNICATION = ("tensor_parallel", "data_parallel", "pipeline_transfer")
# Keys are (phase, name).
Parts = dict[tuple[str, str], float]


def _layer_parts(work: MicroBatchWork, gpu: Gpu, case: TrainingCase, costs: TrainingCosts) -> Parts:
    attention = work.attention_forward * costs.attention_scale
    attention *= costs.attention_slowdown if gpu.sm_version >= _HOPPER else 1
    attention *= 1 if case.compile else costs.uncompiled_attention_slowdown
    passes = (
        costs.compiled_passes if case.compile else costs.unfused_passes if case.unfused else costs.fused_kernel_passes
    )
    elementwise = work.elementwise * (passes + costs.fp8_cast_passes * (case.precision == "fp8"))
    tensor_parallel = work.tensor_parallel_forward * costs.communication
    forward = {
        "linear": work.linear_forward,
        "attention": attention,
        "elementwise": elementwise / 3,
        "tensor_parallel": tensor_parallel,
    }
    backward = {
        "linear": work.linear_backward,
        "attention": attention * costs.attention_backward,
        "elementwise": 2 * elementwise / 3,
        "tensor_parallel": tensor_parallel,
    }
    again = {"none": {}, "selective": {"attention": attention}, "full": forward}[case.recompute]
    phases = {"forward": forward, "recompute": again, "backward": backward}
    parts = {(phase, name): ms for phase, times in phases.items() for name, ms in times.items()}
    device_ms = sum(parts.values())
    launch_ms = costs.layer_launch_ms * costs.launch_scale * (0.25 if case.compile else 1)
    launch_ms *= (1 + (case.recompute == "full") / 3) * (1 + (case.tp > 1) / 2)
    return parts | {("step", "host"): (device_ms**4 + launch_ms**4) ** 0.25 - device_ms}


def _exposed_ms(communication_ms: float, compute_ms: float, overlap: float) -> float:
    return communication_ms - overlap * min(communication_ms, compute_ms)


def step_parts(
    architecture: Architecture, gpu: Gpu, case: TrainingCase, work: MicroBatchWork, costs: TrainingCosts
) -> Parts:
    """The slowest pipeline stage's time in one optimizer step."""
    layer = _layer_parts(work, gpu, case, costs)
    head = {("step", "output_head"): work.output_head, ("step", "loss"): work.loss}
    transfer = {("step", "pipeline_transfer"): work.pipeline_transfer * costs.communication}
    stages = [
        {key: ms * layers for key, ms in layer.items()} | transfer | (head if stage == case.pp - 1 else {})
        for stage, layers in enumerate(stage_layers(architecture.layer_count, case.pp))
    ]
    stage_ms = [sum(stage.values()) for stage in stages]
    slowest_ms = max(stage_ms)
    parts = {key: ms * case.grad_accum for key, ms in stages[stage_ms.index(slowest_ms)].items()}
    # The first micro-batch fills the pipeline and the last drains it.
    parts["step", "pipeline_bubble"] = sum(stage_ms) - slowest_ms
    reduction_ms, gather_ms = (ms * costs.communication for ms in (work.gradient_reduction, work.weight_gather))
    if case.sharding == "full":
        # Each micro-batch gathers the weights for forward and for backward, and scatters its gradients.
        exposed_ms = case.grad_accum * _exposed_ms(2 * gather_ms + reduction_ms, slowest_ms, costs.overlap)
    else:
        # Gradients are final only in the last micro-batch's backward.
        exposed_ms = _exposed_ms(reduction_ms, 2 * slowest_ms / 3, costs.overlap) + gather_ms * (
            case.sharding == "zero1"
        )
    parts["step", "data_parallel"] = exposed_ms
    parts["step", "optimizer"] = work.optimizer * costs.optimizer_passes * costs.optimizer_scale
    return {key: ms * costs.time_scale for key, ms in parts.items() if ms > 0}


def model_flops_per_token(architecture: Architecture, seq_len: int) -> float:
    """The usual count for MFU: six per active weight, plus attention without its causal saving or recomputation."""
    lookups = (
        architecture.embedding_parameters - architecture.tied_embeddings * architecture.vocabulary * architecture.hidden
    )
    flops = 6.0 * (architecture.parameters(active=True) - lookups)
    for layer, count in architecture.layers:
        if isinstance(mixer := layer.mixer, Attention):
            flops += 12 * count * mixer.heads * mixer.head_dim * min(seq_len, mixer.window or seq_len)
        elif isinstance(mixer, LatentAttention):
            flops += 6 * count * mixer.heads * (mixer.nope_dim + mixer.rope_dim + mixer.value_dim) * seq_len
    return flops


def resolve(context: Context, case: TrainingCase) -> tuple[Architecture, Gpu]:
    architecture, gpu = context.architecture(case.model), context.gpu(case.gpu)
    check_tensor_parallel(architecture, case.tp)
    check_pipeline(architecture, case.pp)
    if case.precision == "fp8" and not gpu.supports("fp8"):
        raise InputError(f"precision is fp8, but {gpu.name} has no fp8 unit. Use mixed.")
    return architecture, gpu


def _check_fit(memory_gb: dict[str, float], architecture: Architecture, gpu: Gpu) -> None:
    if sum(memory_gb.values()) * GB <= usable_bytes(gpu):
        return
    items = ", ".join(f"{name} {size:,.1f}" for name, size in memory_gb.items())
    by_activations = memory_gb["activations"] + memory_gb["logits"] > sum(memory_gb.values()) / 2
    remedy = "a smaller --micro-batch or --recompute full" if by_activations else "more --gpus with --sharding full"
    raise DoesNotFitError(
        f"training {architecture.name} does not fit in memory: each GPU needs {sum(memory_gb.values()):,.1f} GB"
        f" ({items}) and {gpu.name} has {usable_bytes(gpu) / GB:,.1f} GB to use. Try {remedy}."
    )


def _breakdown(parts: Parts, ops_basis: Basis) -> tuple[Part, ...]:
    return tuple(
        Part(
            phase=phase,
            name=name,
            op=_PART_OPS.get(name, "nccl" if name in _COMMUNICATION[:2] else "analytic"),
            ms=ms,
            basis=(ops_basis if name in _PART_OPS else Basis.ANALYTIC).label,
        )
        for (phase, name), ms in parts.items()
    )


def estimate_training(context: Context, case: TrainingCase) -> TrainingEstimate:
    architecture, gpu = resolve(context, case)
    costs = training_costs(context.export.sections, gpu)
    memory_gb = {name: size / GB for name, size in peak_memory_bytes(architecture, case, costs).items()}
    _check_fit(memory_gb, architecture, gpu)
    work = context.training_pricer.work(architecture, gpu, case)
    parts, basis = step_parts(architecture, gpu, case, work, costs), Basis(work.ops.basis[0])
    step_ms, peak_gb = sum(parts.values()), sum(memory_gb.values())
    tokens_per_step = case.tokens_per_step
    tokens_per_s = 1000 * tokens_per_step / step_ms
    mfu = (
        model_flops_per_token(architecture, case.seq_len)
        * tokens_per_step
        / (step_ms * case.gpus * gpu.flops_per_ms("bf16"))
    )
    days = case.tokens / tokens_per_step * step_ms / _MS_PER_DAY if case.tokens else None
    gpu_hours = days * 24 * case.gpus if days else None
    unsure_ms = sum(ms for (_, name), ms in parts.items() if name in (*_COMMUNICATION, "host", "pipeline_bubble"))
    time_width = math.hypot(costs.time_width, costs.communication_width * unsure_ms / step_ms, work.ops.log_width[0])
    timed = {"step_ms": step_ms, "tokens_per_s": tokens_per_s, "mfu": mfu, "days": days, "gpu_hours": gpu_hours}
    ranges = {name: _around(value, time_width) for name, value in timed.items() if value}
    ranges["peak_memory_gb"] = _around(peak_gb, costs.memory_width)
    notes = list(architecture.assumptions)
    if ranges["peak_memory_gb"].high * GB > usable_bytes(gpu):
        notes.append("memory is tight: the top of its range does not fit.")
    if case.seq_len > architecture.max_positions:
        notes.append(f"seq_len is beyond the {architecture.max_positions:,} positions in the model's config.")
    if architecture.experts:
        notes.append("experts are split by tp alone, and no measured run validates MoE training.")
    if costs != TrainingCosts():
        notes.append(f"calibrated on your training runs on {gpu.name}.")
    return TrainingEstimate(
        inputs=asdict(case) | {"model": architecture.name, "gpu": gpu.name},
        basis=basis.label,
        ranges=ranges,
        breakdown=_breakdown(parts, basis),
        memory_gb=memory_gb,
        notes=tuple(notes),
        step_ms=step_ms,
        tokens_per_s=tokens_per_s,
        mfu=mfu,
        peak_memory_gb=peak_gb,
        tokens_per_step=tokens_per_step,
        days=days,
        gpu_hours=gpu_hours,
    )


def _around(value: float, log_width: float) -> Range:
    return Range(value * math.exp(-log_width), value * math.exp(log_width))
