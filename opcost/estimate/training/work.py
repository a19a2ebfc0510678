"""The ops of one training step, priced with the learned models and before any fitted constant."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

from opcost.architectures.layers import Architecture, Experts, LatentAttention, Layer, Linear, share
from opcost.estimate.forward.calls import Call, compute_calls, gemm_call, nccl_call
from opcost.estimate.forward.deployment import Deployment, Formats, Layout
from opcost.estimate.forward.network import NETWORK_EFFICIENCY, members_per_node
from opcost.estimate.forward.pricing import price, price_collective, total
from opcost.estimate.training import traffic
from opcost.estimate.training.activations import layer_widths
from opcost.estimate.training.adapters import layer_adapters, routed_width
from opcost.estimate.training.layout import TrainingLayout, stage_layers, telling_stages
from opcost.estimate.training.parameters import FROZEN_BYTES, ParameterGroup, layer_groups, stage_groups
from opcost.estimate.training.setup import Setup
from opcost.features.gpus import Gpu
from opcost.features.ops.declaration import TYPICAL_MEMORY_EFFICIENCY, Floats
from opcost.models.bank import OpBank
from opcost.models.catalog import Source
from opcost.models.ranges import Basis, Latency

# One setup's figure, or an array with one for each of many setups.
Figure = TypeVar("Figure", float, Floats)

# SGLang's bf16 GEMMs are plain PyTorch on initialised weights, as a trainer's are.
_TABLE_ENGINE = "sglang"
_BUCKET_ELEMENTS = 2**27
# Bytes per logit that the loss reads and writes, in both directions.
_FUSED_LOSS_BYTES = 10
_PLAIN_LOSS_BYTES = 30
_BF16_ROLES = ("router", "decay_gates")
# The share of the peak rate that an adapter's narrow products reach.
_ADAPTER_EFFICIENCY = 0.5


@dataclass(frozen=True, kw_only=True)
class Work(Generic[Figure]):
    """Times in ms on one GPU."""

    # Of an average layer and one micro-batch. Where no direction is named, it is forward's.
    linear_forward: Figure
    linear_backward: Figure
    experts_forward: Figure
    experts_backward: Figure
    attention: Figure
    recurrence: Figure
    # With the fewest passes over memory.
    elementwise: Figure
    adapter_traffic: Figure
    adapter_products: Figure
    dequantize: Figure
    tensor_parallel: Figure
    context_parallel: Figure
    expert_parallel: Figure
    # What the host launches for that layer: its blocks, routers, and matrices with an adapter or 4-bit weights.
    blocks: Figure
    routers: Figure
    wrapped_matrices: Figure

    # Of one micro-batch, in both directions.
    output_head: Figure
    loss: Figure
    pipeline_transfer: Figure
    # Of one pass over the parameters of the stage that has the most.
    gradient_reduction: Figure
    weight_gather: Figure
    optimizer: Figure

    # The schedule: layers in all, in the largest stage before the last, and in the last.
    layers: Figure
    earlier_stage_layers: Figure
    last_stage_layers: Figure
    stages: Figure
    virtual_stages: Figure
    micro_batches: Figure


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


def _mixer_kernels(shape: _Pass, layer: Layer) -> list[Call]:
    """Trainers compute sparse attention densely, under a mask."""
    if isinstance(layer.mixer, LatentAttention):
        layer = replace(layer, mixer=replace(layer.mixer, indexer=None))
    source = Source(shape.gpu, _TABLE_ENGINE)
    deployment = Deployment(shape.architecture, source, Layout(tp=shape.layout.tp), Formats())
    return [call for call in compute_calls(deployment, layer) if call.part == "prefill_attention" and call.op != "gemm"]


class TrainingPricer:
    def __init__(self, bank: OpBank) -> None:
        self._bank = bank
        self._price = lru_cache(2**16)(self._price_once)
        self._kernels = lru_cache(2**12)(self._kernels_once)
        self._exchange_ms = lru_cache(2**14)(self._exchange_ms_once)

    def _price_once(self, gpu: Gpu, call: Call, first: float, second: float | None = None, stride: int = 0) -> Latency:
        source = Source(gpu, _TABLE_ENGINE)
        size = np.array([float(first)])
        if stride:
            return price_collective(self._bank, source, call, size, stride)
        return price(self._bank, source, call, size, None if second is None else np.array([float(second)]))

    def _products(self, shape: _Pass, linear: Linear, rows: int) -> list[Latency]:
        """Forward's product, then backward's: the gradient of the input and, unless it is frozen, of the weight."""
        dtype = "bf16" if linear.role in (*_BF16_ROLES, "output_head") else shape.dtype
        sizes = [(rows, linear.outputs, linear.inputs), (rows, linear.inputs, linear.outputs)]
        if not shape.frozen:
            sizes.append((linear.outputs, linear.inputs, rows))
        latencies = []
        for m, n, k in sizes:
            # Scales come from earlier steps, or from the cast that the element-wise work pays for.
            call = replace(gemm_call("", "mlp", n, k, dtype), static_scales=dtype == "fp8")
            latencies.append(self._price(shape.gpu, call, m))
        return latencies

    def _kernels_once(self, shape: _Pass) -> Kernels:
        architecture = shape.architecture
        layout = shape.layout
        tokens = shape.sequences * shape.seq_len // layout.cp
        forward, backward, experts_forward, experts_backward, attention, recurrence, head = (_Tally() for _ in range(7))
        for layer, count in architecture.layers:
            weight = count / architecture.layer_count
            for linear in (each for block in layer.blocks for each in block.linears(architecture.hidden, layout.tp)):
                products = self._products(shape, linear, tokens)
                forward.add(products[:1], weight)
                backward.add(products[1:], weight)
            if isinstance(experts := layer.feed_forward, Experts):
                # Training balances its router, so every expert on this GPU gets the same number of rows.
                local_experts = experts.count // layout.ep
                rows = share(tokens * experts.topk * layout.expert_tp, layout.tp * local_experts)
                for linear in experts.expert.linears(routed_width(experts, architecture.hidden), layout.expert_tp):
                    products = self._products(shape, linear, rows)
                    experts_forward.add(products[:1], weight * local_experts)
                    experts_backward.add(products[1:], weight * local_experts)
            for call in _mixer_kernels(shape, layer):
                latency = self._price(shape.gpu, replace(call, name="", count=1), shape.sequences, shape.seq_len)
                scores_pairs = layer.mixer is not None and layer.mixer.mixing_flops(2) > layer.mixer.mixing_flops(1)
                (attention if scores_pairs else recurrence).add([latency], weight * call.count / layout.cp)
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

    def work(self, setup: Setup) -> Work[float]:
        """Price one layer of each kind, and average them by their counts."""
        architecture = setup.architecture
        case = setup.case
        gpu = setup.gpu
        kernels = self.kernels(setup)
        mix = [(layer, count / architecture.layer_count) for layer, count in architecture.layers]
        bytes_per_ms = gpu.bytes_per_ms * TYPICAL_MEMORY_EFFICIENCY
        token_ms_per_byte = setup.pass_tokens / bytes_per_ms
        adapted = sum(weight * _adapted_elements(setup, layer) for layer, weight in mix)
        groups = max(
            (stage_groups(setup, stage) for stage in telling_stages(architecture, case.pp)),
            key=lambda groups: sum(group.count for group in groups),
        )
        sizes = stage_layers(architecture.layer_count, case.pp)
        loss_bytes = _PLAIN_LOSS_BYTES if case.loss == "plain" and not case.compile else _FUSED_LOSS_BYTES
        return Work(
            linear_forward=kernels.linear_forward,
            linear_backward=kernels.linear_backward,
            experts_forward=kernels.experts_forward,
            experts_backward=kernels.experts_backward,
            attention=kernels.attention,
            recurrence=kernels.recurrence,
            elementwise=token_ms_per_byte * sum(weight * _elementwise_bytes(setup, layer) for layer, weight in mix),
            adapter_traffic=token_ms_per_byte * 2 * adapted,
            adapter_products=(
                2 * setup.pass_tokens * case.lora_rank * adapted / (gpu.flops_per_ms("bf16") * _ADAPTER_EFFICIENCY)
            ),
            dequantize=_dequantized_bytes(setup, layer_groups(setup, tuple(mix))) / bytes_per_ms,
            tensor_parallel=sum(
                weight * self._exchange_ms(gpu, traffic.tensor_exchange(setup, layer)) for layer, weight in mix
            ),
            context_parallel=sum(
                weight * self._exchange_ms(gpu, traffic.context_exchange(setup, layer)) for layer, weight in mix
            ),
            expert_parallel=sum(
                weight * self._exchange_ms(gpu, traffic.expert_exchange(setup, layer)) for layer, weight in mix
            ),
            blocks=sum(weight * len(layer.blocks) for layer, weight in mix),
            routers=sum(weight for layer, weight in mix if isinstance(layer.feed_forward, Experts)),
            wrapped_matrices=sum(weight * _wrapped_matrices(setup, layer) for layer, weight in mix),
            output_head=kernels.output_head,
            loss=token_ms_per_byte * loss_bytes * share(architecture.vocabulary, case.tp),
            pipeline_transfer=traffic.pipeline_bytes(setup) / gpu.link_bytes_per_ms(case.gpus),
            gradient_reduction=sum(self._exchange_ms(gpu, traffic.gradient_exchange(setup, each)) for each in groups),
            weight_gather=sum(self._exchange_ms(gpu, traffic.weight_exchange(setup, each)) for each in groups),
            optimizer=sum(_updated_bytes(setup, group) for group in groups) / bytes_per_ms,
            layers=architecture.layer_count,
            earlier_stage_layers=max(sizes[:-1], default=0),
            last_stage_layers=sizes[-1],
            stages=case.pp,
            virtual_stages=case.virtual_stages,
            micro_batches=case.grad_accum,
        )


@lru_cache(4)
def training_pricer(bank: OpBank) -> TrainingPricer:
    """One for each bank of op models, so that its caches serve every question."""
    return TrainingPricer(bank)


def _elementwise_bytes(setup: Setup, layer: Layer) -> float:
    """Per token in forward: the norms with their residual sums, rotary embedding, the activation and any routing."""
    widths = layer_widths(layer, setup.architecture.hidden, setup.layout.tp)
    norms = layer.norms * widths.residual * (2 * setup.residual_bytes + 4)
    return norms + 2 * widths.mixer + 2 * (widths.mlp_inputs + widths.mlp) + 4 * widths.routed_rows


def _adapted_elements(setup: Setup, layer: Layer) -> float:
    """The inputs and outputs of the adapters that one token passes."""
    adapters = layer_adapters(setup.architecture, layer, setup.case.lora_targets)
    visited = layer.feed_forward.topk if isinstance(layer.feed_forward, Experts) else 0
    return (adapters.unrouted.parameters(1) + visited * adapters.each_expert.parameters(1)) / setup.layout.tp


def _wrapped_matrices(setup: Setup, layer: Layer) -> float:
    wrappings = [layer_adapters(setup.architecture, layer, setup.case.lora_targets)]
    if setup.case.base_weights != "bf16":
        wrappings.append(layer_adapters(setup.architecture, layer, "all"))
    local_experts = layer.feed_forward.count / setup.layout.ep if isinstance(layer.feed_forward, Experts) else 0
    return sum(each.unrouted.matrices + local_experts * each.each_expert.matrices for each in wrappings)


def _dequantized_bytes(setup: Setup, groups: list[ParameterGroup]) -> float:
    """Each pass reads the 4-bit weights and writes them out in bf16."""
    if setup.case.base_weights == "bf16":
        return 0
    return (FROZEN_BYTES[setup.case.base_weights] + 2) * sum(group.count for group in groups if not group.trainable)


def _updated_bytes(setup: Setup, group: ParameterGroup) -> float:
    if not group.trainable:
        return 0
    updated = group.count if setup.case.sharding == "none" else group.count / group.replicas
    return updated * (2 * (group.state.weights + group.state.optimizer) + group.state.gradients)
