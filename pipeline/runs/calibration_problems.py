"""What a calibration fits: engine costs for serving, and a few scales for training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from opcost.errors import InputError
from opcost.estimate.context import Context
from opcost.estimate.engine.memory import GB
from opcost.estimate.steady.batch import prepare
from opcost.estimate.steady.cycle import schedule
from opcost.estimate.training.costs import TrainingCosts, training_costs
from opcost.estimate.training.estimate import resolve, step_parts
from opcost.estimate.training.memory import peak_memory_bytes
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.calibration_runs import Run
from opcost.pipeline.runs.engine_fitting import Measurements, fit_costs, to_costs, to_vector

_SERVING_PULL = 0.02
# Each scale that a training calibration fits, with its plausible spread in e-folds.
_TRAINING_SCALES = {
    "time_scale": 0.5,
    "attention_scale": 0.3,
    "optimizer_scale": 0.3,
    "communication_scale": 0.7,
    "launch_scale": 0.5,
    "state_memory_scale": 0.2,
    "activation_memory_scale": 0.3,
}
_TRAINING_NOISE = 0.015
# With n runs, a range is this many runs' worth of the uncalibrated one and n of the runs' own errors.
_PRIOR_RUNS = 2


@dataclass(frozen=True)
class Problem:
    """`fit` takes a mask of runs and gives parameters; `predict` takes those and gives shape (runs, metrics)."""

    start: Any
    fit: Callable[[Any], Any]
    predict: Callable[[Any], Floats]
    store: Callable[[Any, Floats], dict[str, Any]]


def _blended_width(prior: float, log_errors: Floats) -> float:
    errors = log_errors[np.isfinite(log_errors)]
    return round(
        float(np.sqrt((_PRIOR_RUNS * prior**2 + np.sum((1.645 * errors) ** 2)) / (_PRIOR_RUNS + len(errors)))), 4
    )


def serving_problem(context: Context, runs: list[Run]) -> Problem:
    batch, failures = prepare(context, [run.case for run in runs])
    for position, failure in failures.items():
        raise InputError(f"{runs[position].place}: {failure} This run did happen, so check its flags.")
    assert batch is not None
    tpot_ms, ttft_ms = np.array([run.measured for run in runs])[batch.positions].T
    profile, order = batch.profiles[0], np.argsort(batch.positions)
    start, group = to_vector(profile.costs), np.zeros(len(runs), dtype=np.int64)

    def predict(vector: Floats) -> Floats:
        result = schedule(batch.stack, batch.work, to_costs(vector))
        return np.column_stack([result.tpot_ms, result.ttft_ms])[order]

    def fit(used: Any) -> Floats:
        measured = Measurements(ttft_ms, tpot_ms)
        return np.asarray(
            fit_costs(batch, measured, used[batch.positions], group, start, _SERVING_PULL, trusted=True)[0]
        )

    def store(vector: Floats, log_errors: Floats) -> dict[str, Any]:
        tpot, ttft = (
            _blended_width(float(np.mean(np.abs(prior))), errors)
            for prior, errors in zip((profile.tpot_range, profile.ttft_range), log_errors.T, strict=True)
        )
        return {"costs": asdict(to_costs(vector)), "tpot_range": [-tpot, tpot], "ttft_range": [-ttft, ttft]}

    return Problem(start, fit, predict, store)


def training_problem(context: Context, runs: list[Run]) -> Problem:
    cases, measured = [run.case for run in runs], np.array([run.measured for run in runs])
    resolved = [resolve(context, case) for case in cases]
    works = [context.training_pricer.work(*pair, case) for pair, case in zip(resolved, cases, strict=True)]
    start, spreads = training_costs(context.export.sections, resolved[0][1]), np.array(list(_TRAINING_SCALES.values()))

    def predict(costs: TrainingCosts) -> Floats:
        return np.array(
            [
                (
                    1000 * case.tokens_per_step / sum(step_parts(architecture, gpu, case, work, costs).values()),
                    sum(peak_memory_bytes(architecture, case, costs).values()) / GB,
                )
                for (architecture, gpu), case, work in zip(resolved, cases, works, strict=True)
            ]
        )

    def shifted(shifts: Floats) -> TrainingCosts:
        factors = zip(_TRAINING_SCALES, np.exp(shifts * spreads), strict=True)
        return replace(start, **{name: float(getattr(start, name) * factor) for name, factor in factors})

    def fit(used: Any) -> TrainingCosts:
        def residuals(shifts: Floats) -> Floats:
            errors = np.nan_to_num(np.log(predict(shifted(shifts)) / measured)[used]).ravel()
            return np.concatenate([errors / _TRAINING_NOISE, shifts])

        return shifted(least_squares(residuals, np.zeros(len(spreads))).x)

    def store(costs: TrainingCosts, log_errors: Floats) -> dict[str, Any]:
        time_width = _blended_width(start.time_width, log_errors[:, 0])
        return asdict(
            replace(costs, time_width=time_width, memory_width=_blended_width(start.memory_width, log_errors[:, 1]))
        )

    return Problem(start, fit, predict, store)
