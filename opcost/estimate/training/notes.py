"""What a training estimate assumed, and where it should not be trusted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from opcost.architectures.attention import Attention, LatentAttention
from opcost.estimate.engine.memory import GB
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.costs import calibration_key, calibration_keys
from opcost.estimate.training.fit import Placed
from opcost.estimate.training.setup import Setup, stack_of, unoffered

_UNMEASURED_STACKS = ("torchtitan", "other")


def _assumptions(asked: TrainingCase, setup: Setup) -> Iterator[str]:
    case = setup.case
    if asked.stack is None and case.stack:
        yield f"assumed --stack {case.stack}, as there are adapters."
    if setup.stack.attention == "unknown":
        yield "with no --stack, attention is as slow as in trainers of 2023 to 2025. Name yours for a closer estimate."
    if setup.stack.fp32_gradients and case.precision != "pure" and case.grad_dtype == "bf16" and not asked.grad_dtype:
        yield f"it fits only with --grad-dtype bf16, which is assumed; {case.stack}'s default of fp32 does not fit."
    if setup.stack is not stack_of(asked):
        yield "it fits only with AdamW(fused=True), which is assumed; PyTorch's default makes a copy of one moment."
    for name in unoffered(case, setup.stack):
        yield f"{case.stack} has no setting for {name} {getattr(case, name)}; it is estimated as if it had."
    if case.base_weights != "bf16" and setup.stack.fp32_adapters:
        architecture = setup.architecture
        outer = architecture.vocabulary * architecture.hidden * (1 if architecture.tied_embeddings else 2)
        stream = setup.pass_tokens * architecture.hidden * architecture.layer_count
        yield (
            "PEFT's prepare_model_for_kbit_training would turn the embeddings and the residual stream to fp32,"
            f" which takes about {2 * (outer + stream) / GB:,.1f} GB more than is counted."
        )


def _limits(setup: Setup) -> Iterator[str]:
    architecture = setup.architecture
    if setup.case.seq_len > architecture.max_positions:
        yield f"seq_len is beyond the {architecture.max_positions:,} positions in the model's config."
    if setup.case.stack in _UNMEASURED_STACKS:
        yield f"no measured run validates --stack {setup.case.stack}; it borrows the other stacks' constants."
    if architecture.experts:
        yield "experts are assumed to be evenly loaded, and few measured runs validate MoE training."
    if not all(isinstance(mixer, Attention | LatentAttention) for mixer, _ in architecture.mixers):
        yield "no measured run validates training with this model's kind of mixer."


def training_notes(
    asked: TrainingCase, placed: Placed, high_device_bytes: float, sections: Mapping[str, Any]
) -> Iterator[str]:
    setup = placed.setup
    gpu = setup.gpu
    yield from setup.architecture.assumptions
    if not placed.fits_safely:
        yield (
            f"memory is tight: it fits in {gpu.memory_bytes / GB:,.1f} GB only without fragmentation,"
            " and may run slower. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    elif high_device_bytes > gpu.memory_bytes:
        yield "memory is tight: the top of its range does not fit."
    yield from _assumptions(asked, setup)
    yield from _limits(setup)
    keys = calibration_keys(sections)
    own_key = calibration_key(gpu, setup.case.stack)
    if own_key in keys:
        yield f"calibrated on your training runs on {own_key}."
    elif any(key.partition("/")[0] == gpu.name for key in keys):
        yield f"your training calibration on {gpu.name} was made with another --stack or none, so it is not used."
