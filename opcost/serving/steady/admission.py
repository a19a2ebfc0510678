"""How many of a case's clients the engine runs at once, given its limits and its memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from opcost.engines.interface import Given, MemoryLimits, Role, SchedulerRules
from opcost.engines.memory import cache_room
from opcost.engines.placement import Placement, check_length
from opcost.engines.refusals import NONE_SERVED, Need, no_room
from opcost.engines.rules import default_scheduler
from opcost.engines.whole_prompts import over_budget, whole_tokens
from opcost.errors import DoesNotFitError, InputError
from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.steady.case_arrays import CaseArrays, Flags
from opcost.serving.steady.cycle import GroupLoad
from opcost.spec.cases import ServingCase

Failure = InputError | DoesNotFitError


@dataclass(frozen=True, kw_only=True)
class Loads(CaseArrays):
    """What the cases of one deployment ask for, with the engine's defaults filled in."""

    concurrency: Floats
    input_len: Floats
    output_len: Floats
    token_budget: Floats
    max_seqs: Floats
    memory_fraction: Floats
    # NaN where not given.
    requests: Floats
    gpu_price: Floats

    @classmethod
    def of(cls, placement: Placement, cases: Sequence[ServingCase], role: Role = "replica") -> Self:
        @cache
        def rules_with(token_budget: int | None, max_seqs: int | None) -> SchedulerRules:
            return default_scheduler(placement, Given(token_budget=token_budget, max_seqs=max_seqs, role=role))

        rules = [rules_with(case.token_budget, case.max_seqs) for case in cases]
        fractions = [case.memory_fraction or its.memory_fraction for case, its in zip(cases, rules, strict=True)]
        return cls(
            concurrency=np.array([case.concurrency for case in cases], dtype=float),
            input_len=np.array([case.input_len for case in cases], dtype=float),
            output_len=np.array([case.output_len for case in cases], dtype=float),
            token_budget=np.array([each.token_budget for each in rules], dtype=float),
            max_seqs=np.array([each.max_seqs for each in rules], dtype=float),
            memory_fraction=np.array(fractions, dtype=float),
            requests=np.array([case.requests for case in cases], dtype=float),
            gpu_price=np.array([case.gpu_price for case in cases], dtype=float),
        )

    @property
    def active_clients(self) -> Floats:
        """A run with fewer requests than clients leaves the others idle."""
        return np.fmin(self.concurrency, self.requests)

    def at(self, concurrencies: Floats) -> Self:
        """The first case, at each of these concurrencies."""
        repeated = self.take(np.zeros(len(concurrencies), dtype=np.int64))
        return replace(repeated, concurrency=np.asarray(concurrencies, dtype=float))


@dataclass(frozen=True, kw_only=True)
class MemoryUse(CaseArrays):
    """Bytes on the fullest GPU."""

    weights: Floats
    activations: Floats
    reserve: Floats
    cache_pool: Floats
    per_sequence: Floats


@dataclass(frozen=True, kw_only=True)
class Admission(CaseArrays):
    loads: Loads
    work: GroupLoad
    memory: MemoryUse
    total_gpus: Ints
    cache_tokens: Floats  # as the engine logs them
    max_sequences: Floats  # that the cache holds, over all attention groups
    # Whether the engine starts more sequences than the cache holds at their full length.
    may_preempt: Flags


def admit(placement: Placement, loads: Loads) -> Admission:
    """Sequences run while the cache has room for them and the engine's caps allow one more.

    An engine that reserves needs room for each prompt and its whole output. One that preempts hands out room as
    sequences grow, and those running have on average half of their output behind them.
    """
    scheduler = default_scheduler(placement)
    layout = placement.layout
    count = len(loads.concurrency)

    step_tokens = loads.token_budget
    if not scheduler.chunks_prompts:
        step_tokens = np.maximum(step_tokens, whole_tokens(scheduler, loads.input_len, loads.output_len))
    limits = MemoryLimits(step_tokens=step_tokens, max_seqs=loads.max_seqs, memory_fraction=loads.memory_fraction)
    room = cache_room(placement, limits, loads.input_len + loads.output_len)
    held = room.footprint
    memory = MemoryUse(
        weights=np.full(count, held.weights),
        activations=np.full(count, held.activations),
        reserve=np.full(count, held.reserve),
        cache_pool=np.full(count, held.cache_pool),
        per_sequence=np.full(count, room.sequence_bytes),
    )

    cache_holds = room.sequences
    if scheduler.policy != "reserve":
        half_grown = cache_room(placement, limits, loads.input_len + loads.output_len / 2).sequences
        cache_holds = np.where(room.sequences > 1, half_grown, room.sequences)
    caps_allow = np.minimum(loads.max_seqs, loads.token_budget * layout.pp)
    clients = np.maximum(loads.active_clients / layout.attention_dp, 1)
    work = GroupLoad(
        clients=clients,
        admitted=np.minimum(clients, np.minimum(cache_holds, caps_allow)),
        opening_share=loads.active_clients / loads.requests,
        input_len=loads.input_len,
        output_len=loads.output_len,
        pipeline_depth=np.full(count, float(layout.pp)),
        token_budget=loads.token_budget,
        chunks_prompts=np.full(count, scheduler.chunks_prompts),
        mixes_steps=np.full(count, scheduler.mixes_steps),
        graph_prefill_tokens=np.full(count, float(scheduler.graph_prefill_tokens)),
        graph_batch=np.full(count, float(max(scheduler.graph_sizes, default=0))),
        overlaps_host=np.full(count, scheduler.overlaps_host),
    )
    return Admission(
        loads=loads,
        work=work,
        memory=memory,
        total_gpus=np.full(count, layout.gpus),
        cache_tokens=np.full(count, room.tokens),
        max_sequences=room.sequences * layout.attention_dp,
        may_preempt=np.round(work.admitted) > room.sequences,
    )


def explain_failure(placement: Placement, case: ServingCase) -> Failure:
    """Why a case that admits no sequence has no answer."""
    tokens = case.input_len + case.output_len
    try:
        check_length(placement.architecture, "input_len", case.input_len)
        check_length(placement.architecture, "input_len + output_len", tokens)
    except InputError as error:
        return error
    scheduler = default_scheduler(placement)
    token_budget = case.token_budget
    if not scheduler.chunks_prompts:
        whole = whole_tokens(scheduler, case.input_len, case.output_len)
        if token_budget and token_budget < whole:
            return DoesNotFitError(f"{NONE_SERVED} {over_budget(placement, token_budget)}.")
        token_budget = max(token_budget or scheduler.token_budget, whole)
    need = Need(tokens=tokens, token_budget=token_budget, max_seqs=case.max_seqs, memory_fraction=case.memory_fraction)
    return no_room(placement, need)
