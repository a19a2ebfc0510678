"""The constants of a training step that no table gives: the pipeline's fit, and a user's calibration."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from opcost.errors import InputError
from opcost.hardware.gpus import Gpu
from opcost.models.export import SHIPPED, read_manifest
from opcost.spec.cases import TrainingCase
from opcost.training.setup import Setup
from opcost.training.stacks import FRAMEWORK_GPUS
from opcost.values import MAX_COUNT

FITTED_SECTION = "training_costs"
CALIBRATIONS_SECTION = "training_stack_calibrations"


@dataclass(frozen=True, kw_only=True)
class TrainingCosts:
    """The defaults are where the fit starts, and what it is pulled toward."""

    # Matrix products in a job, which runs at its power limit, over those in a benchmark.
    product_scale: float = 1.0
    # Further factors: on Blackwell, which that limit slows more; in fp8; and for experts.
    blackwell_product_scale: float = 1.0
    fp8_product_scale: float = 1.0
    experts_scale: float = 1.0
    # Backward recomputes the scores and runs four more matrix products against forward's two.
    attention_backward: float = 2.7
    # FlashAttention-2 over the serving kernel in the tables, and a kernel of unknown age over FlashAttention-2.
    flash2_attention: float = 1.0
    unknown_attention: float = 1.5
    # On Hopper and datacenter Blackwell, serving kernels use instructions that FlashAttention-2 does not. cuDNN's do.
    attention_slowdown: float = 1.8
    cudnn_attention: float = 1.2
    # Element-wise traffic, as multiples of one pass each for norms, rotary embedding and the activation.
    compiled_passes: float = 1.0
    engine_passes: float = 1.0
    fused_kernel_passes: float = 2.0
    unfused_passes: float = 3.0
    # Casting and transposing each GEMM's operands to fp8.
    fp8_cast_passes: float = 1.0
    engine_fp8_cast_passes: float = 1.0
    # Passes over an adapter's input and output. PEFT also casts both, drops out and scales, each in fp32.
    adapter_passes: float = 2.0
    fp32_adapter_passes: float = 8.0
    dequantize_passes: float = 1.5
    # Host time to launch forward and backward: of a layer, a router with its experts, and a wrapped matrix.
    layer_launch_ms: float = 2.5
    routing_launch_ms: float = 3.0
    matrix_launch_ms: float = 0.2
    # In a job, a collective waits for its slowest rank and shares the GPU with compute.
    communication_slowdown: float = 1.5
    # The share of the network's line rate that Megatron's large buckets of gradients and weights reach.
    engine_line_rate: float = 0.8
    all_to_all_slowdown: float = 1.0
    # The share of traffic that can hide behind compute: data- and context-parallel, then in Transformer Engine.
    overlap: float = 0.65
    engine_overlap: float = 0.8
    tensor_overlap: float = 0.65
    # Passes over the optimizer's state: one for a fused update, the rest for clipping, zeroing and casts.
    optimizer_passes: float = 2.0
    # Passes that add a further micro-batch's gradients to the sum, and repeat autocast's casts.
    accumulation_passes: float = 1.0

    # MLP-wide tensors that a layer's backward holds at once.
    backward_copies: float = 3.0
    # Bytes per logit of a fused loss in Transformer Engine, and in a model that also returns its logits.
    engine_logit_bytes: float = 4.0
    returned_logit_bytes: float = 8.0
    # Copies of each frozen layer's input that FSDP 1 holds, and of a moment that PyTorch's Adam makes.
    held_input_copies: float = 2.0
    update_copies: float = 1.0

    # Log half-widths of the 90% ranges. Time's grows with the share of communication, host time and bubbles,
    # and with expert parallelism.
    time_width: float = 0.15
    communication_width: float = 0.8
    expert_parallel_width: float = 0.3
    memory_width: float = 0.2
    # The least for memory under a stack whose memory no run has measured.
    unmeasured_memory_width: float = 0.2

    # What `opcost calibrate` fits.
    time_scale: float = 1.0
    attention_scale: float = 1.0
    optimizer_scale: float = 1.0
    communication_scale: float = 1.0
    launch_scale: float = 1.0
    adapter_scale: float = 1.0
    state_memory_scale: float = 1.0
    activation_memory_scale: float = 1.0
    # With no stack named, this many GPUs or more run a framework. A calibration keeps the trainer of its runs.
    framework_gpus: int = FRAMEWORK_GPUS

    def memory_log_width(self, setup: Setup) -> float:
        is_measured = setup.stack.memory_measured and not setup.upcasts
        return self.memory_width if is_measured else max(self.memory_width, self.unmeasured_memory_width)


def _updated(costs: TrainingCosts, stored: Mapping[str, Any]) -> TrainingCosts:
    if unknown := stored.keys() - {field.name for field in fields(costs)}:
        raise InputError(f"the export's training cost '{min(unknown)}' comes from a newer opcost. Upgrade.")
    return replace(costs, **stored)


@cache
def _shipped() -> TrainingCosts:
    return _updated(TrainingCosts(), read_manifest(SHIPPED).sections[FITTED_SECTION])


def fitted_costs(sections: Mapping[str, Any]) -> TrainingCosts:
    """What an export has not fitted itself, it gets from the shipped predictor."""
    return _updated(_shipped(), sections.get(FITTED_SECTION, {}))


def calibration_key(gpu: Gpu, stack: str | None) -> str:
    """A calibration describes one stack, so it must not correct another."""
    return f"{gpu.name}/{stack}" if stack else gpu.name


def calibration_keys(sections: Mapping[str, Any]) -> set[str]:
    return set(sections.get(CALIBRATIONS_SECTION, {}))


def one_trainer(is_framework: bool) -> dict[str, Any]:
    return {"framework_gpus": 1 if is_framework else MAX_COUNT}


def training_costs(sections: Mapping[str, Any], gpu: Gpu, case: TrainingCase) -> TrainingCosts:
    """A calibration may list `variants`: further costs, each for the cases with some values of their flags."""
    stored = dict(sections.get(CALIBRATIONS_SECTION, {}).get(calibration_key(gpu, case.stack), {}))
    for variant in stored.pop("variants", ()):
        if all(getattr(case, name) == value for name, value in variant["when"].items()):
            stored |= variant["costs"]
    return _updated(fitted_costs(sections), stored)
