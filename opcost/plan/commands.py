"""The command that starts a planned worker."""

from __future__ import annotations

import math
import shlex

from opcost.estimate.engine.rules import default_scheduler
from opcost.estimate.forward.deployment import Deployment
from opcost.plan.request import ServingRequest

_NIXL = '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
# A flag with the value None or False is left out; one with True stands alone.
Flags = dict[str, object]


def _vllm(deployment: Deployment, sequences: int, budget: int, fraction: float, length: int, role: str | None) -> Flags:
    layout = deployment.layout
    return {
        "--tensor-parallel-size": layout.tp,
        "--pipeline-parallel-size": layout.pp > 1 and layout.pp,
        "--data-parallel-size": layout.attention_dp > 1 and layout.attention_dp,
        "--enable-expert-parallel": layout.ep > 1,
        "--max-num-seqs": math.ceil(sequences / layout.attention_dp),
        "--max-num-batched-tokens": budget,
        "--max-model-len": length,
        "--gpu-memory-utilization": fraction,
        "--kv-cache-dtype": deployment.formats.kv_cache == "fp8" and "fp8",
        "--kv-transfer-config": role and _NIXL,
    }


def _sglang(
    deployment: Deployment, sequences: int, budget: int, fraction: float, length: int, role: str | None
) -> Flags:
    """SGLang counts all of a stage's GPUs in `--tp-size`, and divides its limits among the attention groups."""
    layout = deployment.layout
    return {
        "--tp-size": layout.stage_gpus,
        "--pp-size": layout.pp > 1 and layout.pp,
        "--ep-size": layout.ep > 1 and layout.ep,
        "--dp-size": layout.attention_dp > 1 and layout.attention_dp,
        "--enable-dp-attention": layout.attention_dp > 1,
        "--max-running-requests": sequences,
        "--chunked-prefill-size": budget * layout.attention_dp,
        "--context-length": length,
        "--mem-fraction-static": fraction,
        "--kv-cache-dtype": deployment.formats.kv_cache == "fp8" and "fp8_e4m3",
        "--disaggregation-mode": role,
    }


def _trtllm(
    deployment: Deployment, sequences: int, budget: int, fraction: float, length: int, role: str | None
) -> Flags:
    layout = deployment.layout
    return {
        "--tp_size": layout.stage_gpus,
        "--pp_size": layout.pp > 1 and layout.pp,
        "--ep_size": deployment.architecture.experts and layout.ep,
        "--enable_attention_dp": layout.attention_dp > 1,
        "--max_batch_size": math.ceil(sequences / layout.attention_dp),
        "--max_num_tokens": budget,
        "--max_seq_len": length,
        "--kv_cache_free_gpu_memory_fraction": fraction,
        "--kv_cache_dtype": deployment.formats.kv_cache == "fp8" and "fp8",
        "--server_role": {None: None, "prefill": "CONTEXT", "decode": "GENERATION"}[role],
    }


_LAUNCHERS = {
    "vllm": ("vllm serve", _vllm),
    "sglang": ("python -m sglang.launch_server --model-path", _sglang),
    "trtllm": ("trtllm-serve", _trtllm),
}


def launch_command(deployment: Deployment, request: ServingRequest, sequences: int, role: str | None = None) -> str:
    scheduler, (program, flags_of) = default_scheduler(deployment), _LAUNCHERS[deployment.source.engine]
    budget = request.token_budget or scheduler.token_budget
    if not scheduler.chunks_prompts:
        budget = max(budget, request.input_len + sequences)
    # Room for the chat template, which the lengths do not count.
    length = min(request.input_len + request.output_len + 256, deployment.architecture.max_positions)
    fraction = request.memory_fraction or scheduler.memory_fraction
    words = [deployment.architecture.name.removesuffix("/config.json")]
    for flag, value in flags_of(deployment, request.max_seqs or sequences, budget, fraction, length, role).items():
        words += [] if not value else [flag] if value is True else [flag, str(value)]
    return f"{program} {shlex.join(words)}"
