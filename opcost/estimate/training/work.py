"""The ops of one training micro-batch, priced with the learned models."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from opcost.architectures.layers import Architecture, share
from opcost.estimate.forward.calls import Call, compute_calls, head_call, nccl_call
from opcost.estimate.forward.deployment import Deployment, Formats, Layout
from opcost.estimate.forward.pricing import price, price_collective, total
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.memory import STATE_BYTES, mixer_elements, mlp_elements, stage_parameters
from opcost.features.gpus import Gpu
from opcost.features.ops.declaration import TYPICAL_MEMORY_EFFICIENCY
from opcost.models.bank import OpBank
from opcost.models.catalog import Source
from opcost.models.ranges import Latency

# SGLang's bf16 GEMMs are plain PyTorch on initialised weights, as a trainer's are.
_TABLE_ENGINE = "sglang"
_BUCKET_ELEMENTS = 2**27
# Bytes per logit: the loss reads and writes them in both directions, and in fp32 when it is not fused.
_LOSS_BYTES = {True: 10, False: 30}


@dataclass(frozen=True, kw_only=True)
class MicroBatchWork:
    """Times in ms on one GPU. Layer figures are for an average layer."""

    linear_forward: float
    linear_backward: float
    attention_forward: float
    elementwise: float  # forward and backward, with the fewest passes over memory
    tensor_parallel_forward: float
    output_head: float
    loss: float
    pipeline_transfer: float
    # For the stage with the most parameters.
    gradient_reduction: float
    weight_gather: float
    optimizer: float
    ops: Latency


def _transposed(call: Call, tokens: int) -> list[tuple[Call, int]]:
    """Backward's two products: the gradient of the input, and of the weight."""
    fixed = dict(call.fixed)
    outputs, inputs = int(fixed["n"]), int(fixed["k"])
    shapes = (((inputs, outputs), tokens), ((inputs, tokens), outputs))
    return [(replace(call, fixed=tuple((fixed | {"n": n, "k": k}).items())), rows) for (n, k), rows in shapes]


class TrainingPricer:
    def __init__(self, bank: OpBank) -> None:
        self._bank = bank
        self._price = lru_cache(2**16)(self._price_once)

    def _price_once(self, gpu: Gpu, call: Call, first: float, second: float | None = None, stride: int = 0) -> Latency:
        source, size = Source(gpu, _TABLE_ENGINE), np.array([float(first)])
        if stride:
            return price_collective(self._bank, source, call, size, stride)
        return price(self._bank, source, call, size, None if second is None else np.array([float(second)]))

    def _collective_ms(self, gpu: Gpu, collective: str, members: int, stride: int, buffer_bytes: float) -> float:
        if members == 1:
            return 0.0
        elements = buffer_bytes / 2
        bucket = min(elements, _BUCKET_ELEMENTS)
        return float(
            self._price(gpu, nccl_call("", collective, members, 1), bucket, None, stride).ms[0] * elements / bucket
        )

    def work(self, architecture: Architecture, gpu: Gpu, case: TrainingCase) -> MicroBatchWork:
        dtype, tokens = "fp8" if case.precision == "fp8" else "bf16", case.micro_batch * case.seq_len
        formats = Formats(weights=dtype, attention=dtype, dense_mlps=dtype)
        deployment = Deployment(architecture, Source(gpu, _TABLE_ENGINE), Layout(tp=case.tp), formats)
        priced: dict[str, list[tuple[Latency, float]]] = {name: [] for name in ("forward", "backward", "attention")}
        for layer, layers in architecture.layers:
            for call in compute_calls(deployment, layer):
                count, call = call.count * layers / architecture.layer_count, replace(call, name="", count=1)
                if call.op == "gemm":
                    call = replace(call, part="mlp")
                    priced["forward"].append((self._price(gpu, call, tokens), count))
                    priced["backward"] += [(self._price(gpu, *product), count) for product in _transposed(call, tokens)]
                elif call.op == "moe":
                    priced["forward"].append((self._price(gpu, call, tokens), count))
                    priced["backward"].append((self._price(gpu, call, tokens), 2 * count))
                elif call.part == "prefill_attention":
                    priced["attention"].append((self._price(gpu, call, case.micro_batch, case.seq_len), count))
        head = head_call(deployment)
        priced["head"] = [(self._price(gpu, *product), 1) for product in ((head, tokens), *_transposed(head, tokens))]
        times = {name: sum(float(latency.ms[0]) * count for latency, count in pairs) for name, pairs in priced.items()}
        in_layers = [pair for name in ("forward", "backward", "attention") for pair in priced[name]]
        bytes_per_ms = gpu.bytes_per_ms * TYPICAL_MEMORY_EFFICIENCY
        boundary_bytes = 2 * tokens * architecture.hidden
        return MicroBatchWork(
            linear_forward=times["forward"],
            linear_backward=times["backward"],
            attention_forward=times["attention"],
            elementwise=tokens * _elementwise_bytes(architecture, case) / bytes_per_ms,
            tensor_parallel_forward=2 * self._collective_ms(gpu, "all_reduce", case.tp, 1, boundary_bytes),
            output_head=times["head"],
            loss=_LOSS_BYTES[not case.unfused] * tokens * share(architecture.vocabulary, case.tp) / bytes_per_ms,
            pipeline_transfer=2 * boundary_bytes / case.tp / gpu.link_bytes_per_ms(case.gpus) * (case.pp > 1),
            ops=total([latency for latency, _ in in_layers], [count for _, count in in_layers]),
            **self._per_step(architecture, gpu, case),
        )

    def _per_step(self, architecture: Architecture, gpu: Gpu, case: TrainingCase) -> dict[str, float]:
        parameters = max(stage_parameters(architecture, case, stage) for stage in {0, case.pp - 1})
        sizes, group = STATE_BYTES[case.precision], (case.data_parallel, case.tp)
        # Unsharded gradients are summed in fp32 wherever there is an fp32 copy of the weights.
        gradient_bytes = 2 if case.sharding == "full" or case.precision == "pure" else 4
        reduction = "all_reduce" if case.sharding == "none" else "reduce_scatter"
        updated = parameters / (1 if case.sharding == "none" else case.data_parallel)
        update_bytes = 2 * (sizes.weights + sizes.optimizer) + sizes.gradients
        return {
            "gradient_reduction": self._collective_ms(gpu, reduction, *group, gradient_bytes * parameters),
            "weight_gather": self._collective_ms(gpu, "all_gather", *group, 2 * parameters),
            "optimizer": updated * update_bytes / (gpu.bytes_per_ms * TYPICAL_MEMORY_EFFICIENCY),
        }


def _elementwise_bytes(architecture: Architecture, case: TrainingCase) -> float:
    """Per token and average layer. Backward moves about twice what forward does."""
    residual_bytes, moved = 4 if case.precision == "amp" else 2, 0.0
    for layer, count in architecture.layers:
        width, gated = mlp_elements(layer, case.tp)
        norms = layer.norms * architecture.hidden / case.tp * (2 * residual_bytes + 4)
        rotary = 2 * mixer_elements(layer, architecture.hidden, case.tp)
        moved += 3 * count * (norms + rotary + 2 * width * (2 + gated))
    return moved / architecture.layer_count
