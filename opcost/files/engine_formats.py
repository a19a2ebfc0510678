"""What the engines call opcost's number formats."""

from __future__ import annotations

# A method that only names a family of checkpoints is blank: the checkpoint's own config has the format.
_WEIGHTS_BY_METHOD = {
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16"), "int4"),
    **dict.fromkeys(("modelopt_fp8", "w8a8_fp8", "fbgemm_fp8"), "fp8"),
    **dict.fromkeys(("modelopt_fp4", "petit_nvfp4"), "nvfp4"),
    **dict.fromkeys(("auto", "modelopt", "modelopt_mixed", "compressed-tensors", "compressed_tensors", "quark"), ""),
    "gpt_oss_mxfp4": "mxfp4",
    "w8a8_int8": "int8",
}


def weights_format(method: str) -> str:
    """The `weights` that an engine's `quantization` stands for. Blank means the checkpoint's."""
    return _WEIGHTS_BY_METHOD.get(method.lower(), method.lower())


def cache_dtype(label: str) -> str:
    """The `kv_cache` that an engine's `kv_cache_dtype` stands for. Blank means the checkpoint's."""
    label = label.lower()
    if label == "auto":
        return ""
    return "fp8" if label.startswith("fp8") else label
