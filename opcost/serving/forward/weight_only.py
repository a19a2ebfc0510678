"""GEMMs that widen their weights as they read them (Marlin and its kin), which next to no table times."""

from __future__ import annotations

import numpy as np

from opcost.features.ops import OPS
from opcost.features.ops.declaration import Shape
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime
from opcost.models.ranges import Latency

# A weight, with its share of the scale and zero point of a group of 128.
WEIGHT_ONLY_BYTES = {"int4": 0.5 + 2.5 / 128, "int8_wo": 1.0}
_COMPUTE_BOUND_TOKENS = 4096.0
# Widening slows the arithmetic a little, and caps what one SM does: these kernels lack the newest instructions.
_WIDENING_SLOWDOWN = 1.1
_AMPERE_FLOPS_PER_SM_MS = 1.75e9
_LATER_FLOPS_PER_SM_MS = 3.2e9
_HOPPER = 90
_MEMORY_WIDTH = 0.15
_COMPUTE_WIDTH = 0.35


def weight_only_gemm(bank: OpBank, runtime: Runtime, shape: Shape, weight_bytes: float) -> Latency:
    """Read as fast as a bf16 GEMM of as many bytes, and multiply somewhat slower than one of the same shape.

    `shape` is that of the bf16 GEMM.
    """
    gemm = OPS["gemm"]
    gpu = runtime.gpu
    tokens = shape["m"]
    reading = bank.predict(gemm, runtime, {**shape, "m": np.ones_like(tokens), "k": shape["k"] * weight_bytes / 2})
    # That row may have come from L2.
    reading_ms = np.maximum(reading.ms, weight_bytes * shape["n"] * shape["k"] / gpu.bytes_per_ms)

    large = bank.predict(gemm, runtime, {**shape, "m": np.full_like(tokens, _COMPUTE_BOUND_TOKENS)})
    widened_ms = _WIDENING_SLOWDOWN * large.ms * tokens / _COMPUTE_BOUND_TOKENS
    sm_flops_per_ms = _AMPERE_FLOPS_PER_SM_MS if gpu.sm_version < _HOPPER else _LATER_FLOPS_PER_SM_MS
    capped_ms = 2 * tokens * shape["n"] * shape["k"] / (gpu.sm_count * sm_flops_per_ms)
    multiplying_ms = np.maximum(widened_ms, capped_ms)

    time_ms = np.hypot(reading_ms, multiplying_ms)
    width = _MEMORY_WIDTH + (_COMPUTE_WIDTH - _MEMORY_WIDTH) * (multiplying_ms / time_ms) ** 2
    return Latency(time_ms, np.hypot(large.log_width, width), large.basis)
