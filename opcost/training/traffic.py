"""What each kind of parallelism sends."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.architectures.attention import Attention, CompressedAttention, LatentAttention
from opcost.architectures.layers import Experts, Layer
from opcost.architectures.matrices import share
from opcost.features.ops.collectives import sent_share
from opcost.training.activations import layer_widths
from opcost.training.parameters import ParameterGroup
from opcost.training.setup import Setup


@dataclass(frozen=True, slots=True)
class Exchange:
    """`count` collectives on a buffer, among `members` GPUs whose ranks lie `stride` apart."""

    collective: str
    members: int
    stride: int
    buffer_bytes: float
    count: float = 1

    @property
    def sent_bytes(self) -> float:
        """By each member."""
        return float(self.count * self.buffer_bytes * sent_share(self.collective, self.members))


@dataclass(frozen=True, slots=True)
class Dispatch:
    """One GPU's tokens, out and back through DeepEP, which is Megatron's flex dispatcher."""

    members: int
    tokens: float
    width: int
    topk: int


def _stream_bytes(setup: Setup) -> float:
    return 2 * setup.pass_tokens * setup.architecture.hidden


def tensor_exchange(setup: Setup, layer: Layer) -> Exchange:
    """In one layer's forward, each block sums its partial outputs. Backward does the same with their gradients."""
    return Exchange("all_reduce", setup.layout.tp, 1, _stream_bytes(setup), count=len(layer.blocks))


def context_exchange(setup: Setup, layer: Layer) -> Exchange:
    """In one layer's forward, the keys and values go round a ring. Backward sends them again, with their gradients.

    A recurrent mixer trades its part of the sequence for a part of the heads, and trades back.
    """
    layout = setup.layout
    mixer = layer.mixer
    if isinstance(mixer, Attention):
        elements = 2 * share(mixer.kv_heads, layout.tp) * mixer.head_dim
    elif isinstance(mixer, LatentAttention):
        elements = share(mixer.heads, layout.tp) * (mixer.nope_dim + mixer.rope_dim + mixer.value_dim)
    elif isinstance(mixer, CompressedAttention):
        elements = mixer.head_dim
    else:
        traded = layer_widths(setup, layer).mixer
        return Exchange("alltoall", layout.cp, layout.tp, 2 * setup.pass_tokens * traded)
    return Exchange("all_gather", layout.cp, layout.tp, 2 * setup.pass_tokens * layout.cp * elements)


def expert_exchange(setup: Setup, layer: Layer) -> Exchange | Dispatch:
    """In one layer's forward, each token goes to its experts and comes back. Backward does the same."""
    experts = layer.feed_forward
    if isinstance(experts, Experts) and setup.stack.transformer_engine and setup.layout.ep > 1:
        width = experts.routed_width(setup.architecture.hidden)
        return Dispatch(setup.layout.ep, setup.pass_tokens / setup.layout.tp, width, experts.topk)
    rows = layer_widths(setup, layer).routed_rows
    return Exchange("alltoall", setup.layout.ep, 1, 2 * setup.pass_tokens * rows, count=2)


def pipeline_bytes(setup: Setup) -> float:
    """For one micro-batch, each chunk sends its output onward and its input's gradient back."""
    if setup.layout.pp == 1:
        return 0
    return 2 * setup.case.virtual_stages * _stream_bytes(setup) / setup.layout.tp


def _reduced_bytes(setup: Setup, group: ParameterGroup) -> float:
    if setup.case.sharding == "full" and not setup.stack.exact_sharded_reduction:
        return 2
    if setup.stack.fp32_reduction and setup.case.precision != "pure":
        return 4
    return group.state.gradients


def gradient_exchange(setup: Setup, group: ParameterGroup) -> Exchange:
    """One reduction of a group's gradients: once a step, or once a micro-batch where gradients are sharded."""
    collective = "all_reduce" if setup.case.sharding == "none" else "reduce_scatter"
    buffer_bytes = group.count * _reduced_bytes(setup, group) if group.trainable else 0
    return Exchange(collective, group.replicas, group.stride, buffer_bytes)


def weight_exchange(setup: Setup, group: ParameterGroup) -> Exchange:
    """One gather of a group's weights: after the update, or under full sharding before each forward and backward."""
    sharding = setup.case.sharding
    gathered = sharding == "full" or (sharding != "none" and group.trainable)
    return Exchange("all_gather", group.replicas, group.stride, group.gathered_bytes if gathered else 0)
