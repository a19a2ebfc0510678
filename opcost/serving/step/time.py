"""One engine step's time, from its ops' times and the engine's own costs.

The time on the device is separable: a function of the step's tokens, one of its sequences, decode attention and
prefill attention. The host adds its scheduling, and its launches where a step runs outside a CUDA graph.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Floats
from opcost.serving.forward.curves import BOUND, MS, CurveStack
from opcost.serving.forward.small_kernels import Uncovered
from opcost.serving.step.costs import Cost, EngineCosts

# Around here a step turns from memory-bound to compute-bound, and the GPU starts to hit its power limit.
_COMPUTE_BOUND_TOKENS = 512
_GRAPH_STEP = 8
_USUAL_GRAPH_BATCH = 512
Time = TypeVar("Time", float, Floats)


class HostRules(Protocol):
    """The scheduler's rules that a step's time depends on, as numbers or as arrays over cases."""

    @property
    def graph_prefill_tokens(self) -> int | Floats: ...

    @property
    def overlaps_host(self) -> bool | NDArray[np.bool_] | Floats: ...


@dataclass(frozen=True, kw_only=True)
class StepLoad:
    """What one attention group processes in a step. Fields are arrays over cases."""

    decoding: Floats
    context_len: Floats
    prompt_tokens: Floats | None = None
    prompt_len: Floats | None = None
    # The largest decode batch that runs from a CUDA graph.
    graph_batch: Floats | int = _USUAL_GRAPH_BATCH

    @property
    def tokens(self) -> Floats:
        """CUDA graphs exist for 1, 2, 4 and multiples of 8 sequences; a batch is padded to the next."""
        if self.prompt_tokens is not None:
            return self.prompt_tokens + self.decoding
        batch = np.maximum(np.round(self.decoding), 1)
        padded = np.where(
            batch <= _GRAPH_STEP, 2 ** np.ceil(np.log2(batch)), np.ceil(batch / _GRAPH_STEP) * _GRAPH_STEP
        )
        return np.where(batch <= self.graph_batch, padded, batch)

    @property
    def prompts(self) -> Floats:
        """Fractional for a chunk. Chunks of a prompt add up to the query-key pairs of the whole."""
        if self.prompt_tokens is None or self.prompt_len is None:
            return np.zeros_like(self.decoding)
        return self.prompt_tokens / self.prompt_len


def read_tables(stack: CurveStack, load: StepLoad, field: int = MS) -> dict[str, Floats]:
    """Each part's benchmark time, or with `field` its width, basis or bound."""
    prompts = load.prompts
    parts = stack.read("tokens", load.tokens, field=field)
    parts |= stack.read("sequences", load.decoding + prompts, field=field)
    parts |= stack.read("decode", load.decoding, load.context_len, field)
    if prompts.any():
        parts |= stack.read("prefill", prompts, load.prompt_len, field)
    else:
        parts["prefill_attention"] = prompts
    if field in (MS, BOUND):
        parts["decode_attention"] *= np.minimum(load.decoding, 1)
        parts["prefill_attention"] = parts["prefill_attention"] * np.minimum(prompts, 1)
    return parts


def _compute_bound_share(tokens: Floats) -> Floats:
    return tokens**2 / (tokens**2 + _COMPUTE_BOUND_TOKENS**2)


def routed_tokens(tokens: Floats, costs: EngineCosts) -> Floats:
    """The size at which the experts' table is read. Tokens that agree save reading weights, but no arithmetic."""
    as_if = np.minimum(tokens, 1 + (tokens - 1) * costs.routing_share)
    return np.asarray(as_if + (tokens - as_if) * _compute_bound_share(tokens))


def part_scale(part: str, tokens: Floats, costs: EngineCosts) -> Cost:
    """A part's time in a model over its time in the benchmark. Only parts along tokens may depend on `tokens`."""
    if part == "prefill_attention":
        return costs.prefill_scale
    if part == "decode_attention":
        return costs.decode_scale * costs.attention_scale
    if part == "output_head":
        return costs.decode_scale
    compute_bound = _compute_bound_share(tokens)
    if part == "communication":
        return costs.communication_scale ** (1 - compute_bound) * costs.prefill_scale**compute_bound
    light = costs.decode_scale * (costs.experts_scale if part == "experts" else 1)
    return light + (costs.prefill_scale - light) * compute_bound


