"""`opcost calibrate`: adjust a predictor's serving or training costs to a user's measured runs."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.batch import prepare
from opcost.estimate.context import Context
from opcost.estimate.engine_costs import calibration_key
from opcost.estimate.memory import GB
from opcost.estimate.runs import measured_columns, parse_cases, read_runs
from opcost.estimate.scheduling import schedule
from opcost.estimate.training import resolve, step_parts
from opcost.estimate.training_costs import TrainingCosts, training_costs
from opcost.estimate.training_memory import peak_memory_bytes
from opcost.features.files.tabular import find_files
from opcost.features.ops.declaration import Floats
from opcost.features.progress import progress
from opcost.models.export import Export
from opcost.pipeline.engine_fitting import Measurements, fit_costs, to_costs, to_vector

_RESULT_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx")
_METRICS = {"serving": ("tpot_ms", "ttft_ms"), "training": ("tokens_per_s", "peak_memory_gb")}
_MAX_FOLDS = 20
_UNIT_MISTAKE = 100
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
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    place: str
    case: Any
    measured: tuple[float, float]  # in the order of _METRICS; NaN where absent


@dataclass(frozen=True)
class Outcome:
    """Mean errors of one metric in percent. A single run cannot be left out, so `after` is then None."""

    scope: str
    metric: str
    runs: int
    before_pct: float
    after_pct: float | None


@dataclass(frozen=True)
class _Problem:
    """`fit` takes a mask of runs and gives parameters; `predict` takes those and gives shape (runs, metrics)."""

    start: Any
    fit: Callable[[Any], Any]
    predict: Callable[[Any], Floats]
    store: Callable[[Any, Floats], dict[str, Any]]


def read_measured_runs(paths: Sequence[Path], flags: Mapping[str, Any]) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = defaultdict(list)
    for path in find_files(paths, _RESULT_SUFFIXES)[0]:
        sheet, before = read_runs(path, flags), sum(map(len, runs.values()))
        for kind, metrics in _METRICS.items():
            columns = measured_columns(kind, sheet)
            values = np.column_stack([columns.get(name, np.full(len(sheet.cells), np.nan)) for name in metrics])
            if np.isnan(values).all():
                continue
            for row, case, pair in zip(
                sheet.cells.index, parse_cases(kind, sheet, flags, path.parent), values, strict=True
            ):
                if isinstance(case, InputError):
                    raise InputError(str(case) if str(path) in str(case) else f"{path}, row {row}: {case}")
                if np.isnan(pair).all():
                    _logger.warning("%s, row %s: skipped, since it has no measurement.", path, row)
                else:
                    runs[kind].append(Run(f"{path}, row {row}", case, (pair[0], pair[1])))
        if sum(map(len, runs.values())) == before:
            names = ", ".join(f"measured_{name}" for metrics in _METRICS.values() for name in metrics)
            raise InputError(f"{path}: it holds no measurements. Expected a column among {names}.")
    return runs


def _blended_width(prior: float, log_errors: Floats) -> float:
    errors = log_errors[np.isfinite(log_errors)]
    return round(
        float(np.sqrt((_PRIOR_RUNS * prior**2 + np.sum((1.645 * errors) ** 2)) / (_PRIOR_RUNS + len(errors)))), 4
    )


def _serving_problem(context: Context, runs: list[Run]) -> _Problem:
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

    return _Problem(start, fit, predict, store)


def _training_problem(context: Context, runs: list[Run]) -> _Problem:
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

    return _Problem(start, fit, predict, store)


def _calibrate_scope(scope: str, kind: str, runs: list[Run], problem: _Problem) -> tuple[dict[str, Any], list[Outcome]]:
    measured, before = np.array([run.measured for run in runs]), problem.predict(problem.start)
    # Queueing can stretch a TTFT any number of times; the other metrics cannot stray this far.
    for row in np.flatnonzero(np.abs(np.log(before[:, 0] / measured[:, 0])) > np.log(_UNIT_MISTAKE)):
        raise InputError(
            f"{runs[row].place}, column 'measured_{_METRICS[kind][0]}': {measured[row, 0]:g} against an estimate of"
            f" {before[row, 0]:.4g} looks like a unit mistake."
        )
    folds, after = np.arange(len(runs)) % _MAX_FOLDS, np.full_like(measured, np.nan)
    left_out = range(folds.max() + 1) if len(runs) > 1 else range(0)
    for fold in progress(left_out, len(left_out), "Leaving runs out"):
        after[folds == fold] = problem.predict(problem.fit(folds != fold))[folds == fold]
    outcomes = []
    for column, metric in enumerate(_METRICS[kind]):
        if (known := np.isfinite(measured[:, column])).any():
            old, new = (
                float(100 * np.abs(values[known, column] / measured[known, column] - 1).mean())
                for values in (before, after)
            )
            outcomes.append(Outcome(scope, metric, int(known.sum()), old, new if len(runs) > 1 else None))
    return problem.store(problem.fit(np.ones(len(runs), dtype=bool)), np.log(after / measured)), outcomes


def calibrate(context: Context, runs_by_kind: Mapping[str, list[Run]]) -> tuple[Export, list[Outcome]]:
    """Serving is calibrated per GPU and engine, training per GPU. Everything else in the predictor stays."""
    export, outcomes = context.export, []
    for kind, runs in runs_by_kind.items():
        scopes: dict[str, list[Run]] = defaultdict(list)
        for run in runs:
            try:
                serving = kind == "serving"
                scope = (
                    calibration_key(context.deployment(run.case).source)
                    if serving
                    else resolve(context, run.case)[1].name
                )
            except (InputError, DoesNotFitError) as error:
                raise InputError(f"{run.place}: {error}") from error
            scopes[scope].append(run)
            gpu = context.gpu(run.case.gpu)
            export = replace(export, gpus={gpu.name: gpu, **export.gpus})
        stored = dict(export.sections.get(f"{kind}_calibrations", {}))
        for scope, members in scopes.items():
            problem = (_serving_problem if kind == "serving" else _training_problem)(context, members)
            stored[scope], scope_outcomes = _calibrate_scope(scope, kind, members, problem)
            outcomes += scope_outcomes
        export = export.with_sections(**{f"{kind}_calibrations": stored})
    return export, outcomes
