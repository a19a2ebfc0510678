"""A model's shape as the arguments of Megatron-LM's `pretrain_gpt.py`."""

from __future__ import annotations

from collections.abc import Iterator

from opcost.architectures.attention import Attention, LatentAttention
from opcost.architectures.layers import Architecture, Experts, Mlp


def is_describable(architecture: Architecture) -> bool:
    """Whether it has one kind of attention and two norms a layer, with any dense layers before those with experts."""
    mixer = architecture.mixers[0][0]
    if isinstance(mixer, Attention):
        is_usual = mixer.qk_norm in ("none", "per_head") and mixer.kv_matrices == 2 and not mixer.sinks
    else:
        is_usual = isinstance(mixer, LatentAttention) and not mixer.indexer
    layers = [layer for layer, _ in architecture.layers]
    experts = architecture.experts
    return (
        is_usual
        and not getattr(mixer, "output_gate", False)
        and all(layer.mixer == mixer and layer.norms == 2 and layer.residual_streams == 1 for layer in layers)
        and [type(layer.feed_forward) for layer in layers] in ([Mlp], [Experts], [Mlp, Experts])
        and not (experts and (experts.latent or experts.expert.bias))
    )


def _attention(mixer: Attention) -> Iterator[str]:
    yield f"--kv-channels {mixer.head_dim}"
    if mixer.kv_heads < mixer.heads:
        yield f"--group-query-attention --num-query-groups {mixer.kv_heads}"
    if mixer.window:
        yield f"--window-size {mixer.window - 1},0"
    if mixer.qkv_bias:
        yield "--add-qkv-bias"
    if mixer.qk_norm == "per_head":
        yield "--qk-layernorm"


def _latent_attention(mixer: LatentAttention) -> Iterator[str]:
    yield f"--multi-latent-attention --qk-layernorm --kv-lora-rank {mixer.kv_rank}"
    yield f"--qk-head-dim {mixer.nope_dim} --qk-pos-emb-head-dim {mixer.rope_dim} --v-head-dim {mixer.value_dim}"
    if mixer.q_rank:
        yield f"--q-lora-rank {mixer.q_rank}"


def _experts(experts: Experts, dense_layers: int, layers: int) -> Iterator[str]:
    yield f"--num-experts {experts.count} --moe-router-topk {experts.topk} --moe-ffn-hidden-size {experts.expert.width}"
    if experts.topk == 1:
        yield "--moe-router-pre-softmax"
    if experts.shared:
        yield f"--moe-shared-expert-intermediate-size {experts.shared.width}"
    if dense_layers:
        yield f"--moe-layer-freq '([0]*{dense_layers}+[1]*{layers - dense_layers})'"


def model_arguments(architecture: Architecture, seq_len: int) -> Iterator[str]:
    mixer = architecture.mixers[0][0]
    first, first_count = architecture.layers[0]
    block = first.feed_forward
    mlp = block.expert if isinstance(block, Experts) else block
    assert isinstance(mlp, Mlp)
    yield f"--num-layers {architecture.layer_count} --hidden-size {architecture.hidden} --ffn-hidden-size {mlp.width}"
    yield f"--num-attention-heads {mixer.heads} --max-position-embeddings {max(architecture.max_positions, seq_len)}"
    if isinstance(mixer, Attention):
        yield from _attention(mixer)
    elif isinstance(mixer, LatentAttention):
        yield from _latent_attention(mixer)
    if architecture.experts:
        yield from _experts(architecture.experts, first_count if block is mlp else 0, architecture.layer_count)
    switches = {
        "--swiglu": mlp.gated,
        "--disable-bias-linear": not mlp.bias,
        "--normalization RMSNorm": not architecture.norm_bias,
        "--position-embedding-type rope": not architecture.learned_positions,
        "--untie-embeddings-and-output-weights": not architecture.tied_embeddings,
    }
    yield from (flag for flag, is_on in switches.items() if is_on)
