"""SGLang's defaults by version, and how it accounts for memory."""

from __future__ import annotations

import numpy as np

from opcost.estimate.engine.interface import MIB, Engine, Limits, Scheduler, sizes_up_to
from opcost.estimate.engine.working_memory import context_bytes
from opcost.estimate.forward.deployment import Deployment
from opcost.features.ops.declaration import Floats

_GRAPH_SIZES = (1, 2, 4, 8, 12, *range(16, 256, 8), *range(256, 513, 16))
_CHUNKS = ((35, 2048), (60, 4096), (160, 8192), (np.inf, 16384))


class Sglang(Engine):
    def scheduler(self, deployment: Deployment, max_seqs: int | None) -> Scheduler:
        gpu = deployment.gpu
        layout = deployment.layout
        chunk = next(size for below_gib, size in _CHUNKS if gpu.memory_gib < below_gib)
        top_graph = 512 if chunk > 8192 or layout.tp >= 4 else chunk // 32
        reserve_mib = 512 + 1.5 * chunk + 2 * top_graph + 128 * layout.gpus
        if layout.attention_dp > 1:
            reserve_mib += 3 * top_graph * min(layout.attention_dp, 8)
        if gpu.memory_gib >= 60:
            reserve_mib = max(reserve_mib, 10 * 1024)
        return Scheduler(
            token_budget=chunk,
            max_seqs=max_seqs or 2048,
            memory_fraction=round(max(0.5, 1 - reserve_mib * MIB / gpu.memory_bytes), 3),
            block_tokens=1,
            policy="retract",
            graph_sizes=sizes_up_to(top_graph, _GRAPH_SIZES),
            max_prefill_tokens=16384,
            mixes_steps=False,
        )

    def cache_pool_bytes(self, deployment: Deployment, limits: Limits, weight_bytes: float, free: Floats) -> Floats:
        free_before_loading = deployment.gpu.memory_bytes - context_bytes(deployment)
        return np.minimum(free, limits.memory_fraction * free_before_loading - weight_bytes)
