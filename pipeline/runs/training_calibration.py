"""What a calibration to a user's training runs fits: a few scales on the constants, and narrower ranges."""

from __future__ import annotations

from dataclasses import asdict, replace
from statistics import median
from typing import Any

import numpy as np

from opcost.context import Context
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.calibration_problems import Problem, blended_width
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.pipeline.runs.training_fitting import Mask, TrainingRuns, adjusted
from opcost.spec.cases import TrainingCase
from opcost.training.costs import CALIBRATIONS_SECTION, TrainingCosts, calibration_key, one_trainer, training_costs
from opcost.training.estimate import resolve_training

# Each scale with its plausible spread, in e-folds.
_TIME_SCALES = {
    "time_scale": 0.5,
    "attention_scale": 0.3,
    "optimizer_scale": 0.3,
    "communication_scale": 0.7,
    "launch_scale": 0.5,
    "adapter_scale": 0.5,
}
_MEMORY_SCALES = {"state_memory_scale": 0.2, "activation_memory_scale": 0.3}
_NOISE = 0.015


def training_scope(context: Context, case: TrainingCase) -> str:
    """The key under which this run's calibration is stored: its GPU and stack."""
    setup, _ = resolve_training(context, case)
    return calibration_key(setup.gpu, setup.case.stack)


def training_problem(context: Context, scope: str, runs: list[MeasuredRun]) -> Problem:
    """For runs of one scope. The result holds every constant, so that no later fit can change its meaning."""
    tokens_per_s, memory_gb = np.array([run.measured for run in runs]).T
    cases = [run.case for run in runs]
    gpu = context.gpu(cases[0].gpu)
    stack = scope.removeprefix(gpu.name).removeprefix("/") or None
    start = training_costs(context.export.sections, gpu, replace(cases[0], stack=stack))
    start = replace(start, **one_trainer(median(case.gpus for case in cases) >= start.framework_gpus))
    context = Context(context.export.with_sections(**{CALIBRATIONS_SECTION: {scope: asdict(start)}}))
    measured = TrainingRuns(context, cases, tokens_per_s, memory_gb)
    setup, _ = resolve_training(context, cases[0])

    def predict(costs: TrainingCosts, _wanted: Mask) -> Floats:
        every_run = np.ones(len(runs), dtype=bool)
        return np.column_stack([measured.times.tokens_per_s(costs), measured.memory_gb(costs, every_run)])

    def fit(used: Mask) -> TrainingCosts:
        timed = used & np.isfinite(tokens_per_s)
        sized = used & np.isfinite(memory_gb)
        costs = adjusted(start, _TIME_SCALES, lambda tried: measured.time_errors(tried, timed) / _NOISE)
        return adjusted(costs, _MEMORY_SCALES, lambda tried: measured.memory_errors(tried, sized) / _NOISE)

    def store(costs: TrainingCosts, log_errors: Floats) -> dict[str, Any]:
        narrowed = replace(
            costs,
            time_width=blended_width(start.time_width, log_errors[:, 0]),
            memory_width=blended_width(start.memory_log_width(setup), log_errors[:, 1]),
            unmeasured_memory_width=0.0,
            expert_parallel_width=0.0 if measured.expert_parallel.all() else start.expert_parallel_width,
        )
        return asdict(narrowed)

    return Problem(start, fit, predict, store)
