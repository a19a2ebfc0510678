"""The number formats in which a checkpoint stores its modules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opcost.architectures.matrices import Module
from opcost.features.dtypes import DTYPES

# A 16-bit scale and a 4-bit zero point for every 128 weights, which the dtype's nominal size leaves out.
_INT4_SCALE_BYTES = 2.5 / 128
_FP8_BLOCK = 128


@dataclass(frozen=True, slots=True)
class WeightFormat:
    dtype: str
    # With scales and zero points.
    weight_bytes: float
    # Whether activations stay in 16 bits although the dtype has a faster unit.
    weight_only: bool = False
    # The inputs of a matrix that share one scale, so that no GPU's shard may end among them. 1 where none is known.
    group: int = 1


def usual_format(dtype: str) -> WeightFormat:
    weight_bytes = DTYPES[dtype].weight_bytes + (_INT4_SCALE_BYTES if dtype == "int4" else 0)
    return WeightFormat(dtype, weight_bytes, group=_FP8_BLOCK if dtype == "fp8_block" else 1)


BF16 = usual_format("bf16")
# Formats, each with the share of the module's layers that use it.
Mix = tuple[tuple[WeightFormat, float], ...]
ALL_BF16: Mix = ((BF16, 1.0),)


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantization:
    """What a checkpoint's config says. `weights` is the dtype of most quantized parameters."""

    weights: str = "bf16"
    # The quantizer, as `quant_method` names it.
    method: str = ""
    kv_cache: str | None = None
    modules: Mapping[Module, Mix] = field(default_factory=dict)
