"""What a calibration fits, and for serving, the engine's costs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from opcost.errors import InputError
from opcost.estimate.context import Context
from opcost.estimate.steady.batch import prepare
from opcost.estimate.steady.cycle import schedule
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.calibration_runs import Run
from opcost.pipeline.runs.engine_fitting import Measurements, fit_costs, to_costs, to_vector

_SERVING_PULL = 0.02
# With n runs, a range is this many runs' worth of the uncalibrated one and n of the runs' own errors.
_PRIOR_RUNS = 2


@dataclass(frozen=True)
class Problem:
    """`fit` takes a mask of runs and gives parameters; `predict` takes those and gives shape (runs, metrics)."""

    start: Any
    fit: Callable[[Any], Any]
    predict: Callable[[Any], Floats]
    store: Callable[[Any, Floats], dict[str, Any]]


def blended_width(prior: float, log_errors: Floats) -> float:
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
            blended_width(float(np.mean(np.abs(prior))), errors)
            for prior, errors in zip((profile.tpot_range, profile.ttft_range), log_errors.T, strict=True)
        )
        return {"costs": asdict(to_costs(vector)), "tpot_range": [-tpot, tpot], "ttft_range": [-ttft, ttft]}

    return Problem(start, fit, predict, store)
