"""The layer types that all model families are built from. Sizes are model-wide unless `tp` is given."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from opcost.architectures.cache_use import CacheUse, total_use

_STATE_ELEMENT_BYTES = 4
_INDEX_SCALE_BYTES = 4


def share(count: int, ways: int) -> int:
    """One GPU's part of `count`. What cannot be split further is replicated."""
    return max(1, -(-count // ways))


@dataclass(frozen=True, slots=True)
class Linear:
    """A weight matrix as one GPU holds it."""

    role: str
    outputs: int
    inputs: int

    @property
    def weights(self) -> int:
        return self.outputs * self.inputs


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """MHA or GQA, over all tokens or a sliding window."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False
    # Queries and keys are normalised per head, or across all heads at once.
    qk_norm: Literal["none", "per_head", "across_heads"] = "none"
    sinks: bool = False

    def linears(self, hidden: int, tp: int = 1) -> list[Linear]:
        queries, keys = share(self.heads, tp) * self.head_dim, share(self.kv_heads, tp) * self.head_dim
        return [Linear("qkv", queries * (1 + self.output_gate) + 2 * keys, hidden), Linear("output", hidden, queries)]

    def vector_parameters(self, hidden: int) -> int:
        normed_heads = {"none": 0, "per_head": 2, "across_heads": self.heads + self.kv_heads}[self.qk_norm]
        biases = self.qkv_bias * self.linears(hidden)[0].outputs + self.output_bias * hidden
        return biases + normed_heads * self.head_dim + self.sinks * self.heads

    def cache(self, element_bytes: float, tp: int = 1) -> CacheUse:
        token_bytes = 2 * share(self.kv_heads, tp) * self.head_dim * element_bytes
        return CacheUse(windows=((self.window, token_bytes),)) if self.window else CacheUse(token_bytes)

    def mixing_flops(self, seq_len: int) -> float:
        return 4 * self.heads * self.head_dim * min(seq_len, self.window or seq_len)

    def describe(self) -> str:
        window = f", window {self.window}" if self.window else ""
        return f"{self.heads} heads, {self.kv_heads} KV, width {self.head_dim}{window}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Indexer:
    """Sparse attention's selector. A layer that reuses an earlier selection has `shared` set."""

    heads: int
    head_dim: int
    selected_tokens: int
    shared: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttention:
    """MLA, and with an indexer DSA. Every GPU of a tensor-parallel group keeps the whole latent cache."""

    heads: int
    q_rank: int  # 0: queries are projected directly
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    indexer: Indexer | None = None

    @property
    def own_indexer(self) -> Indexer | None:
        return None if self.indexer is None or self.indexer.shared else self.indexer

    def linears(self, hidden: int, tp: int = 1) -> list[Linear]:
        heads = share(self.heads, tp)
        linears = [
            Linear("latent_down", self.q_rank + self.kv_rank + self.rope_dim, hidden),
            Linear("query_up", heads * (self.nope_dim + self.rope_dim), self.q_rank or hidden),
            Linear("kv_up", heads * (self.nope_dim + self.value_dim), self.kv_rank),
            Linear("output", hidden, heads * self.value_dim),
        ]
        if indexer := self.own_indexer:
            linears.append(Linear("index_query", indexer.heads * indexer.head_dim, self.q_rank or hidden))
            linears.append(Linear("index_key", indexer.head_dim + indexer.heads, hidden))
        return linears

    def vector_parameters(self, hidden: int) -> int:
        return self.q_rank + self.kv_rank + (2 * self.own_indexer.head_dim if self.own_indexer else 0)

    def cache(self, element_bytes: float, tp: int = 1) -> CacheUse:
        index_bytes = self.own_indexer.head_dim + _INDEX_SCALE_BYTES if self.own_indexer else 0  # keys are fp8
        return CacheUse((self.kv_rank + self.rope_dim) * element_bytes + index_bytes)

    def mixing_flops(self, seq_len: int) -> float:
        return 2 * self.heads * (self.nope_dim + self.rope_dim + self.value_dim) * seq_len

    def describe(self) -> str:
        return f"{'sparse ' if self.indexer else ''}latent attention, {self.heads} heads"


@dataclass(frozen=True, slots=True, kw_only=True)
class GatedDeltaNet:
    """Linear attention, with a state of fixed size per sequence."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def channels(self, tp: int = 1) -> int:
        return 2 * share(self.key_heads, tp) * self.key_dim + share(self.heads, tp) * self.value_dim

    def linears(self, hidden: int, tp: int = 1) -> list[Linear]:
        heads = share(self.heads, tp)
        return [
            Linear("qkv", self.channels(tp) + heads * self.value_dim, hidden),
            Linear("decay_gates", 2 * heads, hidden),
            Linear("output", hidden, heads * self.value_dim),
        ]

    def vector_parameters(self, hidden: int) -> int:
        return self.channels() * self.conv_width + 2 * self.heads + self.value_dim

    def cache(self, element_bytes: float, tp: int = 1) -> CacheUse:
        state = share(self.heads, tp) * self.key_dim * self.value_dim * _STATE_ELEMENT_BYTES
        return CacheUse(state_bytes=state + 2 * self.channels(tp) * (self.conv_width - 1))

    def mixing_flops(self, seq_len: int) -> float:
        return 0

    def describe(self) -> str:
        return f"gated delta net, {self.heads} heads"


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp:
    width: int
    gated: bool = True
    bias: bool = False

    @property
    def matrices(self) -> int:
        return 3 if self.gated else 2

    def describe(self) -> str:
        return f"MLP of {self.width}"

    def linears(self, hidden: int, tp: int = 1) -> list[Linear]:
        width = share(self.width, tp)
        return [Linear("mlp_up", width * (1 + self.gated), hidden), Linear("mlp_down", hidden, width)]

    def vector_parameters(self, hidden: int) -> int:
        return self.bias * (self.width * (1 + self.gated) + hidden)

    def parameters(self, hidden: int) -> int:
        return sum(linear.weights for linear in self.linears(hidden)) + self.vector_parameters(hidden)


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """A mixture of experts. `linears` lists what every token passes: the router and any shared expert."""

    count: int
    topk: int
    expert: Mlp
    shared: Mlp | None = None
    shared_gate: bool = False
    router_bias: bool = False

    def describe(self) -> str:
        return f"{self.topk} of {self.count} experts of {self.expert.width}{' + shared' if self.shared else ''}"

    def linears(self, hidden: int, tp: int = 1) -> list[Linear]:
        return [Linear("router", self.count, hidden), *(self.shared.linears(hidden, tp) if self.shared else [])]

    def vector_parameters(self, hidden: int) -> int:
        return self.router_bias * self.count + self.shared_gate * hidden


Mixer = Attention | LatentAttention | GatedDeltaNet


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Mixer
    feed_forward: Mlp | Experts
    norms: int = 2

    @property
    def blocks(self) -> tuple[Mixer | Mlp | Experts, ...]:
        return tuple(block for block in (self.mixer, self.feed_forward) if block)

    def routed_parameters(self, hidden: int, *, active: bool = False) -> int:
        block = self.feed_forward
        if isinstance(block, Mlp):
            return 0
        return (block.topk if active else block.count) * block.expert.parameters(hidden)

    def unrouted_parameters(self, hidden: int, norm_bias: bool, tp: int = 1) -> int:
        """Norms and other vectors are replicated."""
        blocks = (self.mixer, self.feed_forward)
        matrices = sum(linear.weights for block in blocks for linear in block.linears(hidden, tp))
        return (
            matrices + sum(block.vector_parameters(hidden) for block in blocks) + self.norms * hidden * (1 + norm_bias)
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantization:
    """What a checkpoint's config says. The embedding, output head and routers always stay in bf16."""

    weights: str = "bf16"
    kv_cache: str | None = None
    attention: bool = True
    dense_mlps: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """The text decoder alone: vision towers and multi-token prediction heads are left out."""

    name: str
    family: str
    hidden: int
    vocabulary: int
    layers: tuple[tuple[Layer, int], ...]  # each kind of layer with its count
    max_positions: int
    tied_embeddings: bool = False
    learned_positions: bool = False
    norm_bias: bool = False
    quantization: Quantization = Quantization()
    assumptions: tuple[str, ...] = ()

    @cached_property
    def layer_count(self) -> int:
        return sum(count for _, count in self.layers)

    @cached_property
    def experts(self) -> Experts | None:
        return next((layer.feed_forward for layer, _ in self.layers if isinstance(layer.feed_forward, Experts)), None)

    @property
    def embedding_parameters(self) -> int:
        return self.hidden * (self.vocabulary + self.learned_positions * self.max_positions)

    def parameters(self, *, active: bool = False) -> int:
        """All parameters, or with `active` those that one token uses, embedding and output head included."""
        hidden = self.hidden
        in_layers = sum(
            count * (layer.unrouted_parameters(hidden, self.norm_bias) + layer.routed_parameters(hidden, active=active))
            for layer, count in self.layers
        )
        head = hidden * (1 + self.norm_bias) + (not self.tied_embeddings) * self.vocabulary * hidden
        return self.embedding_parameters + in_layers + head

    @cached_property
    def mixers(self) -> tuple[tuple[Mixer, int], ...]:
        """Each kind of mixer, with the number of layers that have it."""
        counts: Counter[Mixer] = Counter()
        for layer, count in self.layers:
            if layer.mixer:
                counts[layer.mixer] += count
        return tuple(counts.items())

    def cache(self, element_bytes: float, tp: int = 1) -> CacheUse:
        """What the model needs to keep on one GPU of a tensor-parallel group. An engine may keep more."""
        return total_use(mixer.cache(element_bytes, tp).times(count) for mixer, count in self.mixers)

    def cache_bytes(self, tokens: float, element_bytes: float, tp: int = 1) -> float:
        return self.cache(element_bytes, tp).sequence_bytes(tokens)
