"""A PEFT adapter's `adapter_config.json`, which names a base model instead of describing one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from opcost.errors import InputError

FILE = "adapter_config.json"
_ATTENTION_MODULE = re.compile(r"(qkv|[qkvo]|out)_proj|query_key_value|c_attn|(q_[ab]|kv_[ab])_proj\w*")


class AdapterConfigError(InputError):
    """Training catches this, and takes `flags` from it."""

    def __init__(self, origin: str, flags: Mapping[str, Any]) -> None:
        self.flags = flags
        self.description = (
            f"{origin}: this is a LoRA adapter for {flags['model']},"
            f" with --lora-rank {flags['lora_rank']} --lora-targets {flags['lora_targets']}."
        )
        super().__init__(f"{self.description} Give its base model.")


def _targets(modules: object) -> str:
    """The smallest of opcost's choices that holds all of these modules. Text is a pattern, or `all-linear`."""
    if isinstance(modules, str):
        return "all"
    names = {str(module).rpartition(".")[2] for module in modules} if isinstance(modules, list) else set()
    if names <= {"q_proj", "v_proj"}:  # also PEFT's default
        return "qv"
    return "attention" if all(map(_ATTENTION_MODULE.fullmatch, names)) else "all"


def refuse_adapter(values: Mapping[str, Any], origin: str) -> None:
    if "peft_type" not in values:
        return
    base = values.get("base_model_name_or_path")
    rank = values.get("r")
    if str(values["peft_type"]).upper() != "LORA" or not (isinstance(base, str) and base and type(rank) is int):
        raise InputError(f"{origin}: this is a PEFT adapter, but no LoRA with a base model and a rank. Give its base.")
    targets = _targets(values.get("target_modules"))
    raise AdapterConfigError(origin, {"model": base, "lora_rank": rank, "lora_targets": targets})
