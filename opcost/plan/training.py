"""Search micro-batch, accumulation, recomputation, sharding and parallel layout for the fastest that fits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import numpy as np

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.context import Context
from opcost.estimate.results import flat_result
from opcost.estimate.training.case import RECOMPUTES, SHARDINGS, TrainingCase
from opcost.estimate.training.costs import training_costs
from opcost.estimate.training.estimate import estimate_training, resolve
from opcost.estimate.training.memory import peak_memory_bytes, usable_bytes
from opcost.features.progress import progress
from opcost.plan.frontier import pareto_rows
from opcost.plan.result import Plan
from opcost.plan.training_request import TrainingRequest

_MAX_TP, _MAX_PP = 16, 64
_USUAL_MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_MICRO_BATCH = 1024
# Speeds this close are a tie, which the simpler configuration wins.
_TIE = 0.01


def _divisors(number: int, limit: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0]


def _batches(request: TrainingRequest, replicas: int) -> Iterator[tuple[int, int]]:
    """Pairs of (micro-batch, accumulation steps)."""
    if request.global_batch is None:
        sizes = [request.micro_batch] if request.micro_batch else _USUAL_MICRO_BATCHES
        yield from ((size, request.grad_accum or 1) for size in sizes)
    elif request.global_batch % replicas == 0:
        share = request.global_batch // replicas
        for size in _divisors(share, request.micro_batch or _MAX_MICRO_BATCH):
            if request.micro_batch in (None, size) and request.grad_accum in (None, share // size):
                yield size, share // size


def _cases(context: Context, request: TrainingRequest) -> list[TrainingCase]:
    shared = ("model", "gpu", "gpus", "seq_len", "precision", "compile", "tokens")
    base, cases, reason = TrainingCase(**{name: getattr(request, name) for name in shared}), [], None
    any_layout = False
    tps = [request.tp] if request.tp else _divisors(request.gpus, _MAX_TP)
    for tp, pp in product(tps, [request.pp] if request.pp else _divisors(request.gpus, _MAX_PP)):
        try:
            layout = replace(base, tp=tp, pp=pp)
            resolve(context, layout)
        except InputError as error:
            reason = reason or error
            continue
        any_layout = True
        shardings = [request.sharding] if request.sharding else SHARDINGS[: 3 if layout.data_parallel > 1 else 1]
        # Gathering a stage's weights again for each micro-batch defeats a pipeline.
        shardings = [name for name in shardings if name != "full" or pp == 1 or request.sharding]
        choices = product(
            _batches(request, layout.data_parallel), shardings, [request.recompute] if request.recompute else RECOMPUTES
        )
        cases += [replace(layout, micro_batch=m, grad_accum=a, sharding=s, recompute=r) for (m, a), s, r in choices]
    if not any_layout and reason:
        raise reason
    if not cases:
        raise InputError(
            f"global_batch {request.global_batch} cannot be split over {request.gpus} GPUs with these choices."
        )
    return cases


def _simplicity(option: dict[str, Any]) -> tuple[int, ...]:
    extras = (RECOMPUTES.index(option["recompute"]), option["pp"], option["tp"], SHARDINGS.index(option["sharding"]))
    return *extras, -option["micro_batch"]


def plan_training(context: Context, request: TrainingRequest) -> Plan:
    cases = _cases(context, request)
    architecture, gpu = resolve(context, cases[0])
    costs = training_costs(context.export.sections, gpu)
    peaks = [sum(peak_memory_bytes(architecture, case, costs).values()) for case in cases]
    fitting = [case for case, peak in zip(cases, peaks, strict=True) if peak <= usable_bytes(gpu)]
    if not fitting:
        least = cases[int(np.argmin(peaks))]
        raise DoesNotFitError(
            f"none of {len(cases):,} configurations fits: memory binds. Nearest miss: tp {least.tp}, pp {least.pp},"
            f" sharding {least.sharding}, recompute {least.recompute} and micro-batch {least.micro_batch} need"
            f" {min(peaks) / 1e9:,.1f} GB per GPU, and {gpu.name} has {usable_bytes(gpu) / 1e9:,.1f} GB to use."
        )
    estimates = [estimate_training(context, case) for case in progress(fitting, len(fitting), "Searching")]
    options = [{**estimate.inputs, **flat_result(estimate)} for estimate in estimates]
    speed, memory = (np.array([option[name] for option in options]) for name in ("tokens_per_s", "peak_memory_gb"))
    tiers = np.floor(np.log(speed.max() / speed) / math.log1p(_TIE))
    order = sorted(range(len(options)), key=lambda row: (tiers[row], _simplicity(options[row])))
    return Plan(
        inputs=asdict(request) | {"model": architecture.name, "gpu": gpu.name},
        best=tuple(options[row] for row in order[: request.top]),
        frontier=tuple(options[row] for row in pareto_rows(-memory, speed)),
        searched=len(cases),
        qualified=len(fitting),
        notes=estimates[order[0]].notes,
    )
