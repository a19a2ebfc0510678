"""Starting TensorRT-LLM. The flags are from its `commands/serve.py`, and the rest from its `docs/source/features/`.

Releases before 1.3 have fewer flags, and get those settings in the config file.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opcost.architectures.attention import Attention
from opcost.architectures.layers import Architecture
from opcost.engines.deployment import Deployment
from opcost.engines.launching import (
    DRAFTER_PLACEHOLDER,
    FRONT_PORT,
    Address,
    Launch,
    Launcher,
    Routing,
    checkpoint,
    flag_words,
    nodes_of,
    with_variables,
)
from opcost.engines.memory import GB
from opcost.engines.placement import Placement
from opcost.engines.rules import engine_of

# Families whose layers come in equal groups: some with a window, then one without.
_FULL_LAYER_COMES_LAST = ("gpt_oss", "gemma2", "gemma3", "cohere2")
_ROUTER_TYPES = {"least-loaded": "load_balancing", "round-robin": "round_robin"}


def _yaml(config: Mapping[str, object]) -> str:
    import yaml

    return str(yaml.safe_dump(dict(config), sort_keys=False, default_flow_style=False)).rstrip()


def _is_early(placement: Placement) -> bool:
    return engine_of(placement).is_before(placement, "1.3.0rc0")


def _speculation(deployment: Deployment) -> dict[str, object]:
    if deployment.given.draft_method == "mtp":
        length_key = "num_nextn_predict_layers" if _is_early(deployment.placement) else "max_draft_len"
        return {"decoding_type": "MTP", length_key: deployment.given.draft_tokens}
    if deployment.given.draft_method == "ngram":
        return {"decoding_type": "NGram", "max_draft_len": deployment.given.draft_tokens}
    if _is_early(deployment.placement):
        drafter = {"decoding_type": "Eagle", "speculative_model_dir": DRAFTER_PLACEHOLDER}
    else:
        drafter = {"decoding_type": "Eagle3", "speculative_model": DRAFTER_PLACEHOLDER}
    return {**drafter, "max_draft_len": deployment.given.draft_tokens}


def _windows(architecture: Architecture, context_len: int) -> list[int] | None:
    """Each layer's window, as a pattern that repeats. Unless told, the engine keeps every token in every layer."""
    layers = {mixer.window: count for mixer, count in architecture.mixers if isinstance(mixer, Attention)}
    full_layers = layers.pop(None, 0)
    if len(layers) != 1 or (full_layers and architecture.family not in _FULL_LAYER_COMES_LAST):
        return None
    window = min(next(iter(layers)) or context_len, context_len)
    return [window] * (architecture.layer_count // full_layers - 1) + [context_len] if full_layers else [window]


def _config(deployment: Deployment, context_len: int) -> dict[str, object]:
    placement = deployment.placement
    config: dict[str, object] = {}
    if deployment.role == "prefill" or deployment.given.draft_method == "ngram":
        config["disable_overlap_scheduler"] = True
    if deployment.role != "prefill":
        # By default only a few batch sizes have a graph, and all others run kernel by kernel.
        config["cuda_graph_config"] = {"enable_padding": True, "max_batch_size": deployment.rules.max_seqs}
    if placement.layout.attention_dp > 1 and _is_early(placement):
        config["enable_attention_dp"] = True
    if deployment.given.chunked_prefill and _is_early(placement):
        config["enable_chunked_prefill"] = True
    if (experts := placement.architecture.experts) and placement.spec.redundant_experts:
        balancer = {"num_slots": experts.count + placement.spec.redundant_experts, "layer_updates_per_iter": 1}
        config["moe_config"] = {"backend": "WIDEEP", "load_balancer": balancer}
    cache = {
        "dtype": "fp8" if placement.formats.kv_cache == "fp8" else None,
        "free_gpu_memory_fraction": deployment.given.memory_fraction,
        "max_attention_window": _windows(placement.architecture, context_len),
        "enable_block_reuse": deployment.given.prefix_cache,
        "host_cache_size": round(deployment.given.offload_gb * GB / placement.layout.gpus) or None,
    }
    if given := {name: value for name, value in cache.items() if value is not None}:
        config["kv_cache_config"] = given
    if deployment.role != "replica":
        # Without a backend the worker starts, and then rejects every request.
        config["cache_transceiver_config"] = {"backend": "NIXL"}
    if deployment.given.draft_method:
        config["speculative_config"] = _speculation(deployment)
    return config


def _exchange(deployment: Deployment) -> str | None:
    """Only one that the engine would not choose by itself."""
    if deployment.placement.spec.expert_exchange in ("auto", deployment.engine.default_exchange(deployment.placement)):
        return None
    deepep = "DEEPEP" if deployment.role == "prefill" else "DEEPEPLOWLATENCY"
    return {"allgather": "ALLGATHER", "deepep": deepep, "nvlink": "NVLINK_ONE_SIDED"}[deployment.exchange]


def _servers(addresses: Sequence[Address], policy: str) -> dict[str, object]:
    urls = [f"{each.host}:{each.port}" for each in addresses]
    return {"num_instances": len(addresses), "router": {"type": _ROUTER_TYPES[policy]}, "urls": urls}


class TrtllmLauncher(Launcher):
    def worker(self, deployment: Deployment, context_len: int, address: Address) -> Launch:
        placement = deployment.placement
        layout = placement.layout
        file = f"{deployment.role}.yaml"
        config_flag = "--extra_llm_api_options" if _is_early(placement) else "--config"
        flags = {
            "--tp_size": layout.stage_gpus,
            "--pp_size": layout.pp > 1 and layout.pp,
            "--ep_size": placement.architecture.experts and layout.ep,
            "--enable_attention_dp": layout.attention_dp > 1 and not _is_early(placement),
            "--max_batch_size": deployment.rules.max_seqs,
            "--max_num_tokens": deployment.rules.token_budget,
            "--enable_chunked_prefill": deployment.given.chunked_prefill and not _is_early(placement),
            "--max_seq_len": context_len,
            "--host": address.host != "localhost" and address.host,
            "--port": address.port,
            config_flag: file,
        }
        command = f"trtllm-serve {checkpoint(placement)} {flag_words(flags)}"
        if nodes_of(placement) > 1:
            srun = f"srun --nodes {nodes_of(placement)} --ntasks {layout.gpus} --mpi pmix"
            command = f"{srun} trtllm-llmapi-launch {command}"
        command = with_variables({"TRTLLM_FORCE_COMM_METHOD": _exchange(deployment)}, command)
        return Launch(command, {file: _yaml(_config(deployment, context_len))})

    def notes(self, deployment: Deployment) -> list[str]:
        placement = deployment.placement
        notes = []
        if placement.spec.redundant_experts:
            notes.append("TensorRT-LLM balances experts in its WIDEEP backend, which needs DP attention.")
        if not deployment.given.chunked_prefill:
            notes.append(
                f"TensorRT-LLM refuses prompts above its token budget, here {deployment.rules.token_budget:,}."
                " Plan with --chunked-prefill to lift that limit."
            )
        if placement.formats.kv_cache == "bf16" and placement.architecture.quantization.kv_cache == "fp8":
            notes.append(
                "the plan is for a bf16 KV cache, but TensorRT-LLM takes the fp8 that the checkpoint declares."
            )
        return notes

    def router(self, routing: Routing) -> Launch | None:
        """It has a router only for disaggregated serving."""
        if not routing.prefillers or routing.policy not in _ROUTER_TYPES:
            return None
        config = {
            "hostname": "localhost",
            "port": FRONT_PORT,
            "backend": "pytorch",
            "context_servers": _servers(routing.prefillers, routing.policy),
            "generation_servers": _servers(routing.replicas, "least-loaded"),
        }
        return Launch("trtllm-serve disaggregated -c router.yaml", {"router.yaml": _yaml(config)})
