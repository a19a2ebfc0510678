"""Decoding sequences that FlashAttention-2 runs through its prefill tiles.

It packs the query heads of a KV head into one tile only when every query of the batch is one token long. Beside a
prompt or draft tokens, each head of each decoding sequence takes a whole tile of its own, nearly all of it padding.
No table times that, since each holds one phase.
"""

from __future__ import annotations

from opcost.architectures.attention import Attention
from opcost.architectures.matrices import share
from opcost.estimate.forward.deployment import Deployment

_TILE_ROWS = 64
# The share of the peak that the paged kernel is taken to reach: two thirds of what the plain one does in prefill.
_TILE_EFFICIENCY = 0.4
# Ampere and Ada, and Blackwell outside the data center. The others have newer kernels, which always pack.
_GENERATIONS = (8, 12)


def tiled_ms_per_cached_token(deployment: Deployment) -> float:
    """The arithmetic of those tiles in all layers without a window, or 0 where another kernel runs."""
    gpu = deployment.gpu
    is_default_kernel = deployment.source.engine == "vllm" and deployment.formats.kv_cache == "bf16"
    if not is_default_kernel or gpu.sm_version // 10 not in _GENERATIONS:
        return 0.0
    query_width = 0
    for layer, count in deployment.architecture.layers:
        if isinstance(layer.mixer, Attention) and not layer.mixer.window:
            query_width += count * share(layer.mixer.heads, deployment.layout.tp) * layer.mixer.head_dim
    return 4 * _TILE_ROWS * query_width / (gpu.flops_per_ms("bf16") * _TILE_EFFICIENCY)
