"""Each engine's scheduling rules and default limits."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.estimate.forward.deployment import Deployment
from opcost.features.engines import version_position

MAX_GRAPH_BATCH = 512
_MIB = 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheduler:
    token_budget: int
    max_seqs: int
    memory_fraction: float
    chunks_prompts: bool = True
    # Whether running sequences decode in the steps that process prompts.
    mixes_steps: bool = True
    # Steps with prompts run from a CUDA graph up to this many tokens.
    graph_prefill_tokens: int = 0
    # Whether the host prepares the next step while the GPU runs this one.
    overlaps_host: bool = True


def _vllm(deployment: Deployment) -> Scheduler:
    gpu = deployment.gpu
    large = gpu.memory_gib >= 70 and not gpu.name.startswith("a100")
    version = version_position(deployment.source.version)
    return Scheduler(
        token_budget=8192 if large else 2048,
        max_seqs=1024 if large else 256,
        memory_fraction=0.92 if version >= version_position("0.22") else 0.90,
        graph_prefill_tokens=MAX_GRAPH_BATCH,
        overlaps_host=version >= version_position("0.14"),
    )


def _sglang(deployment: Deployment) -> Scheduler:
    gpu, layout = deployment.gpu, deployment.layout
    budget = next(size for below, size in ((35, 2048), (60, 4096), (160, 8192), (1e9, 16384)) if gpu.memory_gib < below)
    graph_batch = MAX_GRAPH_BATCH if budget > 8192 or layout.tp >= 4 else budget // 32
    reserve_mib = 512 + 1.5 * budget + 2 * graph_batch + 128 * layout.gpus
    if layout.attention_dp > 1:
        reserve_mib += 3 * graph_batch * min(layout.attention_dp, 8)
    if gpu.memory_gib >= 60:
        reserve_mib = max(reserve_mib, 10 * 1024)
    fraction = round(max(0.5, 1 - reserve_mib * _MIB / gpu.memory_bytes), 3)
    return Scheduler(token_budget=budget, max_seqs=2048, memory_fraction=fraction, mixes_steps=False)


def _trtllm(deployment: Deployment) -> Scheduler:
    return Scheduler(token_budget=8192, max_seqs=2048, memory_fraction=0.90, chunks_prompts=False)


def default_scheduler(deployment: Deployment) -> Scheduler:
    return {"vllm": _vllm, "sglang": _sglang, "trtllm": _trtllm}[deployment.source.engine](deployment)
