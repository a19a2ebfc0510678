"""Serving cases as arrays: resolved, checked against memory, and ready to schedule together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.cases import ServingCase
from opcost.estimate.context import Context
from opcost.estimate.engine.costs import EngineCosts, EngineProfile, engine_profile
from opcost.estimate.engine.memory import does_not_fit, footprint, sequence_bytes
from opcost.estimate.engine.rules import default_scheduler
from opcost.estimate.forward.curves import CurveStack
from opcost.estimate.forward.deployment import Deployment, check_length
from opcost.estimate.steady.cycle import Workload
from opcost.features.ops.declaration import Floats, Ints

Failure = InputError | DoesNotFitError


@dataclass(frozen=True, kw_only=True)
class ServingBatch:
    """Arrays cover the cases that have an answer; `positions` are their places among those given."""

    positions: Ints
    deployments: list[Deployment]
    profiles: list[EngineProfile]
    index: Ints  # each case's deployment
    stack: CurveStack
    work: Workload
    columns: dict[str, Floats]

    @property
    def costs(self) -> EngineCosts:
        rows = np.array([list(vars(profile.costs).values()) for profile in self.profiles])[self.index]
        return EngineCosts(**{field.name: column for field, column in zip(fields(EngineCosts), rows.T, strict=True)})


def case_rows(cases: Sequence[ServingCase]) -> Floats:
    """Shape (cases, 6). A limit of 0 stands for the engine's default."""
    rows = [
        (c.concurrency, c.input_len, c.output_len, c.token_budget or 0, c.max_seqs or 0, c.memory_fraction or 0)
        for c in cases
    ]
    return np.array(rows, dtype=float)


def admission(deployment: Deployment, rows: Floats) -> dict[str, Floats]:
    """Limits with the engine's defaults filled in, memory in bytes, and the sequences that may run."""
    scheduler, layout = default_scheduler(deployment), deployment.layout
    defaults = (0, 0, 0, scheduler.token_budget, scheduler.max_seqs, scheduler.memory_fraction)
    concurrency, input_len, output_len, budget, max_seqs, fraction = np.where(rows > 0, rows, defaults).T
    step_tokens = budget if scheduler.chunks_prompts else np.maximum(budget, input_len)
    memory = footprint(deployment, step_tokens, max_seqs, fraction)
    per_sequence = sequence_bytes(deployment, input_len + output_len)
    capacity = np.floor(np.maximum(memory.cache_pool, 0) / per_sequence)
    clients = np.maximum(concurrency / layout.attention_dp, 1)
    columns = {
        "concurrency": concurrency,
        "clients": clients,
        "admitted": np.minimum.reduce([clients, capacity, np.minimum(max_seqs, budget) * layout.pp]),
        "input_len": input_len,
        "output_len": output_len,
        "pipeline_depth": layout.pp,
        "token_budget": budget,
        "chunks_prompts": scheduler.chunks_prompts,
        "mixes_steps": scheduler.mixes_steps,
        "graph_prefill_tokens": scheduler.graph_prefill_tokens,
        "overlaps_host": scheduler.overlaps_host,
        "max_seqs": max_seqs,
        "memory_fraction": fraction,
        "total_gpus": layout.gpus,
        "max_sequences": capacity * layout.attention_dp,
        "sequence_bytes": per_sequence,
        "weights": memory.weights,
        "activations": memory.activations,
        "reserve": memory.reserve,
        "cache_pool": memory.cache_pool,
    }
    return {name: np.full(len(rows), value) if np.ndim(value) == 0 else value for name, value in columns.items()}


def explain_failure(deployment: Deployment, case: ServingCase) -> Failure:
    """Why a case that admits no sequence has no answer."""
    tokens = case.input_len + case.output_len
    try:
        check_length(deployment.architecture, "input_len", case.input_len)
        check_length(deployment.architecture, "input_len + output_len", tokens)
    except InputError as error:
        return error

    def room_bytes(candidate: Deployment) -> float:
        columns = admission(candidate, case_rows([case]))
        return float(columns["cache_pool"][0] - columns["sequence_bytes"][0])

    return does_not_fit(deployment, room_bytes, f"the cache of one {tokens:,}-token sequence")


def assemble(context: Context, groups: Sequence[tuple[Deployment, dict[str, Floats]]]) -> ServingBatch:
    """Join the `admission` columns of several deployments."""
    deployments, counts = [deployment for deployment, _ in groups], [len(part["admitted"]) for _, part in groups]
    columns = {name: np.concatenate([part[name] for _, part in groups]) for name in groups[0][1]}
    index = np.repeat(np.arange(len(groups)), counts)
    return ServingBatch(
        positions=columns.pop("position", np.arange(len(index))).astype(np.int64),
        deployments=deployments,
        profiles=[engine_profile(context.export.sections, deployment.source) for deployment in deployments],
        index=index,
        stack=CurveStack([context.curve_cache.curves(deployment) for deployment in deployments], index),
        work=Workload(**{field.name: columns[field.name] for field in fields(Workload)}),
        columns=columns,
    )


def prepare(context: Context, cases: Sequence[ServingCase]) -> tuple[ServingBatch | None, dict[int, Failure]]:
    """Return the cases that can be answered, and why each of the others cannot."""
    groups: dict[object, list[int]] = defaultdict(list)
    for position, case in enumerate(cases):
        groups[case.deployment_key].append(position)
    failures: dict[int, Failure] = {}
    answerable = []
    for positions in groups.values():
        try:
            deployment = context.deployment(cases[positions[0]])
        except InputError as error:
            failures |= dict.fromkeys(positions, error)
            continue
        rows = case_rows([cases[position] for position in positions])
        columns = admission(deployment, rows) | {"position": np.array(positions)}
        tokens = columns["input_len"] + columns["output_len"]
        answered = (columns["admitted"] >= 1) & (tokens <= deployment.architecture.max_positions)
        explained: dict[bytes, Failure] = {}
        for row in np.flatnonzero(~answered):
            key = rows[row, 1:].tobytes()  # concurrency has no part in the cause
            explained[key] = explained.get(key) or explain_failure(deployment, cases[positions[row]])
            failures[positions[row]] = explained[key]
        if answered.any():
            answerable.append((deployment, {name: values[answered] for name, values in columns.items()}))
    return assemble(context, answerable) if answerable else None, failures
