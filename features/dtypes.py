"""Number formats: their size in memory and the arithmetic unit they run on."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.errors import unknown_name


@dataclass(frozen=True, slots=True)
class Dtype:
    name: str
    weight_bytes: float  # includes block scales
    activation_bytes: float
    pipe: str


DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("bf16", 2, 2, "bf16"),
        Dtype("fp32", 4, 4, "bf16"),
        Dtype("fp8", 1, 1, "fp8"),
        Dtype("fp8_block", 1 + 4 / 128**2, 1, "fp8"),
        Dtype("nvfp4", 0.5625, 0.5625, "fp4"),
        Dtype("int8", 1, 1, "int8"),
        Dtype("int8_wo", 1, 2, "bf16"),
        Dtype("int4", 0.5, 2, "bf16"),
        Dtype("w4afp8", 0.5, 1, "fp8"),
        Dtype("mxfp4", 0.53125, 2, "bf16"),
        Dtype("w4a8_mxfp4", 0.53125, 1, "fp8"),
        Dtype("w4a4_mxfp4", 0.53125, 0.53125, "fp4"),
    )
}

# fp16 and bf16 share their size and unit, and the public tables use one name for both.
_ALIASES = {
    "bf16": "bfloat16 float16 fp16 f16 half",
    "fp32": "float32 float f32",
    "fp8": "float8 e4m3 fp8_e4m3 fp8_e5m2 float8_e4m3fn float8_e4m3fnuz f8e4m3 f8e5m2",
    "fp8_block": "block_fp8 fp8_blockwise fp8block",
    "nvfp4": "fp4",
    "int8": "sq w8a8 smoothquant uint8",
    "int8_wo": "w8a16",
    "int4": "int4_wo w4a16 awq gptq",
    "w4afp8": "w4a8",
    "mxfp4": "w4a16_mxfp4",
    "w4a8_mxfp4": "w4a8_mxfp4_mxfp8",
    "w4a4_mxfp4": "float4_e2m1fn_x2",
}
_CANONICAL = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}


def dtype_name(label: str) -> str:
    """Return the canonical name for any accepted spelling."""
    key = "_".join(label.lower().strip().removeprefix("torch.").replace("-", " ").split())
    if key not in _CANONICAL:
        raise unknown_name("dtype", label, _CANONICAL, f"Accepted: {', '.join(DTYPES)}.")
    return _CANONICAL[key]
