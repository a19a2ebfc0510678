"""Closed-loop continuous batching in closed form, for many cases at once.

A cycle is the time in which every admitted sequence is served once. It is a count of steps with prompts and
a count of pure decode steps. A request's wait for its first token and its decode gaps add up to the cycle.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from opcost.estimate.engine.costs import EngineCosts
from opcost.estimate.engine.step_time import StepLoad, step_parts, total_ms
from opcost.estimate.forward.curves import CurveStack
from opcost.features.ops.declaration import Floats

# Real requests differ in length, by more the longer they are. Around this output length, groups stop ending together.
_DISPERSAL_TOKENS = 700


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Arrays over cases. `clients` and `admitted` count one attention group's."""

    clients: Floats
    admitted: Floats
    input_len: Floats
    output_len: Floats
    pipeline_depth: Floats
    token_budget: Floats
    chunks_prompts: Any
    mixes_steps: Any
    graph_prefill_tokens: Floats
    overlaps_host: Any


@dataclass(frozen=True, kw_only=True)
class Schedule:
    ttft_ms: Floats
    tpot_ms: Floats
    queue_ms: Floats
    mixed: StepLoad
    decode: StepLoad
    # Each part's time within a cycle, for the two kinds of step.
    mixed_parts: dict[str, Floats]
    decode_parts: dict[str, Floats]


def _prompt_room(work: Workload, decoding: Floats) -> Floats:
    """Prompt tokens that one step can take. Without chunking, a prompt runs whole whatever the budget."""
    room = np.maximum(work.token_budget - decoding * work.mixes_steps, 1)
    return np.asarray(
        np.where(work.chunks_prompts, room, np.maximum(np.floor(room / work.input_len), 1) * work.input_len)
    )


def schedule(stack: CurveStack, work: Workload, costs: EngineCosts) -> Schedule:
    # A pipeline keeps one micro-batch in each stage, and each passes through all the layers.
    running = np.maximum(work.admitted / work.pipeline_depth, 1)
    prompt, gaps = work.input_len, np.maximum(work.output_len - 1, 1e-6)
    context_len = prompt + work.output_len / 2

    # Prompts share a step when they arrive within it, or when they left together last time.
    budget_bound = work.token_budget * gaps / (prompt + gaps)
    room = _prompt_room(work, np.minimum(running - 1, budget_bound))
    arrivals = running / (gaps + 1)
    together = np.exp(-((gaps / _DISPERSAL_TOKENS) ** 2))
    clump = 1 + costs.clumping * together * np.maximum(np.minimum(running, room / prompt) - 1, 0)
    prompts_per_step = np.minimum(np.maximum(clump, arrivals / -np.expm1(-arrivals)), running)
    prompt_tokens = np.minimum(prompts_per_step * prompt, room)
    own_steps, mixed_steps = np.maximum(prompt / prompt_tokens, 1), running * prompt / prompt_tokens
    steps = np.where(work.mixes_steps, np.maximum(gaps + own_steps, mixed_steps), gaps + mixed_steps)
    decoding = np.where(work.mixes_steps, np.minimum(running * gaps / mixed_steps, running), running)
    beside_prompts = work.mixes_steps * np.clip(running - np.maximum(prompt_tokens / prompt, 1), 0, decoding)

    mixed = StepLoad(decoding=beside_prompts, context_len=context_len, prompt_tokens=prompt_tokens, prompt_len=prompt)
    decode = StepLoad(decoding=decoding, context_len=context_len)
    wave_tokens = np.minimum(running * prompt, _prompt_room(work, 0 * running))
    wave = StepLoad(decoding=0 * running, context_len=context_len, prompt_tokens=wave_tokens, prompt_len=prompt)
    mixed_parts, decode_parts, wave_parts = (step_parts(stack, load, costs, work) for load in (mixed, decode, wave))
    mixed_ms, decode_ms = total_ms(mixed_parts), total_ms(decode_parts)
    cycle_ms = mixed_steps * mixed_ms + (steps - mixed_steps) * decode_ms

    # A new request waits out the step in progress, which is a long one in proportion to their share of the time.
    others_prefilling = (mixed_steps - own_steps) * mixed_ms / cycle_ms
    step_in_progress_ms = others_prefilling * mixed_ms + (1 - others_prefilling) * decode_ms * (running > 1)
    backlog_steps = work.mixes_steps * (steps - gaps - own_steps)
    steady_ms = step_in_progress_ms + costs.polling_steps * decode_ms + (own_steps + backlog_steps) * mixed_ms
    # In a wave, the j-th prompt waits for the j - 1 before it.
    wave_steps = (running * prompt / wave_tokens + np.maximum(prompt / wave_tokens, 1)) / 2
    # When prefill pauses decode, a whole wave starts decoding in one step, and so comes back as a wave.
    persistence = together * np.where(work.mixes_steps, costs.wave_persistence, 1)
    wave_share = costs.wave_share + (1 - costs.wave_share) * persistence
    in_engine_ms = (1 - wave_share) * steady_ms + wave_share * wave_steps * total_ms(wave_parts)
    in_engine_ms = np.minimum(in_engine_ms, np.maximum(cycle_ms - gaps * decode_ms, own_steps * mixed_ms) + decode_ms)
    in_engine_ms = np.where(work.output_len > 1, in_engine_ms, cycle_ms)

    queue_ms = (work.clients / work.admitted - 1) * cycle_ms
    tpot_ms = np.maximum((cycle_ms - in_engine_ms) / gaps, decode_ms)
    return Schedule(
        ttft_ms=costs.request_ms + costs.tokenize_ms_per_token * prompt + queue_ms + in_engine_ms,
        tpot_ms=np.where(work.output_len > 1, tpot_ms, decode_ms),
        queue_ms=queue_ms,
        mixed=mixed,
        decode=decode,
        mixed_parts={part: ms * mixed_steps for part, ms in mixed_parts.items()},
        decode_parts={part: ms * (steps - mixed_steps) for part, ms in decode_parts.items()},
    )
