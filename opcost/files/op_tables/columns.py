"""The names under which op tables' columns arrive."""

from __future__ import annotations

from opcost.features.ops import OPS
from opcost.features.ops.declaration import Op

_MS_PER_UNIT = {
    **dict.fromkeys(("", "_ms", "_msec", "_millis", "_milliseconds"), 1.0),
    **dict.fromkeys(("_us", "_usec", "_micros", "_microseconds"), 1e-3),
    **dict.fromkeys(("_ns", "_nsec", "_nanoseconds"), 1e-6),
    **dict.fromkeys(("_s", "_sec", "_secs", "_seconds"), 1e3),
}
_LATENCY_STEMS = "latency measured measured_latency time duration elapsed runtime avg_latency mean_latency avg_time"
# Milliseconds per unit of each latency column. Only `latency` may leave its unit out.
LATENCY_COLUMNS = {
    stem + unit: scale
    for stem in (*_LATENCY_STEMS.split(), "kernel_time", "median", "avg", "mean")
    for unit, scale in _MS_PER_UNIT.items()
    if unit or stem == "latency"
}

_RUNTIME_ALIASES = {
    "op_name": "op operation operator",
    "device": "gpu gpu_name device_name system",
    "framework": "engine",
    "version": "engine_version framework_version",
    "kernel_source": "kernel",
    "backend": "",
    "architecture": "",
    "dtype": "data_type datatype precision",
}
_SHAPE_ALIASES = {
    "batch_size": "batch bs",
    "isl": "input_len input_length seq_len seqlen sequence_length",
    "step": "cached_tokens past_len",
    "num_heads": "heads n_heads q_heads num_q_heads num_attention_heads",
    "num_key_value_heads": "kv_heads num_kv_heads n_kv_heads",
    "head_dim": "head_size",
    "window_size": "window sliding_window",
    "kv_cache_dtype": "kv_dtype kv_cache",
    "num_tokens": "tokens",
    "inter_size": "intermediate_size moe_intermediate_size",
    "topk": "top_k",
    "num_experts": "experts",
    "moe_tp_size": "moe_tp tp tp_size",
    "moe_ep_size": "moe_ep ep ep_size",
    "num_gpus": "gpus world_size",
}


def _expand(names: dict[str, str]) -> dict[str, str]:
    return {alias: name for name, aliases in names.items() for alias in (name, *aliases.split())}


RUNTIME_COLUMNS = _expand(_RUNTIME_ALIASES)


def op_columns(op: Op) -> dict[str, str]:
    """Map every accepted header of an op's table to its canonical name."""
    return RUNTIME_COLUMNS | _expand({name: _SHAPE_ALIASES.get(name, "") for name in (*op.columns, *op.labels)})


KNOWN_HEADERS = frozenset(LATENCY_COLUMNS).union(*(op_columns(op) for op in OPS.values()))
