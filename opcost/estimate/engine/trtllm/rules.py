"""TensorRT-LLM's defaults, and how it accounts for memory."""

from __future__ import annotations

import numpy as np

from opcost.estimate.engine.interface import Engine, Limits, Scheduler, sizes_up_to
from opcost.estimate.forward.deployment import Deployment
from opcost.features.ops.declaration import Floats

# With `cuda_graph_config.enable_padding`, which NVIDIA's recipes and our launch commands set.
_GRAPH_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 2049, 64))


class Trtllm(Engine):
    def scheduler(self, deployment: Deployment, max_seqs: int | None) -> Scheduler:
        max_seqs = max_seqs or 2048
        return Scheduler(
            token_budget=8192,
            max_seqs=max_seqs,
            memory_fraction=0.90,
            block_tokens=32,
            policy="reserve",
            graph_sizes=(*sizes_up_to(max_seqs - 1, _GRAPH_SIZES), max_seqs),
            prefix_cache=deployment.architecture.cache(2).state_bytes == 0,
            chunks_prompts=False,
        )

    def cache_pool_bytes(self, deployment: Deployment, limits: Limits, weight_bytes: float, free: Floats) -> Floats:
        return np.minimum(limits.memory_fraction * free, free)
