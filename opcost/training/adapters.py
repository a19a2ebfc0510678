"""Which matrices get a LoRA adapter, counted as PEFT counts them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from opcost.architectures.attention import Attention, LatentAttention
from opcost.architectures.layers import Architecture, Experts, Layer, Mixer, Mlp
from opcost.architectures.matrices import Linear

# Families whose checkpoints store these projections as one matrix, which then takes one adapter.
_JOINT_QKV = ("phi3", "gpt2", "gpt_neox", "chatglm", "qwen")
_JOINT_GATE_UP = ("phi3", "chatglm", "glm", "glm4")
_LATENT_QV = ("query_up", "kv_up")


@dataclass(frozen=True, slots=True)
class Adapted:
    """Some adapted matrices: their number, and the sums of their widths."""

    matrices: float = 0
    inputs: float = 0
    outputs: float = 0

    def parameters(self, rank: int) -> float:
        return rank * (self.inputs + self.outputs)

    def times(self, factor: float) -> Adapted:
        return Adapted(self.matrices * factor, self.inputs * factor, self.outputs * factor)


@dataclass(frozen=True, slots=True)
class LayerAdapters:
    """For the whole layer, before any parallelism."""

    unrouted: Adapted = Adapted()
    each_expert: Adapted = Adapted()


def _summed(linears: list[Linear]) -> Adapted:
    return Adapted(len(linears), sum(each.inputs for each in linears), sum(each.outputs for each in linears))


def _attention_targets(mixer: Attention, architecture: Architecture, targets: str) -> list[Linear]:
    hidden = architecture.hidden
    joint, output = mixer.linears(hidden)
    keys = mixer.kv_heads * mixer.head_dim
    query = Linear("query", joint.outputs - 2 * keys, hidden)
    key = Linear("key", keys, hidden)
    value = Linear("value", keys, hidden)
    if architecture.family in _JOINT_QKV:
        return [joint] if targets == "qv" else [joint, output]
    return [query, value] if targets == "qv" else [query, key, value, output]


def _latent_targets(mixer: LatentAttention, hidden: int, targets: str) -> list[Linear]:
    linears = [each for each in mixer.linears(hidden) if each.role in (*_LATENT_QV, "output")]
    if targets == "qv":
        return [each for each in linears if each.role in _LATENT_QV]
    linears.append(Linear("kv_down", mixer.kv_rank + mixer.rope_dim, hidden))
    if mixer.q_rank:
        linears.append(Linear("query_down", mixer.q_rank, hidden))
    return linears


def _mixer_targets(mixer: Mixer, architecture: Architecture, targets: str) -> list[Linear]:
    if isinstance(mixer, Attention):
        return _attention_targets(mixer, architecture, targets)
    if isinstance(mixer, LatentAttention):
        return _latent_targets(mixer, architecture.hidden, targets)
    # Other mixers have no projections by attention's names, unless the model has nothing else.
    has_attention = any(isinstance(each, Attention | LatentAttention) for each, _ in architecture.mixers)
    return mixer.linears(architecture.hidden) if targets == "all" or not has_attention else []


def _mlp_targets(mlp: Mlp, architecture: Architecture, width: int) -> list[Linear]:
    up, down = mlp.linears(width)
    if mlp.gated and architecture.family not in _JOINT_GATE_UP:
        half = Linear(up.role, mlp.width, width)
        return [half, half, down]
    return [up, down]


@lru_cache(1024)
def layer_adapters(architecture: Architecture, layer: Layer, targets: str | None) -> LayerAdapters:
    """`all` is every projection of the mixer and the MLPs, each expert's too, but neither router nor output head."""
    if targets is None:
        return LayerAdapters()
    unrouted = _mixer_targets(layer.mixer, architecture, targets) if layer.mixer else []
    routed: list[Linear] = []
    block = layer.feed_forward
    if targets == "all" and isinstance(block, Mlp):
        unrouted += _mlp_targets(block, architecture, architecture.hidden)
    elif targets == "all" and isinstance(block, Experts):
        routed = _mlp_targets(block.expert, architecture, block.routed_width(architecture.hidden))
        if block.shared:
            unrouted += _mlp_targets(block.shared, architecture, architecture.hidden)
    return LayerAdapters(_summed(unrouted), _summed(routed))


def trainable_parameters(architecture: Architecture, rank: int, targets: str | None) -> int:
    if not rank:
        return architecture.parameters()
    total = 0.0
    for layer, count in architecture.layers:
        adapters = layer_adapters(architecture, layer, targets)
        total += count * adapters.unrouted.parameters(rank)
        if isinstance(layer.feed_forward, Experts):
            total += count * layer.feed_forward.count * adapters.each_expert.parameters(rank)
    return round(total)
