"""Training's matrix products, mixers and collectives, priced with the learned models."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from opcost.architectures.attention import Attention, CompressedAttention, LatentAttention
from opcost.architectures.layers import Architecture, Experts, Mixer
from opcost.architectures.matrices import Linear, share
from opcost.architectures.recurrent import Recurrent
from opcost.estimate.forward.calls import Call, gemm_call, mixer_calls, nccl_call
from opcost.estimate.forward.deployment import Deployment, Formats, Layout
from opcost.estimate.forward.network import NETWORK_EFFICIENCY, members_per_node
from opcost.estimate.forward.pricing import price, price_collective, total
from opcost.estimate.training import traffic
from opcost.estimate.training.layout import TrainingLayout
from opcost.estimate.training.setup import Setup
from opcost.features.gpus import Gpu
from opcost.models.bank import OpBank
from opcost.models.catalog import Source
from opcost.models.ranges import Basis, Latency

# SGLang's bf16 GEMMs are plain PyTorch on initialised weights, as a trainer's are.
_TABLE_ENGINE = "sglang"
_WIDEST_HEAD = 256
_BUCKET_ELEMENTS = 2**27
_BF16_ROLES = ("router", "decay_gates", "output_head")


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """The table-priced part of a pass: an average layer's times in ms, the head's, and how sure they are."""

    linear_forward: float
    linear_backward: float
    experts_forward: float
    experts_backward: float
    attention: float
    recurrence: float
    output_head: float
    product_basis: Basis
    mixer_basis: Basis
    log_width: float


@dataclass(frozen=True, kw_only=True)
class _Pass:
    """All that the kernels' times depend on."""

    architecture: Architecture
    gpu: Gpu
    layout: TrainingLayout
    dtype: str
    sequences: int
    seq_len: int
    frozen: bool


class _Tally:
    def __init__(self) -> None:
        self.latencies: list[Latency] = []
        self.counts: list[float] = []

    def add(self, latencies: list[Latency], count: float) -> None:
        self.latencies += latencies
        self.counts += [count] * len(latencies)

    @property
    def ms(self) -> float:
        return sum(float(each.ms[0]) * count for each, count in zip(self.latencies, self.counts, strict=True))


def _combined(*tallies: _Tally) -> Latency:
    latencies = [latency for tally in tallies for latency in tally.latencies]
    return total(latencies, [count for tally in tallies for count in tally.counts])


