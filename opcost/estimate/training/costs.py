"""The constants of a training step that no table gives, and a user's calibration of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opcost.features.gpus import Gpu


@dataclass(frozen=True, kw_only=True)
class TrainingCosts:
    # Backward recomputes the scores and runs four more matrix products against forward's two.
    attention_backward: float = 2.7
    # From Hopper on, the serving kernels in the tables outrun FlashAttention-2, which most trainers use.
    attention_slowdown: float = 1.8
    # Uncompiled stacks range from FlashAttention-2 to older kernels of half its speed.
    uncompiled_attention_slowdown: float = 1.7
    # Element-wise traffic, as multiples of one pass each for norms, rotary embedding and the activation.
    compiled_passes: float = 1.0
    fused_kernel_passes: float = 1.85
    unfused_passes: float = 3.0
    # Casting and transposing each GEMM's operands to fp8, beyond what the GEMM tables time.
    fp8_cast_passes: float = 1.0
    # Host time to launch one layer's forward and backward without a compiler. A compiler leaves a quarter.
    layer_launch_ms: float = 2.5
    # In a job, a collective waits for its slowest rank and shares the GPU with compute.
    communication_slowdown: float = 1.45
    # The share of data-parallel communication that can hide behind compute.
    overlap: float = 0.65
    # Passes over the optimizer's state: one for a fused update, the rest for clipping, zeroing and casts.
    optimizer_passes: float = 1.9

    # What `opcost calibrate` fits.
    time_scale: float = 1.0
    attention_scale: float = 1.0
    optimizer_scale: float = 1.0
    communication_scale: float = 1.0
    launch_scale: float = 1.0
    state_memory_scale: float = 1.0
    activation_memory_scale: float = 1.0
    # Log half-widths of the 90% ranges, before the ops' own are added.
    time_width: float = 0.15
    communication_width: float = 0.8
    memory_width: float = 0.2

    @property
    def communication(self) -> float:
        return self.communication_slowdown * self.communication_scale


def training_costs(sections: Mapping[str, Any], gpu: Gpu) -> TrainingCosts:
    return TrainingCosts(**sections.get("training_calibrations", {}).get(gpu.name, {}))
