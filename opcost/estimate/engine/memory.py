"""Memory per GPU when serving: weights, activations, the engine's reserve, and what is left for the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opcost.architectures.layers import Architecture, Experts, Layer, share
from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.forward.calls import stored_dtype
from opcost.estimate.forward.deployment import Deployment, Layout, check_layout
from opcost.features.dtypes import DTYPES

GB = 1e9
# The CUDA context and kernels, and NCCL's buffers.
_CONTEXT_BYTES = 0.7 * 2**30
_COMMUNICATION_BYTES = 0.5 * 2**30
# Group scales and zero points that the dtype's nominal size leaves out.
_INT4_SCALE_BYTES = 2.5 / 128
_MAX_SUGGESTED_GPUS = 256


@dataclass(frozen=True, slots=True)
class Footprint:
    """Bytes on the fullest GPU. Fields are numbers, or arrays over cases."""

    weights: Any
    activations: Any
    reserve: Any
    cache_pool: Any


def _weight_bytes(dtype: str) -> float:
    return DTYPES[dtype].weight_bytes + _INT4_SCALE_BYTES * (dtype == "int4")


def _layer_bytes(deployment: Deployment, layer: Layer) -> float:
    hidden, layout = deployment.architecture.hidden, deployment.layout
    total = 2.0 * layer.norms * hidden
    for block in (layer.mixer, layer.feed_forward):
        total += 2 * block.vector_parameters(hidden)
        for linear in block.linears(hidden, layout.tp):
            total += linear.weights * _weight_bytes(stored_dtype(deployment.formats, linear))
    return total + layer.routed_parameters(hidden) / layout.stage_gpus * _weight_bytes(deployment.formats.weights)


def stage_share(architecture: Architecture, pp: int) -> float:
    """The share of layers on the fullest pipeline stage."""
    return share(architecture.layer_count, pp) / architecture.layer_count


def weight_bytes(deployment: Deployment) -> float:
    architecture, layout = deployment.architecture, deployment.layout
    layers = sum(count * _layer_bytes(deployment, layer) for layer, count in architecture.layers)
    tables = 1 if architecture.tied_embeddings or layout.pp > 1 else 2
    return layers * stage_share(architecture, layout.pp) + 2 * tables * architecture.embedding_parameters / layout.tp


def sequence_bytes(deployment: Deployment, tokens: Any) -> Any:
    architecture, layout = deployment.architecture, deployment.layout
    whole = architecture.cache_bytes(tokens, deployment.formats.cache_element_bytes, layout.tp)
    return whole * stage_share(architecture, layout.pp)


def _activation_bytes(deployment: Deployment, step_tokens: Any, sequences: Any) -> Any:
    """One layer's widest tensors are alive at a time, and the sampler holds two fp32 copies of the logits."""
    architecture, layout, widest = deployment.architecture, deployment.layout, 0.0
    for layer, _ in architecture.layers:
        block = layer.feed_forward
        if isinstance(block, Experts):
            rows = block.topk * layout.attention_dp
            widest = max(widest, rows * (architecture.hidden + 3 * block.expert.width / layout.expert_tp))
        else:
            widest = max(widest, 3 * block.width / layout.tp)
    return 2 * step_tokens * (4 * architecture.hidden + widest) + 8 * sequences * architecture.vocabulary


def footprint(deployment: Deployment, step_tokens: Any, sequences: Any, fraction: Any | None) -> Footprint:
    """Each engine applies its memory `fraction` to something else. None stands for all that the GPU has."""
    total, weights = deployment.gpu.memory_bytes, weight_bytes(deployment)
    activations = _activation_bytes(deployment, step_tokens, np.minimum(sequences, 1024))
    context = _CONTEXT_BYTES + _COMMUNICATION_BYTES * (deployment.layout.gpus > 1)
    pool = total - weights - activations - context
    if fraction is not None:
        allowed = {
            "vllm": pool - (1 - fraction) * total,
            "sglang": fraction * (total - context) - weights,
            "trtllm": np.minimum(fraction * pool, pool),
        }
        pool = np.minimum(pool, allowed[deployment.source.engine])
    return Footprint(weights, activations, total - weights - activations - pool, pool)


def layouts_of(architecture: Architecture, gpus: int, gpus_per_node: float) -> Iterator[Layout]:
    """Valid tensor and pipeline layouts of exactly this many GPUs, those with the least pipelining first."""
    for tp in range(min(gpus, max(8, int(gpus_per_node))), 0, -1):
        layout = Layout(tp=tp, pp=gpus // tp)
        try:
            check_layout(architecture, layout)
        except InputError:
            continue
        if gpus % tp == 0:
            yield layout


def does_not_fit(deployment: Deployment, room_bytes: Callable[[Deployment], float], what: str) -> DoesNotFitError:
    """Explain a shortfall. `room_bytes` is what a deployment has to spare once `what` is in memory."""
    gpu, architecture = deployment.gpu, deployment.architecture
    counts = (2**power for power in range(_MAX_SUGGESTED_GPUS.bit_length()))
    layouts = (layout for gpus in counts for layout in layouts_of(architecture, gpus, gpu.gpus_per_node))
    fitting = next((layout for layout in layouts if room_bytes(replace(deployment, layout=layout)) >= 0), None)
    remedy = f"No layout of up to {_MAX_SUGGESTED_GPUS} GPUs fits."
    if fitting:
        flags = f"--tp {fitting.tp}" + (f" --pp {fitting.pp}" if fitting.pp > 1 else "")
        remedy = f"The smallest layout that fits is {flags} ({fitting.gpus} GPU{'s' * (fitting.gpus > 1)})."
    return DoesNotFitError(
        f"{architecture.name} does not fit in memory on {deployment.layout.gpus} x {gpu.name}: each GPU needs"
        f" {(gpu.memory_bytes - room_bytes(deployment)) / GB:,.1f} GB ({weight_bytes(deployment) / GB:,.1f} GB of"
        f" {deployment.formats.weights} weights, {what}, activations and the engine's reserve) and has"
        f" {gpu.memory_bytes / GB:,.1f} GB. {remedy}"
    )