def _stand_in(mixer: Mixer, seq_len: int) -> tuple[Mixer, float]:
    """A mixer that the tables know well, and the sequence length at which it does the same work per token.

    Tables have few windows and wide heads, and time sparse and compressed attention only as whole serving modules.
    """
    if isinstance(mixer, LatentAttention):
        # Trainers compute sparse attention densely, under a mask.
        return replace(mixer, indexer=None), seq_len
    if isinstance(mixer, CompressedAttention):
        keys_seen = round(mixer.mixing_flops(seq_len) / (4 * mixer.heads * mixer.head_dim))
        mixer = Attention(heads=mixer.heads, kv_heads=1, head_dim=mixer.head_dim, window=keys_seen)
    if not isinstance(mixer, Attention):
        return mixer, seq_len
    window = min(mixer.window or seq_len, seq_len)
    pieces = share(mixer.head_dim, _WIDEST_HEAD)
    causal = Attention(heads=mixer.heads * pieces, kv_heads=mixer.kv_heads * pieces, head_dim=mixer.head_dim // pieces)
    # A causal sequence's tokens see half of it on average.
    return causal, 2 * window - window**2 / seq_len


class TrainingPricer:
    def __init__(self, bank: OpBank) -> None:
        self._bank = bank
        self._price = lru_cache(2**16)(self._price_once)
        self._kernels = lru_cache(2**12)(self._kernels_once)
        self.exchange_ms = lru_cache(2**14)(self._exchange_ms_once)

    def _price_once(self, gpu: Gpu, call: Call, first: float, second: float | None = None, stride: int = 0) -> Latency:
        source = Source(gpu, _TABLE_ENGINE)
        size = np.array([float(first)])
        if stride:
            return price_collective(self._bank, source, call, size, stride)
        return price(self._bank, source, call, size, None if second is None else np.array([float(second)]))

    def _products(self, shape: _Pass, linear: Linear, rows: int) -> list[Latency]:
        """Forward's product, then backward's: the gradient of the input and, unless it is frozen, of the weight."""
        dtype = "bf16" if linear.role in _BF16_ROLES else shape.dtype
        sizes = [(rows, linear.outputs, linear.inputs), (rows, linear.inputs, linear.outputs)]
        if not shape.frozen:
            sizes.append((linear.outputs, linear.inputs, rows))
        latencies = []
        for m, n, k in sizes:
            # Scales come from earlier steps, or from the cast that the element-wise work pays for.
            call = replace(gemm_call("", "mlp", n, k, dtype), static_scales=dtype == "fp8")
            latencies.append(self._price(shape.gpu, call, m))
        return latencies

    def _mixing(self, shape: _Pass, mixer: Mixer) -> Iterator[tuple[Latency, float]]:
        """The kernels between a mixer's projections, over whole sequences, each with its number of runs."""
        stand_in, length = _stand_in(mixer, shape.seq_len)
        source = Source(shape.gpu, _TABLE_ENGINE)
        deployment = Deployment(shape.architecture, source, Layout(tp=shape.layout.tp), Formats())
        sequences = shape.sequences * shape.seq_len / length
        for call in mixer_calls(deployment, stand_in):
            if call.part == "prefill_attention" and call.op != "gemm":
                yield self._price(shape.gpu, replace(call, name="", count=1), sequences, length), call.count

    def _kernels_once(self, shape: _Pass) -> Kernels:
        architecture = shape.architecture
        layout = shape.layout
        tokens = shape.sequences * shape.seq_len // layout.cp
        forward, backward, experts_forward, experts_backward, attention, recurrence, head = (_Tally() for _ in range(7))
        for layer, count in architecture.layers:
            weight = count / architecture.layer_count
            for linear in layer.linears(architecture.hidden, layout.tp):
                products = self._products(shape, linear, tokens)
                forward.add(products[:1], weight)
                backward.add(products[1:], weight)
            if isinstance(experts := layer.feed_forward, Experts):
                # Training balances its router, so every expert on this GPU gets the same number of rows.
                local_experts = experts.count // layout.ep
                rows = share(tokens * experts.topk * layout.expert_tp, layout.tp * local_experts)
                for linear in experts.expert.linears(experts.routed_width(architecture.hidden), layout.expert_tp):
                    products = self._products(shape, linear, rows)
                    experts_forward.add(products[:1], weight * local_experts)
                    experts_backward.add(products[1:], weight * local_experts)
            if layer.mixer:
                tally = recurrence if isinstance(layer.mixer, Recurrent) else attention
                for latency, runs in self._mixing(shape, layer.mixer):
                    tally.add([latency], weight * runs / layout.cp)
        logits = Linear("output_head", share(architecture.vocabulary, layout.tp), architecture.hidden)
        head.add(self._products(shape, logits, tokens), 1)
        in_products = (forward, backward, experts_forward, experts_backward)
        return Kernels(
            linear_forward=forward.ms,
            linear_backward=backward.ms,
            experts_forward=experts_forward.ms,
            experts_backward=experts_backward.ms,
            attention=attention.ms,
            recurrence=recurrence.ms,
            output_head=head.ms,
            product_basis=Basis(_combined(*in_products).basis[0]),
            # No table times a training kernel or a backward pass: a serving kernel's time is scaled.
            mixer_basis=max(Basis.TRANSFERRED, Basis(_combined(attention, recurrence).basis[0])),
            log_width=float(_combined(*in_products, attention, recurrence).log_width[0]),
        )

    def kernels(self, setup: Setup) -> Kernels:
        shape = _Pass(
            architecture=setup.architecture,
            gpu=setup.gpu,
            layout=replace(setup.layout, dp=1, pp=1),
            dtype="fp8" if setup.case.precision == "fp8" else "bf16",
            sequences=setup.case.micro_batch,
            seq_len=setup.case.seq_len,
            frozen=setup.frozen,
        )
        return self._kernels(shape)

    def _exchange_ms_once(self, gpu: Gpu, exchange: traffic.Exchange) -> float:
        if not exchange.sent_bytes:
            return 0.0
        per_node = members_per_node(gpu, exchange.members, exchange.stride)
        if exchange.collective == "alltoall" and per_node < exchange.members:
            # No ring shares the cards here: each GPU sends through its own.
            nodes = exchange.members / per_node
            nodes_reached = (nodes - 1) * (1 - (1 - 1 / nodes) ** exchange.merged_copies)
            leaving_bytes = exchange.count * exchange.buffer_bytes * nodes_reached / exchange.merged_copies
            return leaving_bytes / (gpu.link_bytes_per_ms(np.inf) * NETWORK_EFFICIENCY)
        elements = exchange.buffer_bytes / 2
        bucket = min(elements, _BUCKET_ELEMENTS)
        call = nccl_call("", exchange.collective, exchange.members, 1)
        bucket_ms = float(self._price(gpu, call, bucket, None, exchange.stride).ms[0])
        return exchange.count * bucket_ms * elements / bucket


@lru_cache(4)
def training_pricer(bank: OpBank) -> TrainingPricer:
    """One for each bank of op models, so that its caches serve every question."""
    return TrainingPricer(bank)
