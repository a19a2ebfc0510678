"""Results, settings and parts of a breakdown, in words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "request_latency": "request latency"}
_METRICS = {
    "prefill_ms": "prefill (ms)",
    "decode_ms": "decode step (ms)",
    "output_tokens_per_s": "output tokens/s",
    "input_tokens_per_s": "input tokens/s",
    "tokens_per_s_per_user": "tokens/s per user",
    "tokens_per_s_per_gpu": "tokens/s per GPU",
    "requests_per_s": "requests/s",
    "goodput_per_s": "requests/s within the limits",
    "step_ms": "step (ms)",
    "tokens_per_s": "tokens/s",
    "mfu": "MFU",
    "peak_memory_gb": "peak memory (GB)",
    "device_memory_gb": "memory on the device (GB)",
    "gpu_hours": "GPU-hours",
    "cost_per_million_tokens": "cost per million tokens",
    "cost_per_million_input_tokens": "per million uncached input tokens",
    "cost_per_million_cached_tokens": "per million cached input tokens",
    "cost_per_million_output_tokens": "per million output tokens",
    "cost_per_session": "per session",
    "cost": "cost of the run",
    "total_gpus": "GPUs",
    "api_cost": "cost at the API",
    "api_cost_per_month": "cost per month at the API",
    "gpu_hit_rate": "hit rate on the GPUs",
    "host_hit_rate": "hit rate from host memory",
    "ttft_first_turn_ms": "mean TTFT of first turns (ms)",
    "ttft_later_turns_ms": "mean TTFT of later turns (ms)",
    "session_duration_s": "session duration (s)",
}
_PARTS = {
    "cache_pool": "KV cache",
    "qkv": "query, key and value",
    "output": "attention output",
    "kv_cache": "KV cache",
    "mlp": "feed-forward",
}
# Settings that say nothing at these values.
_UNREMARKABLE = {
    **dict.fromkeys(("pp", "ep", "cp", "attention_dp", "virtual_stages", "replicas"), 1),
    **dict.fromkeys(("burstiness", "speed_up", "prefix_count", "turns"), 1),
    "router": "least-loaded",
    "base_weights": "bf16",
    "optimizer": "adamw",
    "method": "sft",
    "offload": "none",
    **dict.fromkeys(("chunked_prefill", "prefix_cache"), True),
}
_SHOWN_WHEN_OFF = ("chunked_prefill", "prefix_cache")
_IN_THE_TITLE = ("model", "gpu", "top")


def metric_label(name: str) -> str:
    if latency := re.fullmatch(rf"({'|'.join(LATENCY_NAMES)})(?:_(p\d+))?_ms", name):
        return f"{latency[2] or 'mean'} {LATENCY_NAMES[latency[1]]} (ms)"
    return _METRICS.get(name, name.replace("_", " "))


def is_unused(name: str, figures: Mapping[str, Any]) -> bool:
    """A model that pools has no output, and its TTFT is its latency. Any other has no rate of input tokens."""
    if figures.get("input_tokens_per_s"):
        return name.startswith(("ttft_", "tpot_", "itl_", "output_"))
    return name == "input_tokens_per_s"


def metric_name(name: str) -> str:
    """The label without a latency's unit, for use in a sentence."""
    return metric_label(name).removesuffix(" (ms)")


def part_label(name: str, phase: str = "") -> str:
    """A phase goes in front, unless the name says it already."""
    words = _PARTS.get(name, name.replace("_", " "))
    if phase == "prefill" and words.startswith("decode"):
        return f"{words}, in steps with prompts"
    return words if phase in ("", "step", *words.split()) else f"{phase} {words}"


def _setting(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return flag if value else f"no-{flag}"
    values = value if isinstance(value, list | tuple) else [value]
    return f"{flag} {','.join(f'{each:g}' if isinstance(each, float) else str(each) for each in values)}"


def settings_text(inputs: Mapping[str, Any], *, in_full: bool = False) -> str:
    """The inputs under their flags' names. Unless `in_full`, those that say nothing are left out."""
    if in_full:
        return ", ".join(_setting(name, value) for name, value in inputs.items())
    return ", ".join(
        _setting(name, value)
        for name, value in inputs.items()
        if (value or (value is False and name in _SHOWN_WHEN_OFF))
        and name not in _IN_THE_TITLE
        and (name != "turn_input_len" or inputs["turns"] > 1)
        and value != _UNREMARKABLE.get(name)
    )


def basis_label(basis: str) -> str:
    """It describes the kernels. No one has benchmarked the deployment itself."""
    return f"basis: {basis} kernel times"


def basis_clause(basis: str) -> str:
    """For the end of a sentence. Measured kernel times go without saying."""
    return "" if basis == "measured" else f", on kernel times that are {basis}"


def axis_label(name: str) -> str:
    return metric_label(name) + " ($)" * name.startswith("cost")
