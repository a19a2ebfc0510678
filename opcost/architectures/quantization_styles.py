"""Each quantizer's way of writing its config, read as one list of rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opcost.architectures.module_names import NamePatterns
from opcost.architectures.weight_formats import BF16, WeightFormat, usual_format

Block = Mapping[str, Any]
_EXCLUSION_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "exclude",
    "exclude_modules",
    "ignored_layers",
    "llm_int8_skip_modules",
)
_MXFP8 = WeightFormat("fp8_block", 1 + 1 / 32, group=32)
# ModelOpt's algorithms, by a part of their name. The first that fits wins.
_ALGORITHMS = {
    "mxfp8": _MXFP8,
    "mxfp4": usual_format("mxfp4"),
    "nvfp4": usual_format("nvfp4"),
    "fp8_pb": usual_format("fp8_block"),
    "fp8_block": usual_format("fp8_block"),
    "w4a": usual_format("int4"),
    "int4": usual_format("int4"),
    "fp8": usual_format("fp8"),
    "w8a": usual_format("int8"),
    "int8": usual_format("int8"),
}
_USUAL_GROUP = 128


@dataclass(frozen=True)
class Rules:
    """A module takes the format of the first rule that names it, or else the default."""

    named: list[tuple[NamePatterns, WeightFormat]]
    default: WeightFormat


def _whole(value: object) -> int:
    """Absent counts as 0. Anything but a whole number, or one written as text, is a ValueError."""
    return 0 if value is None else int(str(value).removesuffix(".0"))


def _integer_format(bits: int, group_size: int, has_zero_points: bool, notes: list[str]) -> WeightFormat:
    """Weight-only. A group has a 16-bit scale; without groups, the scales of whole rows weigh next to nothing."""
    if bits < 1:
        raise ValueError(f"bits is {bits}")
    if bits >= 16:
        return BF16
    dtype = "int8" if bits > 4 else "int4"
    if bits not in (4, 8):
        notes.append(f"{bits}-bit weights have no benchmark: sized as they are, and timed as {dtype}.")
    weight_bytes = bits / 8
    if group_size > 0:
        weight_bytes += (2 + (bits / 8 if has_zero_points else 0)) / group_size
    return WeightFormat(dtype, weight_bytes, weight_only=dtype == "int8", group=max(group_size, 1))


def _algorithm_format(algorithm: object) -> WeightFormat | None:
    name = str(algorithm or "").lower()
    known = next((stored for part, stored in _ALGORITHMS.items() if part in name), None)
    if known and "a16" in name and known.dtype != "int4":
        return replace(known, weight_only=True)
    return known


def _group_format(group: Block, notes: list[str]) -> WeightFormat:
    """An entry of `config_groups`, as compressed-tensors and ModelOpt write them."""
    weights = group["weights"]
    bits = _whole(weights.get("num_bits"))
    group_size = _whole(weights.get("group_size"))
    if weights.get("type") != "float" or bits not in (4, 8):
        stored = _integer_format(bits, group_size, weights.get("symmetric") is False, notes)
    elif bits == 4:
        stored = usual_format("mxfp4" if group_size == 32 else "nvfp4")
    elif group_size == 32:
        stored = _MXFP8
    else:
        stored = usual_format("fp8_block" if weights.get("strategy") == "block" else "fp8")
    if stored.dtype in ("int4", "mxfp4", "bf16"):
        return stored
    return replace(stored, weight_only=not group.get("input_activations"))


def _method_format(block: Block, notes: list[str]) -> WeightFormat | None:
    """The format that the block's top-level keys state for every module."""
    method = str(block.get("quant_method", "")).lower()
    if known := _algorithm_format(block.get("quant_algo")):
        return known
    if method == "quark":
        scheme = block["global_quant_config"]
        stored = _algorithm_format(str(scheme["weight"]["dtype"]).replace("fp4", "mxfp4"))
        return stored and replace(stored, weight_only=not scheme.get("input_tensors"))
    if "fp8" in method and block.get("weight_block_size") and method != "mxfp8":
        return replace(usual_format("fp8_block"), group=max(_whole(block["weight_block_size"][-1]), 1))
    if block.get("load_in_4bit") or block.get("load_in_8bit"):
        notes.append("bitsandbytes weights are timed with the engines' own, faster, integer kernels.")
        if not block.get("load_in_4bit"):
            return usual_format("int8")
        # An fp32 scale for every 64 weights, unless the scales are quantized too.
        return WeightFormat("int4", 0.5 + (1 if block.get("bnb_4bit_use_double_quant") else 4) / 64)
    if bits := block.get("bits") or block.get("w_bit"):
        group_size = block.get("group_size", block.get("q_group_size", _USUAL_GROUP))
        return _integer_format(_whole(bits), _whole(group_size), True, notes)
    return _algorithm_format(method)


def _per_module_rules(block: Block, notes: list[str]) -> list[tuple[NamePatterns, WeightFormat]]:
    """Lists that give single modules a format: ModelOpt's, GPTQModel's and AutoRound's."""
    names: dict[WeightFormat, list[str]] = defaultdict(list)
    for name, entry in (block.get("quantized_layers") or {}).items():
        names[_algorithm_format(entry.get("quant_algo")) or BF16].append(name)
    for pattern, entry in (block.get("dynamic") or {}).items():
        stored = None if pattern.startswith("-:") else _method_format({**block, **entry}, notes)
        names[stored or BF16].append(f"re:{pattern.removeprefix('-:').removeprefix('+:')}")
    for name, entry in (block.get("extra_config") or {}).items():
        names[_method_format({**block, **entry}, notes) or BF16].append(f"re:{name}" if ".*" in name else name)
    return [(NamePatterns(patterns), stored) for stored, patterns in names.items()]


def read_rules(block: Block, notes: list[str]) -> Rules:
    """Assumptions are appended to `notes`. A block in no known layout raises what its first wrong key does."""
    named = _per_module_rules(block, notes)
    default = _method_format(block, notes)
    if named and default and str(block.get("quant_algo")).upper() == "MIXED_PRECISION":
        return Rules(named, default)  # a second quantizer converted some modules, and ignored the first one's
    named.append((NamePatterns(name for key in _EXCLUSION_KEYS for name in block.get(key) or []), BF16))
    groups = [group for group in (block.get("config_groups") or {}).values() if group.get("weights")]
    for group in groups:
        stored = _group_format(group, notes)
        targets = group.get("targets") or ["Linear"]
        if "Linear" not in targets:
            named.append((NamePatterns(targets), stored))
        elif not _algorithm_format(block.get("quant_algo")):
            default = stored
    if default and block.get("lm_head") is True:
        named.append((NamePatterns(["lm_head"]), default))
    if default is None and len(named) == 1 and "config_groups" not in block:
        method = block.get("quant_algo") or block.get("quant_method")
        if method:
            notes.append(f"quantization '{method}' is unknown: assumed bf16 weights. Choose with --weights.")
    return Rules(named, default or BF16)
