"""vLLM's defaults by version, and how it accounts for memory."""

from __future__ import annotations

from opcost.estimate.engine.interface import Engine, Limits, Scheduler, sizes_up_to
from opcost.estimate.forward.deployment import Deployment
from opcost.features.engines import is_before
from opcost.features.ops.declaration import Floats

_GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16))


class Vllm(Engine):
    def scheduler(self, deployment: Deployment, max_seqs: int | None) -> Scheduler:
        gpu = deployment.gpu
        version = deployment.source.version
        is_large = gpu.memory_gib >= 70 and not gpu.name.startswith("a100")
        max_seqs = max_seqs or (1024 if is_large else 256)
        has_state = deployment.architecture.cache(2).state_bytes > 0
        return Scheduler(
            token_budget=8192 if is_large else 2048,
            max_seqs=max_seqs,
            memory_fraction=0.90 if is_before(version, "0.22") else 0.92,
            block_tokens=16 if is_before(version, "0.34") else 64,
            policy="recompute",
            graph_sizes=sizes_up_to(min(2 * max_seqs, 512), _GRAPH_SIZES),
            prefix_cache=not (has_state and is_before(version, "0.26")),
            graph_prefill_tokens=512,
            overlaps_host=not is_before(version, "0.14"),
        )

    def cache_pool_bytes(self, deployment: Deployment, limits: Limits, weight_bytes: float, free: Floats) -> Floats:
        return free - (1 - limits.memory_fraction) * deployment.gpu.memory_bytes
