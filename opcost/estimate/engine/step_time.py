"""One engine step's time, from its ops' times and the engine's own costs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from opcost.estimate.engine.costs import EngineCosts
from opcost.estimate.engine.rules import MAX_GRAPH_BATCH
from opcost.estimate.forward.curves import MS, CurveStack
from opcost.estimate.forward.small_kernels import Uncovered
from opcost.features.ops.declaration import Floats

# Around here a step turns from memory-bound to compute-bound, and the GPU starts to hit its power limit.
_COMPUTE_BOUND_TOKENS = 512
_GRAPH_STEP = 8


class HostRules(Protocol):
    """The scheduler's rules that a step's time depends on, as numbers or as arrays over cases."""

    @property
    def graph_prefill_tokens(self) -> Any: ...

    @property
    def overlaps_host(self) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class StepLoad:
    """What one attention group processes in a step. Fields are arrays over cases."""

    decoding: Floats
    context_len: Floats
    prompt_tokens: Floats | None = None
    prompt_len: Floats | None = None

    @property
    def tokens(self) -> Floats:
        """CUDA graphs exist for 1, 2, 4 and multiples of 8 sequences; a batch is padded to the next."""
        if self.prompt_tokens is not None:
            return self.prompt_tokens + self.decoding
        batch = np.maximum(np.round(self.decoding), 1)
        padded = np.where(
            batch <= _GRAPH_STEP, 2 ** np.ceil(np.log2(batch)), np.ceil(batch / _GRAPH_STEP) * _GRAPH_STEP
        )
        return np.where(batch <= MAX_GRAPH_BATCH, padded, batch)

    @property
    def prompts(self) -> Floats:
        """Fractional for a chunk. Chunks of a prompt add up to the query-key pairs of the whole."""
        if self.prompt_tokens is None or self.prompt_len is None:
            return np.zeros_like(self.decoding)
        return self.prompt_tokens / self.prompt_len


def read_tables(stack: CurveStack, load: StepLoad, field: int = MS) -> dict[str, Floats]:
    """Each part's benchmark time, or with `field` its width or basis."""
    prompts = load.prompts
    parts = stack.read("tokens", load.tokens, field=field) | stack.read(
        "sequences", load.decoding + prompts, field=field
    )
    parts |= stack.read("decode", load.decoding, load.context_len, field)
    parts |= stack.read("prefill", prompts, load.prompt_len, field) if prompts.any() else {"prefill_attention": prompts}
    if field == MS:
        parts["decode_attention"] *= np.minimum(load.decoding, 1)
        parts["prefill_attention"] = parts["prefill_attention"] * np.minimum(prompts, 1)
    return parts


def part_scale(part: str, tokens: Floats, costs: EngineCosts) -> Any:
    compute_bound = tokens**2 / (tokens**2 + _COMPUTE_BOUND_TOKENS**2)
    if part == "communication":
        return costs.communication_scale ** (1 - compute_bound) * costs.prefill_scale**compute_bound
    if part == "prefill_attention":
        return costs.prefill_scale
    if part in ("decode_attention", "output_head"):
        return costs.decode_scale
    light = costs.decode_scale * (costs.experts_scale if part == "experts" else 1)
    return light + (costs.prefill_scale - light) * compute_bound


def untabled_ms(
    table_ms: Floats, load: StepLoad, uncovered: Uncovered, costs: EngineCosts, rules: HostRules
) -> dict[str, Floats]:
    """The rest of a step, given the scaled time of its ops."""
    tokens, sequences = load.tokens, load.decoding + load.prompts
    floors_ms = uncovered.small_kernels * costs.small_kernel_ms + uncovered.glue_kernels * costs.glue_kernel_ms
    parts = {
        "elementwise": np.hypot(floors_ms, uncovered.elementwise_ms_per_token * tokens),
        "sampling": uncovered.sampling_ms_per_sequence * sequences,
        "pipeline_transfer": uncovered.transfer_ms + uncovered.transfer_ms_per_token * tokens,
    }
    device_ms = table_ms + sum(parts.values())
    eager = (load.prompt_tokens is not None) & (tokens > rules.graph_prefill_tokens)
    launching_ms = eager * (
        uncovered.launches * costs.eager_launch_ms + uncovered.compound_calls * costs.compound_call_ms
    )
    # Launches run ahead of the GPU, but not perfectly: a soft maximum.
    starved_ms = (device_ms**4 + launching_ms**4) ** 0.25 - device_ms
    scheduling_ms = costs.step_host_ms + costs.sequence_host_ms * sequences
    return parts | {
        "host": starved_ms + scheduling_ms * np.where(rules.overlaps_host, 1, costs.unoverlapped_host_factor)
    }


def step_parts(stack: CurveStack, load: StepLoad, costs: EngineCosts, rules: HostRules) -> dict[str, Floats]:
    tokens = load.tokens
    parts = {part: ms * part_scale(part, tokens, costs) for part, ms in read_tables(stack, load).items()}
    return parts | untabled_ms(total_ms(parts), load, stack.uncovered, costs, rules)


def total_ms(parts: dict[str, Floats]) -> Floats:
    return np.asarray(sum(parts.values()))
