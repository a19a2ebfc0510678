"""Measured serving runs and steps, each predicted under trial costs by the estimator that suits it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from opcost.context import Context
from opcost.engines.resolve import deployment_key
from opcost.errors import DoesNotFitError, InputError
from opcost.features.ops.declaration import Floats
from opcost.models.catalog import Runtime
from opcost.serving.closed_loop import schedule_of
from opcost.serving.forward.curves import CurveStack
from opcost.serving.simulate import scenario
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.metrics import hit_rates
from opcost.serving.simulate.ranges import step_doubt
from opcost.serving.simulate.saturation import judge
from opcost.serving.steady import batch as steady
from opcost.serving.steady.case_arrays import Flags
from opcost.serving.steady.cycle import schedule
from opcost.serving.steady.estimate import cycle_sureness
from opcost.serving.step.costs import EngineCosts, cost_group
from opcost.serving.step.sureness import Steps, sureness
from opcost.serving.step.table import step_table
from opcost.serving.step.time import StepLoad, step_parts
from opcost.spec.cases import EngineStepCase, ServingCase, SimulationCase

Case = EngineStepCase | ServingCase | SimulationCase
# By group of costs.
Costs = Mapping[str, EngineCosts]
# A run at a fixed rate shows its slopes as well in a shorter stretch, if that is this many latencies long.
_SHORT_LATENCIES = 8
_LEAST_SHORT_REQUESTS = 200
_TRIAL_SLOWDOWN = 1.1
Result = TypeVar("Result")


def for_its_estimator(case: SimulationCase) -> ServingCase | SimulationCase:
    """A plain closed loop is what the closed form describes."""
    is_paced = case.request_rate is not None and (case.request_rate < math.inf or case.concurrency is None)
    is_varied = case.trace or case.lengths or case.output_len_std or case.prefix_len or case.turns > 1
    if is_paced or is_varied or case.warmup_requests or case.replicas > 1 or case.prefill_workers:
        return case
    return ServingCase.of(case)


def group_of(context: Context, gpu: str | Path, engine: str) -> str:
    return cost_group(context.export, Runtime(context.gpu(gpu), engine))


def _by_row(rows: list[int], evidence: Mapping[str, Floats]) -> dict[int, dict[str, float]]:
    amounts = np.column_stack(list(evidence.values())).tolist()
    return {row: dict(zip(evidence, each, strict=True)) for row, each in zip(rows, amounts, strict=True)}


def _measured(prepared: scenario.Scenario) -> dict[str, float]:
    return prepared.measure(prepared.run())


def _judged(prepared: scenario.Scenario) -> tuple[Log, dict[str, float]]:
    log = prepared.run()
    return log, prepared.measure(log) | hit_rates(log) | {"saturated": judge(prepared, log).saturated}


@dataclass(frozen=True)
class Answers:
    """`results` and `evidence` are by run. A step's time stands under `tpot_ms`."""

    results: pd.DataFrame
    evidence: pd.DataFrame
    simulated: dict[int, tuple[scenario.Scenario, Log]]

    def take(self, rows: Flags) -> Answers:
        simulated = {row: each for row, each in self.simulated.items() if rows[row]}
        return Answers(self.results[rows[self.results.index]], self.evidence[rows[self.evidence.index]], simulated)

    @staticmethod
    def join(parts: Sequence[Answers]) -> Answers:
        results = pd.concat([each.results for each in parts]).sort_index()
        evidence = pd.concat([each.evidence for each in parts]).sort_index().fillna(0)
        return Answers(results, evidence, {row: run for each in parts for row, run in each.simulated.items()})

    def times_ms(self, count: int) -> Floats:
        return self.results.reindex(index=range(count), columns=["tpot_ms", "ttft_ms"]).to_numpy(dtype=float)