def untabled_by_tokens(tokens: Floats, uncovered: Uncovered, costs: EngineCosts) -> dict[str, Floats]:
    floors_ms = uncovered.small_kernels * costs.small_kernel_ms + uncovered.glue_kernels * costs.glue_kernel_ms
    return {
        "elementwise": np.hypot(floors_ms, uncovered.elementwise_ms_per_token * tokens),
        "rank_waits": uncovered.rank_waits * costs.rank_wait_ms * np.ones_like(tokens),
        "pipeline_transfer": uncovered.transfer_ms + uncovered.transfer_ms_per_token * tokens,
    }


def untabled_by_sequences(sequences: Floats, uncovered: Uncovered, costs: EngineCosts) -> dict[str, Floats]:
    return {"sampling": uncovered.sampling_ms_per_sequence * costs.sampling_factor * sequences}


def launching_ms(uncovered: Uncovered, costs: EngineCosts) -> Cost:
    """What the host needs to launch a whole pass, kernel by kernel."""
    return uncovered.launches * costs.eager_launch_ms + uncovered.compound_calls * costs.compound_call_ms


def piecewise_ms(uncovered: Uncovered, costs: EngineCosts) -> Cost:
    """The same for a pass with prompts that runs from the pieces of a graph."""
    return uncovered.graph_pieces * costs.graph_piece_ms


def with_launches(device_ms: Time, launches_ms: Time) -> Time:
    """Launches run ahead of the GPU, but not perfectly: a soft maximum."""
    slower_ms: Time = (device_ms**4 + launches_ms**4) ** 0.25
    return slower_ms


def scheduling_ms(sequences: Floats, costs: EngineCosts, rules: HostRules) -> Floats:
    exposure = np.where(rules.overlaps_host, 1, costs.unoverlapped_host_factor)
    return (costs.step_host_ms + costs.sequence_host_ms * sequences) * exposure


def untabled_ms(
    table_ms: Floats, load: StepLoad, uncovered: Uncovered, costs: EngineCosts, rules: HostRules
) -> dict[str, Floats]:
    """The rest of a step, given the scaled time of its ops."""
    tokens = load.tokens
    sequences = load.decoding + load.prompts
    parts = untabled_by_tokens(tokens, uncovered, costs) | untabled_by_sequences(sequences, uncovered, costs)
    device_ms = table_ms + total_ms(parts)
    if load.prompt_tokens is None:
        launches_ms = np.where(tokens > load.graph_batch, launching_ms(uncovered, costs), 0)
    else:
        is_eager = tokens > rules.graph_prefill_tokens
        launches_ms = np.where(is_eager, launching_ms(uncovered, costs), piecewise_ms(uncovered, costs))
    starved_ms = with_launches(device_ms, launches_ms) - device_ms
    return parts | {"host": starved_ms + scheduling_ms(sequences, costs, rules)}


def step_parts(stack: CurveStack, load: StepLoad, costs: EngineCosts, rules: HostRules) -> dict[str, Floats]:
    tokens = load.tokens
    parts = read_tables(stack, load)
    parts["experts"] = stack.read("tokens", routed_tokens(tokens, costs))["experts"]
    parts = {part: ms * part_scale(part, tokens, costs) for part, ms in parts.items()}
    if load.prompt_tokens is not None:
        tiled_ms = stack.uncovered.tiled_ms_per_cached_token * load.decoding * load.context_len
        parts["decode_attention"] = np.maximum(parts["decode_attention"], tiled_ms)
    return parts | untabled_ms(total_ms(parts), load, stack.uncovered, costs, rules)


def total_ms(parts: dict[str, Floats]) -> Floats:
    return np.asarray(sum(parts.values()))
