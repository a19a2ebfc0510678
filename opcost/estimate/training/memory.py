"""Peak memory per GPU in a training step, as PyTorch's `max_memory_allocated` counts it."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.architectures.layers import Architecture, Experts, Layer, share
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.costs import TrainingCosts
from opcost.features.gpus import Gpu

# The CUDA context and NCCL's buffers, which the allocator's peak leaves out.
_UNCOUNTED_BYTES = 1.0e9
# Under full sharding, the layer in use and the one being prefetched are whole.
_GATHERED_LAYERS = 2


@dataclass(frozen=True, slots=True)
class StateBytes:
    """Bytes per parameter."""

    weights: int
    gradients: int
    optimizer: int


STATE_BYTES = {
    "amp": StateBytes(4, 4, 8),
    "mixed": StateBytes(2, 2, 12),
    "fp8": StateBytes(2, 2, 12),
    "pure": StateBytes(2, 2, 4),
}


def stage_layers(layer_count: int, pp: int) -> list[int]:
    """As even as can be. The last stage, which also has the output head, is the last to get an extra layer."""
    return [layer_count // pp + (stage < layer_count % pp) for stage in range(pp)]


def layer_parameters(architecture: Architecture, tp: int) -> float:
    """One GPU's parameters of an average layer. Norms are replicated, not divided."""
    hidden = architecture.hidden
    total = sum(
        count * (layer.unrouted_parameters(hidden, architecture.norm_bias, tp) + layer.routed_parameters(hidden) / tp)
        for layer, count in architecture.layers
    )
    return total / architecture.layer_count


def stage_parameters(architecture: Architecture, case: TrainingCase, stage: int) -> float:
    total = stage_layers(architecture.layer_count, case.pp)[stage] * layer_parameters(architecture, case.tp)
    if stage == 0:
        total += architecture.embedding_parameters / case.tp
    if stage == case.pp - 1:
        total += architecture.hidden * (1 + architecture.norm_bias)
        if case.pp > 1 or not architecture.tied_embeddings:
            total += architecture.vocabulary * architecture.hidden / case.tp
    return total


def mlp_elements(layer: Layer, tp: int) -> tuple[float, bool]:
    """One GPU's activation outputs per token, and whether they are gated."""
    block = layer.feed_forward
    if isinstance(block, Experts):
        return (block.topk * block.expert.width + (block.shared.width if block.shared else 0)) / tp, True
    return block.width / tp, block.gated


def mixer_elements(layer: Layer, hidden: int, tp: int) -> float:
    """One GPU's queries, keys, values and attention outputs per token."""
    linears = layer.mixer.linears(hidden, tp)
    return sum(linear.inputs if linear.role == "output" else linear.outputs for linear in linears)


def _saved_bytes_per_token(architecture: Architecture, layer: Layer, case: TrainingCase) -> tuple[float, float]:
    """Return (all that a layer saves for backward, its input alone). Sequence parallelism divides the residual."""
    hidden, residual_bytes = architecture.hidden / case.tp, 4 if case.precision == "amp" else 2
    width, gated = mlp_elements(layer, case.tp)
    routed_rows = 2 * layer.feed_forward.topk if isinstance(layer.feed_forward, Experts) else 0
    saved = hidden * (layer.norms * residual_bytes + 2 * 2 + 2 * routed_rows)
    saved += 2 * mixer_elements(layer, architecture.hidden, case.tp) + 2 * width * (2 + gated)
    if case.unfused:
        saved += 4 * layer.norms * hidden + 2 * width * gated  # the norms' fp32 inputs and the gate's activation
    return saved, hidden * residual_bytes


def _activation_bytes(architecture: Architecture, case: TrainingCase, stage: int) -> float:
    per_layer = [(count, _saved_bytes_per_token(architecture, layer, case)) for layer, count in architecture.layers]
    whole, inputs = (sum(n * pair[i] for n, pair in per_layer) / architecture.layer_count for i in range(2))
    attention = sum(n * mixer_elements(layer, architecture.hidden, case.tp) for layer, n in architecture.layers)
    # Selective recomputation drops attention's output; a fused kernel never stored the scores.
    kept = {"none": whole, "selective": whole - attention / architecture.layer_count / 2, "full": inputs}
    # One forward, one backward: a stage holds a micro-batch for itself and for each stage after it.
    in_flight = min(case.pp - stage, case.grad_accum)
    layers = stage_layers(architecture.layer_count, case.pp)[stage]
    live_layer = whole * (case.recompute == "full")
    return case.micro_batch * case.seq_len * (in_flight * layers * kept[case.recompute] + live_layer)


def _stage_peak(architecture: Architecture, case: TrainingCase, stage: int, costs: TrainingCosts) -> dict[str, float]:
    parameters, sizes = stage_parameters(architecture, case, stage), STATE_BYTES[case.precision]
    replicas, fully_sharded = case.data_parallel, case.sharding == "full" and case.data_parallel > 1
    owned = parameters / replicas if fully_sharded else parameters
    weights, gradients = owned * sizes.weights, owned * sizes.gradients
    optimizer = sizes.optimizer * parameters / (1 if case.sharding == "none" else replicas)
    head_parameters = architecture.vocabulary * architecture.hidden / case.tp
    if fully_sharded:
        weights += 2 * (_GATHERED_LAYERS * layer_parameters(architecture, case.tp) + head_parameters)
    # Autocast keeps a bf16 copy of each weight for backward.
    casts = 2 * parameters * (case.precision == "amp" and not fully_sharded and case.recompute != "full")
    # A single micro-batch on a single replica peaks before backward has made any gradient but the head's.
    early_gradients = (
        gradients if case.grad_accum > 1 or replicas > 1 else min(gradients, head_parameters * sizes.gradients)
    )
    tokens, vocabulary = case.micro_batch * case.seq_len, share(architecture.vocabulary, case.tp)
    # bf16 logits and an fp32 copy. Autocast adds a gradient of its own, and an unfused loss two in fp32.
    logit_bytes = 12.0 if case.unfused else 8.0 if case.precision == "amp" else 6.0
    logits = logit_bytes * tokens * vocabulary * (stage == case.pp - 1)
    activations = _activation_bytes(architecture, case, stage)
    live_layer = activations / stage_layers(architecture.layer_count, case.pp)[stage]
    moments = [(weights + casts, early_gradients, activations, logits), (weights, gradients, live_layer, 0.0)]
    state, activation = costs.state_memory_scale, costs.activation_memory_scale
    peaks = [
        {"weights": w * state, "gradients": g * state, "optimizer": optimizer * state}
        | {"activations": a * activation, "logits": z * activation}
        for w, g, a, z in moments
    ]
    return max(peaks, key=lambda peak: sum(peak.values()))


def peak_memory_bytes(architecture: Architecture, case: TrainingCase, costs: TrainingCosts) -> dict[str, float]:
    """Itemised at the moment of the peak, on the fullest pipeline stage."""
    peaks = [_stage_peak(architecture, case, stage, costs) for stage in {0, case.pp - 1}]
    return max(peaks, key=lambda peak: sum(peak.values()))


def usable_bytes(gpu: Gpu) -> float:
    return gpu.memory_bytes - _UNCOUNTED_BYTES
