"""Serving cases as arrays: resolved, checked against memory, and ready to schedule together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.cases import ServingCase
from opcost.estimate.context import Context
from opcost.estimate.curves import CurveStack
from opcost.estimate.deployment import Deployment, check_length
from opcost.estimate.engine_costs import EngineCosts, EngineProfile, engine_profile
from opcost.estimate.engines import default_scheduler
from opcost.estimate.memory import does_not_fit, footprint, sequence_bytes
from opcost.estimate.scheduling import Workload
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


def _admission(deployment: Deployment, cases: Sequence[ServingCase]) -> dict[str, Floats]:
    """Limits with the engine's defaults filled in, memory in bytes, and the sequences that may run."""
    scheduler, layout = default_scheduler(deployment), deployment.layout
    rows = [
        (
            case.concurrency,
            case.input_len,
            case.output_len,
            case.token_budget or scheduler.token_budget,
            case.max_seqs or scheduler.max_seqs,
            case.memory_fraction or scheduler.memory_fraction,
        )
        for case in cases
    ]
    concurrency, input_len, output_len, budget, max_seqs, fraction = np.array(rows, dtype=float).T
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
        "gpus": layout.gpus,
        "max_sequences": capacity * layout.attention_dp,
        "sequence_bytes": per_sequence,
        "weights": memory.weights,
        "activations": memory.activations,
        "reserve": memory.reserve,
        "cache_pool": memory.cache_pool,
    }
    return {name: np.full(len(cases), value) if np.ndim(value) == 0 else value for name, value in columns.items()}


def _failure(deployment: Deployment, case: ServingCase, explained: dict[object, Failure]) -> Failure:
    tokens = case.input_len + case.output_len
    try:
        check_length(deployment.architecture, "input_len", case.input_len)
        check_length(deployment.architecture, "input_len + output_len", tokens)
    except InputError as error:
        return error

    def room_bytes(candidate: Deployment) -> float:
        columns = _admission(candidate, [case])
        return float(columns["cache_pool"][0] - columns["sequence_bytes"][0])

    key = (case.input_len, case.output_len, case.token_budget, case.max_seqs, case.memory_fraction)
    if key not in explained:
        explained[key] = does_not_fit(deployment, room_bytes, f"the cache of one {tokens:,}-token sequence")
    return explained[key]


def prepare(context: Context, cases: Sequence[ServingCase]) -> tuple[ServingBatch | None, dict[int, Failure]]:
    """Return the cases that can be answered, and why each of the others cannot."""
    groups: dict[object, list[int]] = defaultdict(list)
    for position, case in enumerate(cases):
        groups[case.deployment_key].append(position)
    failures: dict[int, Failure] = {}
    deployments: list[Deployment] = []
    parts = []
    for positions in groups.values():
        try:
            deployment = context.deployment(cases[positions[0]])
        except InputError as error:
            failures |= dict.fromkeys(positions, error)
            continue
        columns = _admission(deployment, [cases[position] for position in positions])
        columns |= {"position": np.array(positions), "index": np.full(len(positions), len(deployments))}
        tokens = columns["input_len"] + columns["output_len"]
        answered = (columns["admitted"] >= 1) & (tokens <= deployment.architecture.max_positions)
        explained: dict[object, Failure] = {}
        for row in np.flatnonzero(~answered):
            failures[positions[row]] = _failure(deployment, cases[positions[row]], explained)
        if answered.any():
            deployments.append(deployment)
            parts.append(columns if answered.all() else {name: values[answered] for name, values in columns.items()})
    if not parts:
        return None, failures
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    index = columns.pop("index").astype(np.int64)
    batch = ServingBatch(
        positions=columns.pop("position").astype(np.int64),
        deployments=deployments,
        profiles=[engine_profile(context.export.sections, deployment.source) for deployment in deployments],
        index=index,
        stack=CurveStack([context.curve_cache.curves(deployment) for deployment in deployments], index),
        work=Workload(**{field.name: columns[field.name] for field in fields(Workload)}),
        columns=columns,
    )
    return batch, failures
