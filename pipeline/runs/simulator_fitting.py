"""Fit the simulator's front end to measured traffic, and turn its errors into ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brute

from opcost.context import Context
from opcost.features.ops.declaration import Floats
from opcost.models.ranges import covering_quantile
from opcost.pipeline.runs.engine_fitting import excess_range
from opcost.serving.simulate.metrics import request_times
from opcost.serving.simulate.profile import LogRange, SimulatorProfile
from opcost.serving.simulate.ranges import StepDoubt, result_ranges, step_doubt, step_sensitivity
from opcost.serving.simulate.saturation import judge
from opcost.serving.simulate.scenario import Scenario, prepare
from opcost.spec.cases import SimulationCase

METRICS = ("tpot_ms", "tpot_p99_ms", "ttft_ms", "ttft_p99_ms")
_GRID_POINTS = 11
_ROBUST_SCALE = 0.1
# Moving a share by a half from its default costs as much as one run that is 10% off.
_PULL = 4 * np.log(2)
_LEAST_RUNS_FOR_RANGE = 10


@dataclass(frozen=True, kw_only=True)
class SimulatedRun:
    """A measured run, simulated once. In an open loop the front end delays nothing else, so it can be tried after."""

    source: str
    measured: Mapping[str, float]
    scenario: Scenario
    results: dict[str, float]
    engine_ttft_ms: Floats
    saturated: bool
    doubt: StepDoubt
    shifts: dict[str, LogRange]

    def predicted(self, profile: SimulatorProfile) -> dict[str, float]:
        scenario = self.scenario
        front_end_ms = profile.front_end_ms(scenario.profile.costs, scenario.traffic.input_len, scenario.case.seed)
        ttft_ms = self.engine_ttft_ms + front_end_ms
        return self.results | {"ttft_ms": float(ttft_ms.mean()), "ttft_p99_ms": float(np.percentile(ttft_ms, 99))}

    def scored(self, profile: SimulatorProfile) -> dict[str, float]:
        """Each metric's measurement, prediction and range, as columns."""
        predicted = self.predicted(profile)
        ranges = result_ranges(predicted, self.shifts, self.doubt, profile, saturated=self.saturated)
        row: dict[str, float] = {}
        for metric in METRICS:
            row |= {f"measured_{metric}": self.measured[metric], metric: predicted[metric]}
            row |= {f"{metric}_low": ranges[metric].low, f"{metric}_high": ranges[metric].high}
        return row


def simulate_run(context: Context, case: SimulationCase, source: str, measured: Mapping[str, float]) -> SimulatedRun:
    scenario = prepare(context, case)
    log = scenario.run()
    doubt = step_doubt(context, scenario, log)
    assert scenario.traffic.front_end_ms is not None
    return SimulatedRun(
        source=source,
        measured=measured,
        scenario=scenario,
        results=scenario.measure(log),
        engine_ttft_ms=request_times(log, scenario.traffic).ttft_ms - scenario.traffic.front_end_ms,
        saturated=judge(scenario, log).saturated,
        doubt=doubt,
        shifts=step_sensitivity(scenario, log, doubt),
    )


def fit_front_end(runs: Sequence[SimulatedRun]) -> SimulatorProfile:
    """A grid search under a Cauchy loss, since a run near saturation says little about the front end."""
    prior = SimulatorProfile()

    def profile_at(shares: Floats) -> SimulatorProfile:
        front_end_share, random_share = np.round(shares, 1).tolist()
        return replace(prior, front_end_share=front_end_share, random_share=random_share)

    def loss(shares: Floats) -> float:
        profile = profile_at(shares)
        errors = []
        for run in runs:
            predicted = run.predicted(profile)
            errors += [np.log(predicted[metric] / run.measured[metric]) for metric in ("ttft_ms", "ttft_p99_ms")]
        moved = np.sum((shares - [prior.front_end_share, prior.random_share]) ** 2)
        return float(np.nansum(np.log1p((np.array(errors) / _ROBUST_SCALE) ** 2)) + _PULL * moved)

    return profile_at(brute(loss, [(0, 1), (0, 1)], Ns=_GRID_POINTS, finish=None))


Predictions = Sequence[tuple[SimulatedRun, Mapping[str, float]]]


def _range(predictions: Predictions, metrics: Sequence[str], default: LogRange) -> LogRange:
    """The error that the doubt about step times does not explain. Few sources can widen a range, not narrow it."""
    if len(predictions) < _LEAST_RUNS_FOR_RANGE:
        return default
    rows = [(run.measured[name], results[name], *run.shifts[name]) for run, results in predictions for name in metrics]
    measured, predicted, falls, rises = np.array(rows).T
    low, high = excess_range(measured, predicted, np.where(measured > predicted, rises, -falls))
    return min(low, default[0]), max(high, default[1])


def _stall_ms(predictions: Predictions, profile: SimulatorProfile) -> float:
    """How far a measured p99 TTFT lies above its range without stalls, 19 times in 20."""
    if len(predictions) < _LEAST_RUNS_FOR_RANGE:
        return profile.stall_ms
    steady = replace(profile, stall_ms=0.0)
    above_ms = []
    for run, results in predictions:
        ranges = result_ranges(dict(results), run.shifts, run.doubt, steady, saturated=False)
        above_ms.append(run.measured["ttft_p99_ms"] - ranges["ttft_p99_ms"].high)
    return max(round(covering_quantile(np.nan_to_num(above_ms), 0.95), 1), profile.stall_ms)


def with_ranges(profile: SimulatorProfile, predictions: Predictions) -> SimulatorProfile:
    keeping_up = [(run, results) for run, results in predictions if not run.saturated]
    saturated = [(run, results) for run, results in predictions if run.saturated]
    return replace(
        profile,
        ttft_range=_range(keeping_up, ["ttft_ms"], profile.ttft_range),
        stall_ms=_stall_ms(keeping_up, profile),
        tpot_range=_range(keeping_up, ["tpot_ms"], profile.tpot_range),
        tpot_p99_range=_range(keeping_up, ["tpot_p99_ms"], profile.tpot_p99_range),
        saturated_range=_range(saturated, METRICS, profile.saturated_range),
    )
