"""The small kernels that no table covers: norms, rotary embedding, activations and sampling."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.architectures.layers import Attention, Experts, LatentAttention, Layer, share
from opcost.estimate.forward.calls import Call
from opcost.estimate.forward.deployment import Deployment
from opcost.features.ops.declaration import TYPICAL_MEMORY_EFFICIENCY

# Kernels behind one call of an op, and calls that run much Python around theirs. Only host time depends on these.
_LAUNCHES = {"context_attention": 3}
_COMPOUND_CALLS = {"moe": 1, "dsa_context_module": 1, "mla_context": 1, "gdn": 0.5}
_SAMPLER_BYTES_PER_LOGIT = 14
_TRANSFER_LATENCY_MS = 0.03


@dataclass(frozen=True)
class Uncovered:
    """Totals for a pass through the whole model."""

    small_kernels: float
    # Those between the kernels of routed experts, latent attention or a delta net, which engines fuse less.
    glue_kernels: float
    launches: float
    compound_calls: float
    elementwise_ms_per_token: float
    sampling_ms_per_sequence: float
    transfer_ms: float
    transfer_ms_per_token: float


def _layer_work(layer: Layer, hidden: int, tp: int) -> tuple[float, float, float]:
    """Return (small kernels, glue kernels, bytes per token). A fused add and norm moves four bf16 rows."""
    kernels, glue, moved = float(layer.norms), 0.0, 4.0 * hidden * (layer.norms + 2)
    mixer, block = layer.mixer, layer.feed_forward
    heads = share(mixer.heads, tp)
    if isinstance(mixer, Attention):
        passes = 1 + {"none": 0, "per_head": 1, "across_heads": 2}[mixer.qk_norm] + mixer.output_gate
        kernels += 2 * passes - 1  # rotary embedding takes queries and keys in one kernel; the others do not
        moved += 4 * passes * (heads + share(mixer.kv_heads, tp)) * mixer.head_dim
    elif isinstance(mixer, LatentAttention):
        glue += 0 if mixer.indexer else 4
        moved += 0 if mixer.indexer else 4 * (mixer.q_rank + mixer.kv_rank + heads * (mixer.nope_dim + mixer.rope_dim))
    else:
        glue += 5
        moved += 4 * mixer.channels(tp) + 6 * heads * mixer.value_dim
    mlp = block.shared if isinstance(block, Experts) else block
    if isinstance(block, Experts):
        glue += 1 + (mlp is not None) + 2 * block.shared_gate
        moved += 6 * hidden * (mlp is not None)
    if mlp:
        kernels += 1
        moved += 2 * (2 + mlp.gated) * share(mlp.width, tp)
    return kernels, glue, moved


def uncovered_work(deployment: Deployment, calls: list[Call]) -> Uncovered:
    architecture, layout, gpu = deployment.architecture, deployment.layout, deployment.gpu
    per_layer = [(count, _layer_work(layer, architecture.hidden, layout.tp)) for layer, count in architecture.layers]
    kernels, glue, moved = (sum(count * work[field] for count, work in per_layer) for field in range(3))
    # With stored scales, every other conversion to the narrow format is fused into a norm.
    kernels += sum(each.count for each in calls if each.static_scales) / 2
    table_launches = sum(each.count * _LAUNCHES.get(each.op, 1) for each in calls if each.part != "decode_attention")
    bytes_per_ms, hops = gpu.bytes_per_ms * TYPICAL_MEMORY_EFFICIENCY, layout.pp - 1
    return Uncovered(
        small_kernels=kernels,
        glue_kernels=glue,
        launches=kernels + glue + table_launches,
        compound_calls=sum(
            each.count * _COMPOUND_CALLS.get(each.op, 0) for each in calls if each.part != "decode_attention"
        ),
        elementwise_ms_per_token=moved / bytes_per_ms,
        sampling_ms_per_sequence=_SAMPLER_BYTES_PER_LOGIT * architecture.vocabulary / bytes_per_ms,
        transfer_ms=hops * _TRANSFER_LATENCY_MS,
        # Hidden state and residual, each GPU sending its slice.
        transfer_ms_per_token=hops * 4 * architecture.hidden / layout.tp / gpu.link_bytes_per_ms(layout.gpus),
    )
