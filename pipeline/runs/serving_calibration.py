"""Fit one set of engine costs to a user's serving runs, each predicted by the estimator that suits its load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from opcost.context import Context
from opcost.errors import DoesNotFitError, InputError
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.calibration_problems import Mask, Problem, blended_width
from opcost.pipeline.runs.engine_fitting import NAMES, to_costs, to_vector
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.progress import progress
from opcost.serving.simulate import scenario
from opcost.serving.steady import batch as steady
from opcost.serving.steady.cycle import schedule
from opcost.serving.step.costs import EngineCosts, engine_profile
from opcost.spec.cases import ServingCase, SimulationCase

# How far each cost may plausibly lie from the predictor's, in e-folds. Scales of benchmark times stay close to 1.
_SPREAD = np.array([0.15 if name.endswith("_scale") else 1.0 for name in NAMES])
# Moving a cost by its spread is penalised like this log error of one run's TPOT.
_PULL = 0.02
# Of TPOT and TTFT. TPOT must not bend to suit a TTFT that depends on chance arrivals.
_WEIGHTS = np.array([1.0, 0.25])
# Log errors beyond these count for less and less. Near saturation, a queue multiplies a small error in a step's time.
_OUTLIER_ERRORS = np.array([0.3, 0.2])
# Slopes are taken over this many spreads: far enough that a simulation's chance events do not drown them.
_SLOPE_STEP = 0.2
# A run at a fixed rate shows its slopes as well in a shorter stretch, if that is this many latencies long.
_SLOPE_LATENCIES = 8
_MIN_SLOPE_REQUESTS = 200
# Where they need simulations, slopes are taken anew only once a cost has moved this many spreads.
_SLOPE_REACH = 1.0
_MAX_TRIALS = 12
_FIRST_MOVE = 2.5
_MIN_GAIN = 0.03
_TRIAL_SLOWDOWN = 1.1


class _Estimators:
    """Predicts (TPOT, TTFT) of runs under trial costs."""

    def __init__(self, context: Context, runs: Sequence[MeasuredRun]) -> None:
        self._context = context
        self._runs = runs = [_simulated_if_it_preempts(context, run) for run in runs]
        self._steady_rows = np.flatnonzero([isinstance(run.case, ServingCase) for run in runs])
        self.simulates = len(self._steady_rows) < len(runs)
        self._batch, _ = steady.prepare(context, [runs[int(row)].case for row in self._steady_rows])

    def _simulate(self, run: MeasuredRun, costs: EngineCosts, shortened: bool) -> tuple[float, float]:
        try:
            prepared = scenario.prepare(self._context, _shortened(run) if shortened else run.case, costs)
        except (InputError, DoesNotFitError) as error:
            raise _impossible(run, error) from error
        results = prepared.measure(prepared.run())
        return results["tpot_ms"] or math.nan, results["ttft_ms"]

    def predict(self, costs: EngineCosts, rows: Mask, *, shortened: bool = False) -> Floats:
        """Shape (runs, 2). Simulated runs outside `rows` are NaN."""
        predicted = np.full((len(self._runs), 2), np.nan)
        if self._batch is not None:
            cycle = schedule(self._batch.stack, self._batch.work, costs)
            predicted[self._steady_rows[self._batch.positions]] = np.column_stack([cycle.tpot_ms, cycle.ttft_ms])
        for row in np.setdiff1d(np.flatnonzero(rows), self._steady_rows):
            predicted[row] = self._simulate(self._runs[row], costs, shortened)
        return predicted

    def feedback(self, costs: EngineCosts) -> Floats:
        """How far each run's TPOT magnifies an error in step times. At a fixed rate, slow steps grow the batch."""
        feedback = np.ones(len(self._runs))
        for row in np.setdiff1d(np.arange(len(self._runs)), self._steady_rows):
            run = self._runs[row]
            usual = scenario.prepare(self._context, _shortened(run), costs)
            slowed = replace(usual, cluster=usual.cluster.with_time_scale(_TRIAL_SLOWDOWN))
            usual_ms, slowed_ms = (each.measure(each.run())["tpot_ms"] for each in (usual, slowed))
            if usual_ms:
                growth = math.log(slowed_ms / usual_ms) / math.log(_TRIAL_SLOWDOWN) - 1
                # A run that was slower than predicted was that much nearer to saturation.
                feedback[row] += max(growth, 0) * np.fmax(run.measured[0] / usual_ms, 1) ** 2
        return feedback


def _impossible(run: MeasuredRun, cause: Exception) -> InputError:
    return InputError(f"{run.place}: {cause} This run did happen, so check its flags.")


def _simulated_if_it_preempts(context: Context, run: MeasuredRun) -> MeasuredRun:
    if not isinstance(run.case, ServingCase):
        return run
    batch, failures = steady.prepare(context, [run.case])
    if batch is None:
        raise _impossible(run, failures[0])
    simulated = replace(run, case=SimulationCase.of(run.case, concurrency=run.case.clients))
    return simulated if batch.admission.may_preempt[0] else run


