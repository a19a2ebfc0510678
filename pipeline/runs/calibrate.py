"""`opcost calibrate`: adjust a predictor's serving or training costs to a user's measured runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.context import Context
from opcost.estimate.engine.costs import calibration_key
from opcost.estimate.training.costs import CALIBRATIONS_SECTION
from opcost.features.progress import progress
from opcost.models.export import Export
from opcost.pipeline.runs.calibration_problems import Problem, serving_problem
from opcost.pipeline.runs.calibration_runs import CALIBRATED_METRICS, Run
from opcost.pipeline.runs.training_calibration import training_problem, training_scope

_MAX_FOLDS = 20
_UNIT_MISTAKE = 100


@dataclass(frozen=True)
class Outcome:
    """Mean errors of one metric in percent. A single run cannot be left out, so `after` is then None."""

    scope: str
    metric: str
    runs: int
    before_pct: float
    after_pct: float | None


def _calibrate_scope(scope: str, kind: str, runs: list[Run], problem: Problem) -> tuple[dict[str, Any], list[Outcome]]:
    measured, before = np.array([run.measured for run in runs]), problem.predict(problem.start)
    # Queueing can stretch a TTFT any number of times; the other metrics cannot stray this far.
    for row in np.flatnonzero(np.abs(np.log(before[:, 0] / measured[:, 0])) > np.log(_UNIT_MISTAKE)):
        raise InputError(
            f"{runs[row].place}, column 'measured_{CALIBRATED_METRICS[kind][0]}': {measured[row, 0]:g} against"
            f" an estimate of {before[row, 0]:.4g} looks like a unit mistake."
        )
    folds, after = np.arange(len(runs)) % _MAX_FOLDS, np.full_like(measured, np.nan)
    left_out = range(folds.max() + 1) if len(runs) > 1 else range(0)
    for fold in progress(left_out, len(left_out), "Leaving runs out"):
        after[folds == fold] = problem.predict(problem.fit(folds != fold))[folds == fold]
    outcomes = []
    for column, metric in enumerate(CALIBRATED_METRICS[kind]):
        if (known := np.isfinite(measured[:, column])).any():
            old, new = (
                float(100 * np.abs(values[known, column] / measured[known, column] - 1).mean())
                for values in (before, after)
            )
            outcomes.append(Outcome(scope, metric, int(known.sum()), old, new if len(runs) > 1 else None))
    return problem.store(problem.fit(np.ones(len(runs), dtype=bool)), np.log(after / measured)), outcomes


def calibrate(context: Context, runs_by_kind: Mapping[str, list[Run]]) -> tuple[Export, list[Outcome]]:
    """Serving is calibrated per GPU and engine, training per GPU and stack. Everything else in the predictor stays."""
    export, outcomes = context.export, []
    for kind, runs in runs_by_kind.items():
        scopes: dict[str, list[Run]] = defaultdict(list)
        for run in runs:
            try:
                serving = kind == "serving"
                scope = (
                    calibration_key(context.deployment(run.case).source)
                    if serving
                    else training_scope(context, run.case)
                )
            except (InputError, DoesNotFitError) as error:
                raise InputError(f"{run.place}: {error}") from error
            scopes[scope].append(run)
            gpu = context.gpu(run.case.gpu)
            export = replace(export, gpus={gpu.name: gpu, **export.gpus})
        section = "serving_calibrations" if kind == "serving" else CALIBRATIONS_SECTION
        stored = dict(export.sections.get(section, {}))
        for scope, members in scopes.items():
            problem = (serving_problem if kind == "serving" else training_problem)(context, members)
            stored[scope], scope_outcomes = _calibrate_scope(scope, kind, members, problem)
            outcomes += scope_outcomes
        export = export.with_sections(**{section: stored})
    return export, outcomes
