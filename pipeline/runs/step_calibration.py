"""Learn from a deployment's measured steps by how much our own times are off, at each size of step."""

from __future__ import annotations

from dataclasses import asdict, replace
from itertools import product
from typing import Any

import numpy as np

from opcost.context import Context
from opcost.engines.corrections import step_key
from opcost.engines.step_correction import KV_KNOTS, TOKEN_KNOTS, StepCorrection
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.calibration_problems import Mask, Problem, blended_width
from opcost.pipeline.runs.estimators import Estimators
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.serving.step.costs import engine_profile
from opcost.spec.cases import EngineStepCase

# With fewer steps of a kind, all of them share one factor.
_ENOUGH_TO_BOOST = 12
# That factor is drawn toward 1 as by this many steps that bear it out.
_PRIOR_STEPS = 1
_UNCALIBRATED_WIDTH = 0.25
_TREES = 200
# Splits at random places smooth the correction between the sizes that were measured.
_BOOSTING = {
    "objective": "huber",
    "alpha": 0.03,
    "learning_rate": 0.15,
    "num_leaves": 4,
    "min_data_in_leaf": 2,
    "extra_trees": True,
}
_REPEATABLE = {"min_data_in_bin": 1, "num_threads": 1, "deterministic": True, "force_row_wise": True, "verbose": -1}


def step_scope(context: Context, case: EngineStepCase) -> str:
    return step_key(context.resolve(case).placement)


def _grid(sizes: Floats, log_ratios: Floats) -> list[list[float]]:
    """The trees' answers at every knot, so that a step is corrected by one look-up."""
    import lightgbm

    knots = np.log(np.array(list(product(TOKEN_KNOTS, KV_KNOTS)), dtype=float))
    count = len(log_ratios)
    level = float(np.median(log_ratios)) * count / (count + _PRIOR_STEPS) if count else 0.0
    values = np.full(len(knots), level)
    if count >= _ENOUGH_TO_BOOST:
        rows = lightgbm.Dataset(np.log(np.maximum(sizes, 1)), log_ratios - level)
        values += np.asarray(lightgbm.train(_BOOSTING | _REPEATABLE, rows, _TREES).predict(knots))
    grid: list[list[float]] = values.reshape(len(TOKEN_KNOTS), -1).round(3).tolist()
    return grid


def step_problem(context: Context, _scope: str, runs: list[MeasuredRun]) -> Problem:
    """For steps of one placement, whose earlier correction the context no longer has."""
    steps: list[EngineStepCase] = [run.case for run in runs]
    costs = engine_profile(context.export, context.placement(steps[0]).runtime).costs
    every_step = np.ones(len(steps), dtype=bool)
    estimators = Estimators(context, steps)
    own_ms = estimators.times_ms({estimators.groups[0]: costs}, every_step)[:, 0]
    log_ratios = np.log([run.measured[0] for run in runs] / own_ms)
    totals = np.array(
        [(each.prompt_tokens, each.decoding, each.cached_tokens + each.decode_kv_tokens) for each in steps]
    )
    sizes = np.column_stack([totals[:, 0] + totals[:, 1], totals[:, 2]])
    kinds = {"decode": totals[:, 0] == 0, "with_prompts": totals[:, 0] > 0}

    def fit(used: Mask) -> StepCorrection:
        grids = {kind: _grid(sizes[used & rows], log_ratios[used & rows]) for kind, rows in kinds.items()}
        return StepCorrection(**grids, log_width=0.0)

    def predict(correction: StepCorrection, _wanted: Mask) -> Floats:
        factors = [correction.factor(*each) for each in totals.tolist()]
        return np.column_stack([own_ms * factors, np.full(len(steps), np.nan)])

    def store(correction: StepCorrection, log_errors: Floats) -> dict[str, Any]:
        if all(rows.sum() >= _ENOUGH_TO_BOOST for rows in kinds.values()):
            correction = replace(correction, log_width=blended_width(_UNCALIBRATED_WIDTH, log_errors[:, 0]))
        return asdict(correction)

    return Problem(fit(~every_step), fit, predict, store)
