"""A server's settings, from the engines' own option names to opcost's flags."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opcost.errors import InputError
from opcost.files.engine_formats import cache_dtype, weights_format
from opcost.files.results.record import Record
from opcost.spec.cases import names_of
from opcost.spec.deployment import DeploymentSpec

# The others are read below, since each engine counts them in its own way.
_COUNTS = [
    name
    for name, each in DeploymentSpec.FLAGS.items()
    if each.values.kind is int and name not in ("attention_dp", "kv_cache_tokens")
]
_DRAFT_METHODS = {"eagle": "eagle", "eagle3": "eagle", "nextn": "mtp", "mtp": "mtp", "ngram": "ngram"}


@dataclass(frozen=True, kw_only=True)
class Server:
    # By flag name. What the file does not say is left out.
    flags: Mapping[str, object] = field(default_factory=dict)
    speculates: bool = False
    disaggregated: bool = False
    # Its `replicas` are vLLM's data-parallel ranks, which are copies only of a model without experts.
    ranks_share_experts: bool = False
    # As logged for one DP attention rank, and in 10^9 bytes on one GPU.
    kv_cache_tokens: float | None = None
    cache_pool_gb: float | None = None


def _count(options: Record, *keys: str) -> int | None:
    if options.text(*keys) == "-1":  # SGLang's way to turn a limit off
        return None
    return round(options.number(*keys, whole=True) or 0) or None


def _named_count(options: Record, flag: str) -> int | None:
    return _count(options, *names_of(flag))


def _sglang_layout(options: Record) -> dict[str, object]:
    """SGLang's tp_size counts all of a stage's GPUs, and its sequence cap all DP attention ranks."""
    gpus = _named_count(options, "tp") or 1
    copies = _count(options, "dp_size") or 1
    ranks = _count(options, "attn_dp_size") or 1
    if ranks == 1 and options.is_true("enable_dp_attention"):  # before 1.0
        ranks = copies
        copies = 1
    if gpus % ranks:
        raise InputError(f"{options.place}: tp_size {gpus} is no multiple of the {ranks} DP attention ranks.")
    layout: dict[str, object] = {"tp": gpus // ranks, "attention_dp": ranks}
    if copies > 1:
        layout["replicas"] = copies
    if max_seqs := _named_count(options, "max_seqs"):
        layout["max_seqs"] = max(1, max_seqs // ranks)
    return layout


def _vllm_layout(options: Record) -> dict[str, object]:
    ranks = _count(options, "data_parallel_size") or 1
    if options.is_true("enable_expert_parallel"):
        return {"attention_dp": ranks, "ep": ranks * (_named_count(options, "tp") or 1)}
    return {"replicas": ranks} if ranks > 1 else {}


def _prefix_cache(options: Record) -> bool | None:
    if options.text("enable_prefix_caching") is not None:
        return options.is_true("enable_prefix_caching")
    if options.text("disable_radix_cache") is not None:
        return not options.is_true("disable_radix_cache")
    return None


def _chunked_prefill(options: Record) -> bool | None:
    if options.text("enable_chunked_prefill") is not None:
        return options.is_true("enable_chunked_prefill")
    return False if options.text("chunked_prefill_size") == "-1" else None


def read_server(options: Record, engine: str | None) -> Server:
    """`options` are an engine's arguments: SGLang's `server_info`, a log's, or those that a user added to a result."""
    if engine and isinstance(options.values.get("decode"), list):  # a router's answer, which lists its workers
        return Server(flags={"engine": engine}, disaggregated=True)
    flags: dict[str, object] = {name: _named_count(options, name) for name in _COUNTS}
    flags["engine"] = engine
    flags["model"] = options.text("model_path")
    flags["engine_version"] = options.text("version") if engine else None
    flags["memory_fraction"] = options.number(*names_of("memory_fraction"))
    flags["weights"] = weights_format(options.text("quantization") or "")
    flags["kv_cache"] = cache_dtype(options.text("kv_cache_dtype") or "")
    flags["prefix_cache"] = _prefix_cache(options)
    flags["chunked_prefill"] = _chunked_prefill(options)
    flags |= _sglang_layout(options) if engine == "sglang" else _vllm_layout(options)
    algorithm = options.text("speculative_algorithm")
    if algorithm is not None:
        flags["draft_method"] = _DRAFT_METHODS.get(algorithm.lower())
        # SGLang counts the target's own token among those verified.
        flags["draft_tokens"] = (_count(options, "speculative_num_draft_tokens") or 1) - 1 or None
    return Server(
        flags={name: value for name, value in flags.items() if value not in (None, "")},
        speculates=options.text("speculative_algorithm", "speculative_config") is not None,
        disaggregated=options.text("disaggregation_mode") is not None,
        ranks_share_experts=engine != "sglang" and "replicas" in flags,
        kv_cache_tokens=_count(options, "max_total_num_tokens"),
    )
