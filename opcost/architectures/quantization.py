"""Read a checkpoint's quantization block: transformers, compressed-tensors and ModelOpt styles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opcost.architectures.layers import Quantization
from opcost.errors import InputError

_EXCLUSION_KEYS = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")
_MODELOPT = {"nvfp4": "nvfp4", "fp8_pb": "fp8_block", "fp8": "fp8", "w4a": "int4", "int4": "int4", "int8": "int8"}


def _by_bits(bits: object, notes: list[str]) -> str:
    if bits not in (4, 8):
        notes.append(f"{bits}-bit weights have no benchmark: timed and sized as int4.")
    return "int8" if bits == 8 else "int4"


def _compressed_tensors(block: Mapping[str, Any], notes: list[str]) -> str:
    groups = [group for group in (block.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        return "bf16"
    weights = groups[0]["weights"]
    if weights.get("type") != "float":
        return _by_bits(weights.get("num_bits"), notes)
    if weights.get("num_bits") == 4:
        return "mxfp4" if weights.get("group_size") == 32 else "nvfp4"
    return "fp8_block" if weights.get("strategy") == "block" else "fp8"


def _weights(block: Mapping[str, Any], notes: list[str]) -> str:
    method, algorithm = str(block.get("quant_method", "")).lower(), str(block.get("quant_algo") or "").lower()
    if known := next((dtype for prefix, dtype in _MODELOPT.items() if algorithm.startswith(prefix)), None):
        return known
    if "config_groups" in block:
        return _compressed_tensors(block, notes)
    if "fp8" in method:
        return "fp8_block" if block.get("weight_block_size") else "fp8"
    if method == "mxfp4":
        return "mxfp4"
    if block.get("load_in_4bit") or block.get("load_in_8bit"):
        notes.append("bitsandbytes weights are timed with the engines' own, faster, integer kernels.")
        return "int4" if block.get("load_in_4bit") else "int8"
    if bits := block.get("bits") or block.get("w_bit"):
        return _by_bits(bits, notes)
    notes.append(f"quantization '{method or algorithm}' is unknown: assumed bf16 weights. Choose with --weights.")
    return "bf16"


def read_quantization(block: Any, layer_count: int, origin: str, notes: list[str]) -> Quantization:
    """Assumptions are appended to `notes`."""
    if not block:
        return Quantization()
    try:
        block = block.get("quantization", block)
        weights = _weights(block, notes)
        excluded = [str(name) for key in _EXCLUSION_KEYS for name in block.get(key) or []]
        cache = block.get("kv_cache_quant_algo") or block.get("kv_cache_scheme")
    except (AttributeError, TypeError) as error:
        raise InputError(f"{origin}: 'quantization_config' is not laid out as any known format.") from error
    excluded = [name for name in excluded if not any(word in name for word in ("vision", "visual", "norm", "indexer"))]

    def mostly_excluded(*words: str) -> bool:
        names = [name for name in excluded if any(word in name for word in words)]
        every_layer = any(not any(character.isdigit() for character in name) for name in names)
        return every_layer or len(names) > layer_count / 2

    return Quantization(
        weights=weights,
        kv_cache="fp8" if cache else None,
        attention=not mostly_excluded("self_attn"),
        dense_mlps=not mostly_excluded("shared_experts", "shared_expert*", "shared_expert.", "mlp.up_proj"),
    )