def _shortened(run: MeasuredRun) -> SimulationCase:
    case: SimulationCase = run.case
    tpot_ms, ttft_ms = np.nan_to_num(run.measured)
    if case.request_rate is None or case.request_rate == math.inf or case.lengths or not tpot_ms:
        return case
    in_flight = case.request_rate * (ttft_ms + tpot_ms * case.output_len) / 1000
    enough = max(_MIN_SLOPE_REQUESTS, math.ceil(_SLOPE_LATENCIES * in_flight))
    return replace(case, requests=min(case.request_count, enough))


class _Fit:
    """Least squares on log errors, with a pull towards the predictor's costs.

    A simulation is slow and not quite smooth, so slopes come from long steps on short runs, and each move is checked
    on the whole runs. To leave runs out, the last linear model is solved again without them.
    """

    def __init__(self, estimators: _Estimators, measured: Floats, start: EngineCosts) -> None:
        self._estimators = estimators
        self._measured = measured
        self._start = to_vector(start)
        self._all = np.ones(len(measured), dtype=bool)

    def _costs(self, shifts: Floats) -> EngineCosts:
        return to_costs(self._start + _SPREAD * shifts)

    def _errors(self, shifts: Floats, *, shortened: bool = False) -> Floats:
        predicted = self._estimators.predict(self._costs(shifts), self._all, shortened=shortened)
        return np.asarray(np.nan_to_num(np.log(predicted / self._measured)))

    def _slopes(self, shifts: Floats, matters: Mask) -> Floats:
        here = self._errors(shifts, shortened=True)
        slopes = np.zeros((*here.shape, len(NAMES)))
        for cost in np.flatnonzero(matters):
            moved = shifts + _SLOPE_STEP * np.eye(len(NAMES))[cost]
            slopes[:, :, cost] = (self._errors(moved, shortened=True) - here) / _SLOPE_STEP
        return slopes

    @cached_property
    def _solution(self) -> tuple[Floats, Floats, Floats]:
        """The shifts from the start, in spreads, with their weighted residuals and slopes. The pull comes last."""
        sloped_at = np.zeros(len(NAMES))
        slopes = self._slopes(sloped_at, np.ones(len(NAMES), dtype=bool))
        # Near saturation a run says little about step times, and much about whatever else limits that server.
        trust = _WEIGHTS / self._estimators.feedback(self._costs(sloped_at))[:, None] ** 2
        # The pull has no outliers.
        outlier_squares = np.concatenate([((trust * _OUTLIER_ERRORS) ** 2).ravel(), np.full(len(NAMES), 1e6)])
        trials = progress(range(_MAX_TRIALS), _MAX_TRIALS, "Fitting the engine's costs")

        def residuals(shifts: Floats) -> Floats:
            next(trials)
            return np.concatenate([(trust * self._errors(shifts)).ravel(), _PULL * shifts])

        def jacobian(shifts: Floats) -> Floats:
            nonlocal sloped_at, slopes
            if np.abs(shifts - sloped_at).max() > (_SLOPE_REACH if self._estimators.simulates else 0):
                sloped_at = shifts
                slopes = self._slopes(shifts, np.asarray(np.any(slopes != 0, axis=(0, 1))))
            return np.vstack([(trust[:, :, None] * slopes).reshape(-1, len(NAMES)), _PULL * np.eye(len(NAMES))])

        def cauchy(squares: Floats) -> Floats:
            ratios = squares / outlier_squares
            return np.stack([outlier_squares * np.log1p(ratios), 1 / (1 + ratios), 0 * ratios])

        found = least_squares(
            residuals, sloped_at, jacobian, loss=cauchy, ftol=_MIN_GAIN, x_scale=_FIRST_MOVE, max_nfev=_MAX_TRIALS
        )
        list(trials)
        return found.x, found.fun * np.sqrt(cauchy(found.fun**2)[1]), found.jac

    def costs(self, used: Mask) -> EngineCosts:
        shifts, residuals, slopes = self._solution
        if used.all():
            return self._costs(shifts)
        rows = np.concatenate([np.repeat(used, 2), np.ones(len(NAMES), dtype=bool)])
        return self._costs(shifts - np.linalg.lstsq(slopes[rows], residuals[rows])[0])


def serving_problem(context: Context, _scope: str, runs: list[MeasuredRun]) -> Problem:
    """For runs of one GPU and engine. Closed loops go through the closed form, and all others through the simulator."""
    estimators = _Estimators(context, runs)
    profile = engine_profile(context.export.sections, context.placement(runs[0].case).runtime)
    fit = _Fit(estimators, np.array([run.measured for run in runs]), profile.costs)

    def store(costs: EngineCosts, log_errors: Floats) -> dict[str, Any]:
        tpot_width = blended_width(float(np.mean(np.abs(profile.tpot_range))), log_errors[:, 0])
        ttft_width = blended_width(float(np.mean(np.abs(profile.ttft_range))), log_errors[:, 1])
        return {
            "costs": asdict(costs),
            "tpot_range": [-tpot_width, tpot_width],
            "ttft_range": [-ttft_width, ttft_width],
        }

    return Problem(profile.costs, fit.costs, estimators.predict, store)
