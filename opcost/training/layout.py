"""How a job's GPUs divide the model and the batch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from opcost.architectures.layers import Architecture, Experts, Layer, Mlp
from opcost.engines.placement import check_pipeline, check_tensor_parallel
from opcost.errors import InputError
from opcost.spec.cases import TrainingCase

# Each kind of layer with its count, which is a fraction where kinds alternate.
LayerCounts = tuple[tuple[Layer, float], ...]
# An interleaved schedule can give the embedding and the loss a chunk each.
_OUTER_CHUNKS = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingLayout:
    """Ranks are ordered tp first, then cp, dp and pp. Expert groups are neighbours among one stage's GPUs."""

    tp: int
    cp: int
    dp: int
    pp: int
    ep: int

    @property
    def replicas(self) -> int:
        """The GPUs that hold the same dense weights: they sum gradients, and can shard state."""
        return self.cp * self.dp

    @property
    def expert_tp(self) -> int:
        """Expert parallelism keeps each expert whole, as tuned recipes do."""
        return self.tp if self.ep == 1 else 1

    @property
    def expert_replicas(self) -> int:
        return self.tp * self.replicas // (self.ep * self.expert_tp)


def training_layout(architecture: Architecture, case: TrainingCase) -> TrainingLayout:
    """Refuses a division that does not come out even."""
    ways = case.tp * case.pp * case.cp
    if case.gpus % ways:
        product = "tp x pp x cp" if case.cp > 1 else "tp x pp"
        raise InputError(f"gpus is {case.gpus}; it must be a multiple of {product} = {ways}.")
    if case.seq_len % case.cp:
        raise InputError(f"cp is {case.cp}; it must divide the sequence's {case.seq_len:,} tokens.")
    check_tensor_parallel(architecture, case.tp)
    check_pipeline(architecture, case.pp)
    if case.ep > 1:
        _check_experts(architecture, case)
    if case.virtual_stages > 1:
        _check_interleaving(architecture, case)
    return TrainingLayout(tp=case.tp, cp=case.cp, dp=case.gpus // ways, pp=case.pp, ep=case.ep)


def _check_experts(architecture: Architecture, case: TrainingCase) -> None:
    if architecture.experts is None:
        raise InputError(f"ep is {case.ep}, but {architecture.name} has no experts, so it must be 1.")
    if architecture.experts.count % case.ep:
        raise InputError(f"ep is {case.ep}; it must divide the model's {architecture.experts.count} experts.")
    stage_gpus = case.gpus // case.pp
    if stage_gpus % case.ep:
        raise InputError(f"ep is {case.ep}; it must divide a pipeline stage's GPUs, gpus / pp = {stage_gpus}.")


def _check_interleaving(architecture: Architecture, case: TrainingCase) -> None:
    start = f"virtual_stages is {case.virtual_stages}"
    if case.pp == 1:
        raise InputError(f"{start}, but there is no pipeline to interleave. Give --pp.")
    chunks = case.pp * case.virtual_stages
    if chunks > architecture.layer_count + _OUTER_CHUNKS:
        raise InputError(f"{start}; with pp {case.pp} that is {chunks} chunks of {architecture.layer_count} layers.")
    if case.grad_accum < case.pp:
        raise InputError(f"{start}; interleaving needs a grad_accum of at least pp = {case.pp}.")


def stage_layers(layer_count: int, pp: int) -> list[int]:
    """As even as can be. The last stage, which also has the output head, is the last to get an extra layer."""
    each, extra = divmod(layer_count, pp)
    return [each + 1] * extra + [each] * (pp - extra)


def _leading_layers(architecture: Architecture) -> int:
    """A few dense layers in a model of experts come first."""
    dense = sum(count for layer, count in architecture.layers if isinstance(layer.feed_forward, Mlp))
    routed = sum(count for layer, count in architecture.layers if isinstance(layer.feed_forward, Experts))
    return dense if dense < routed else 0


@lru_cache(1024)
def stage_contents(architecture: Architecture, pp: int, stage: int) -> LayerCounts:
    """The layers of one stage. Beyond the leading ones, every stage has the same mix of kinds."""
    sizes = stage_layers(architecture.layer_count, pp)
    leading = _leading_layers(architecture)
    leading_here = min(max(leading - sum(sizes[:stage]), 0), sizes[stage])
    contents = []
    for layer, count in architecture.layers:
        if leading and isinstance(layer.feed_forward, Mlp):
            part = leading_here / leading
        else:
            part = (sizes[stage] - leading_here) / (architecture.layer_count - leading)
        if part:
            contents.append((layer, count * part))
    return tuple(contents)


def telling_stages(architecture: Architecture, pp: int) -> list[int]:
    """The stages that can be the fullest: the first, the first with only experts, and the last."""
    first_size = stage_layers(architecture.layer_count, pp)[0]
    past_leading = -(-_leading_layers(architecture) // first_size)
    return sorted({0, min(past_leading, pp - 1), pp - 1})


def micro_batches_in_flight(case: TrainingCase, stage: int) -> float:
    """How many micro-batches' activations a stage holds before its first backward frees any."""
    later_stages = case.pp - stage - 1
    if case.virtual_stages == 1:
        return min(later_stages + 1, case.grad_accum)
    chunks = 2 * later_stages + (case.virtual_stages - 1) * case.pp + 1
    return min(chunks / case.virtual_stages, case.grad_accum)