class Estimators:
    """Runs are named by their place among the cases. Those in `failures` have no answer. `jobs` simulate at once."""

    def __init__(self, context: Context, cases: Sequence[Case], jobs: int = 1) -> None:
        self.jobs = jobs
        self.context = context
        self.cases = cases
        self.groups = np.array([group_of(context, case.gpu, case.engine) for case in cases])
        self.failures: dict[int, Exception] = {}
        self._steps: dict[object, list[int]] = defaultdict(list)
        self._short: dict[int, SimulationCase] = {}
        loops = {row: case for row, case in enumerate(cases) if isinstance(case, ServingCase)}
        self._batch, failures = steady.prepare(context, list(loops.values()))
        self._loops = np.array(list(loops), dtype=np.int64)
        self.failures |= {int(self._loops[place]): failure for place, failure in failures.items()}
        for row, case in enumerate(cases):
            try:
                if isinstance(case, EngineStepCase):
                    context.resolve(case)
                    self._steps[deployment_key(case), bool(case.prompts)].append(row)
                elif isinstance(case, SimulationCase):
                    self._short[row] = self._shortened(case)
            except (InputError, DoesNotFitError) as error:
                self.failures[row] = error

    @property
    def simulates(self) -> bool:
        return bool(self._short)

    def _simulate(self, play: Callable[[scenario.Scenario], Result], runs: Iterable[scenario.Scenario]) -> list[Result]:
        return list(Parallel(self.jobs)(map(delayed(play), runs)))

    def _shortened(self, case: SimulationCase) -> SimulationCase:
        is_whole = case.request_rate is None or case.request_rate == math.inf or case.lengths
        short = case if is_whole else replace(case, requests=min(case.request_count, _LEAST_SHORT_REQUESTS))
        prepared = scenario.prepare(self.context, short)
        if is_whole or case.request_rate is None:
            return case
        in_flight = case.request_rate * _measured(prepared)["request_latency_ms"] / 1000
        enough = max(_LEAST_SHORT_REQUESTS, math.ceil(_SHORT_LATENCIES * in_flight))
        return replace(case, requests=min(case.request_count, enough))

    def _loop_costs(self, costs: Costs) -> EngineCosts:
        assert self._batch is not None
        names, index = np.unique(self.groups[self._loops[self._batch.positions]], return_inverse=True)
        return EngineCosts(
            **{
                cost.name: np.array([getattr(costs[name], cost.name) for name in names])[index]
                for cost in fields(EngineCosts)
            }
        )

    def _steps_ms(self, rows: list[int], costs: Costs) -> Floats:
        deployment = self.context.resolve(self.cases[rows[0]])
        table = step_table(
            self.context.curve_cache, deployment.placement, costs[self.groups[rows[0]]], deployment.rules
        )
        steps = (case for row in rows if isinstance(case := self.cases[row], EngineStepCase))
        return np.array([table.step_ms(step.chunks, step.decoding, step.context_len) for step in steps])

    def times_ms(self, costs: Costs, wanted: Flags, *, in_short: bool = False) -> Floats:
        """TPOT and TTFT, of shape (runs, 2). What is slow to predict is NaN unless it is `wanted`."""
        times_ms = np.full((len(self.cases), 2), np.nan)
        if self._batch is not None:
            cycle = schedule(self._batch.stack, self._batch.work, self._loop_costs(costs))
            times_ms[self._loops[self._batch.positions]] = np.column_stack([cycle.tpot_ms, cycle.ttft_ms])
        for rows in self._steps.values():
            if wanted[rows].any():
                times_ms[rows, 0] = self._steps_ms(rows, costs)
        cases = {row: short if in_short else self.cases[row] for row, short in self._short.items() if wanted[row]}
        simulated = self._simulate(_measured, (self._prepared(case, costs) for case in cases.values()))
        for row, results in zip(cases, simulated, strict=True):
            times_ms[row] = results["tpot_ms"] or math.nan, results["ttft_ms"]
        return times_ms

    def _prepared(self, case: Case, costs: Costs) -> scenario.Scenario:
        assert isinstance(case, SimulationCase)
        return scenario.prepare(self.context, case, costs[group_of(self.context, case.gpu, case.engine)])

    def feedback(self, costs: Costs, measured_tpot_ms: Floats) -> Floats:
        """How far each run's TPOT magnifies an error in step times. At a fixed rate, slow steps grow the batch."""
        feedback = np.ones(len(self.cases))
        usual = [self._prepared(short, costs) for short in self._short.values()]
        slowed = [replace(each, cluster=each.cluster.with_time_scale(_TRIAL_SLOWDOWN)) for each in usual]
        tpots_ms = ([results["tpot_ms"] for results in self._simulate(_measured, runs)] for runs in (usual, slowed))
        for row, usual_ms, slowed_ms in zip(self._short, *tpots_ms, strict=True):
            if usual_ms:
                growth = math.log(slowed_ms / usual_ms) / math.log(_TRIAL_SLOWDOWN) - 1
                # A run that was slower than predicted was that much nearer to saturation.
                feedback[row] += max(growth, 0) * np.fmax(measured_tpot_ms[row] / usual_ms, 1) ** 2
        return feedback

    def _step_evidence(self, rows: list[int], costs: Costs) -> dict[int, dict[str, float]]:
        """For steps of one deployment that all have prompts, or that all have none."""
        steps = [case for row in rows if isinstance(case := self.cases[row], EngineStepCase)]
        deployment = self.context.resolve(steps[0])
        stack = CurveStack([self.context.curve_cache.curves(deployment.placement)], np.zeros(len(rows), dtype=np.int64))
        sizes = np.array([(each.decoding, each.context_len, each.prompt_tokens, each.prompts) for each in steps], float)
        load = StepLoad(decoding=sizes[:, 0], context_len=sizes[:, 1])
        if steps[0].prompts:
            load = replace(load, prompt_tokens=sizes[:, 2], prompt_len=sizes[:, 2] / sizes[:, 3])
        parts = step_parts(stack, load, costs[self.groups[rows[0]]], deployment.rules)
        evidence = sureness(stack, [Steps(count=np.ones(len(rows)), load=load, parts=parts)]).evidence
        return _by_row(rows, evidence | {"one_prefill": np.minimum(sizes[:, 3], 1)})

    def answers(self, costs: Costs, wanted: Flags) -> Answers:
        """The `wanted` runs as the commands would answer them, with the reasons to doubt each."""
        results: dict[int, dict[str, float]] = {}
        evidence: dict[int, dict[str, float]] = {}
        simulated = {}
        if (batch := self._batch) is not None and wanted[rows := self._loops[batch.positions]].any():
            cycle = schedule_of(
                self.context, batch, lambda at: self.cases[rows[at]], self._loop_costs(costs), wanted[rows]
            )
            reasons = _by_row(rows.tolist(), cycle_sureness(batch, cycle.cycle).evidence)
            for place in np.flatnonzero(wanted[rows]):
                results[rows[place]] = {"tpot_ms": cycle.tpot_ms[place], "ttft_ms": cycle.ttft_ms[place]}
                evidence[rows[place]] = reasons[rows[place]]
        for steps in self._steps.values():
            if steps := [row for row in steps if wanted[row]]:
                results |= {row: {"tpot_ms": ms} for row, ms in zip(steps, self._steps_ms(steps, costs), strict=True)}
                evidence |= self._step_evidence(steps, costs)
        prepared = {row: self._prepared(self.cases[row], costs) for row in self._short if wanted[row]}
        for row, (log, judged) in zip(prepared, self._simulate(_judged, prepared.values()), strict=True):
            simulated[row] = prepared[row], log
            results[row] = judged
            evidence[row] = step_doubt(self.context, prepared[row], log).evidence
        results_by_run, evidence_by_run = (
            pd.DataFrame(list(each.values()), index=np.array(list(each), dtype=np.int64))
            for each in (results, evidence)
        )
        return Answers(results_by_run, evidence_by_run, simulated)
