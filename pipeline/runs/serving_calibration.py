"""Fit one engine's costs to a user's serving runs, and narrow its ranges by how well they then predict them."""

from __future__ import annotations

from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from opcost.context import Context
from opcost.doubt import Widths, log_range
from opcost.errors import InputError
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.calibration_problems import Mask, Problem, blended_width
from opcost.pipeline.runs.engine_fitting import Belief, Slopes, fit_costs, take_slopes
from opcost.pipeline.runs.estimators import Case, Estimators
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.serving.steady import batch as steady
from opcost.serving.step.costs import EngineCosts, calibration_key, engine_profile
from opcost.spec.cases import ServingCase, SimulationCase

# One machine and one client may differ in any of these. Scales of benchmark times stay close to 1.
_TIMES = ("_ms", "prefill_scale", "decode_scale", "communication_scale")
_BELIEFS = {
    name: Belief(0.15 if name.endswith("_scale") else 1.0, together=0.25 * name.endswith(_TIMES))
    for name in (
        *("step_host_ms", "sequence_host_ms", "small_kernel_ms", "glue_kernel_ms", "rank_wait_ms", "sampling_factor"),
        *("eager_launch_ms", "compound_call_ms", "graph_piece_ms", "request_ms", "tokenize_ms_per_token"),
        *("prefill_scale", "decode_scale", "experts_scale", "communication_scale", "attention_scale"),
        *("polling_steps", "wave_share", "convoy_share", "clumping"),
    )
}
# The log errors of TPOT and TTFT between repeats of a run. TPOT must not bend to suit chance arrivals.
_NOISE = np.array([0.02, 0.08])
_OUTLIER_ERRORS = (0.3, 0.2)
# Slopes are taken anew, at most so often, while the costs move by more than this, in logs.
_MOST_ROUNDS = 3
_SLOPE_REACH = 0.7


def _for_calibration(context: Context, case: Case) -> Case:
    if (
        isinstance(case, ServingCase)
        and (batch := steady.prepare(context, [case])[0])
        and batch.admission.needs_simulator[0]
    ):
        return SimulationCase.of(case, concurrency=case.clients)
    return case


def _narrowed(widths: Widths, evidence: pd.DataFrame, log_errors: Floats, known: Widths | None = None) -> Widths:
    """Only the reasons for doubt that these runs have: a dense model says nothing of experts."""
    amounts = {reason: column.to_numpy() for reason, column in evidence.items()}
    settled = log_range(known, amounts) if known else (0.0, 0.0)
    own = np.mean(log_range(widths, amounts), axis=0)
    # With 1.645 standard deviations in a 90% range, this is the error that the settled part does not explain.
    left = np.sqrt(np.maximum(log_errors**2 - (np.mean(settled, axis=0) / 1.645) ** 2, 0))
    factor = blended_width(1.0, left / np.maximum(own, 1e-3))
    return {
        reason: [round(end * (factor if np.any(amounts.get(reason, 0)) else 1), 4) for end in ends]
        for reason, ends in widths.items()
    }


def serving_scope(context: Context, case: Case) -> str:
    placement = context.resolve(case).placement
    if not placement.is_plain_job:
        raise InputError("a run with images, pooling or adapters would bend the costs of plain steps. Leave it out.")
    return calibration_key(placement.runtime)


def serving_problem(context: Context, _scope: str, runs: list[MeasuredRun]) -> Problem:
    """For runs of one GPU and engine."""
    estimators = Estimators(context, [_for_calibration(context, run.case) for run in runs])
    for row, cause in estimators.failures.items():
        raise InputError(f"{runs[row].place}: {cause} This run did happen, so check its flags.")
    engine = str(estimators.groups[0])
    profile = engine_profile(context.export, context.placement(runs[0].case).runtime)
    start = {engine: profile.costs}
    measured_ms = np.array([run.measured for run in runs])
    every_run = np.ones(len(runs), dtype=bool)
    feedback = estimators.feedback(start, measured_ms[:, 0])
    # Near saturation a run says little about step times, and much about whatever else limits that server.
    weights = 1 / (_NOISE * feedback[:, None] ** 2) ** 2

    @cache
    def slopes() -> Slopes:
        at = start
        for _ in range(_MOST_ROUNDS):
            taken = take_slopes(estimators, at, _BELIEFS, every_run)
            fitted = fit_costs(taken, measured_ms, weights, _OUTLIER_ERRORS, start)
            moves = [(getattr(fitted[engine], name) or 1) / (getattr(at[engine], name) or 1) for name in _BELIEFS]
            if np.abs(np.log(moves)).max() < _SLOPE_REACH * (1 if estimators.simulates else 0.1):
                break
            at = fitted
        return taken

    def fit(used: Mask) -> EngineCosts:
        return fit_costs(slopes(), measured_ms, weights * used[:, None], _OUTLIER_ERRORS, start)[engine]

    def predict(costs: EngineCosts, wanted: Mask) -> Floats:
        return estimators.times_ms({engine: costs}, wanted)

    def store(costs: EngineCosts, log_errors: Floats) -> dict[str, Any]:
        answers = estimators.answers({engine: costs}, every_run)
        evidence = answers.evidence.sort_index().fillna(0)
        step = _narrowed(profile.widths["step"], evidence, log_errors[:, 0] / feedback)
        widths = {**profile.widths, "step": step}
        for name, kind in (("ttft", ServingCase), ("simulated_ttft", SimulationCase)):
            rows = np.array([isinstance(case, kind) for case in estimators.cases])
            if rows.any():
                widths[name] = _narrowed(widths[name], evidence[rows], (log_errors[:, 1] / feedback)[rows], step)
        rows = answers.results.sort_index().reindex(columns=["saturated"]).saturated.eq(True).to_numpy()
        if rows.any():
            widths["saturated"] = _narrowed(widths["saturated"], evidence[rows], log_errors[rows, 0])
        return {"costs": asdict(costs), "widths": widths}

    return Problem(profile.costs, fit, predict, store)
