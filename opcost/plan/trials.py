"""Simulate one design at one size and load, and say whether it holds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opcost.errors import DoesNotFitError
from opcost.estimate.context import Context
from opcost.estimate.results import flat_result
from opcost.plan.demand import Demand
from opcost.plan.designs import Design, Rung
from opcost.plan.request import LAYOUT_NAMES, ServingRequest
from opcost.simulate.case import SimulationCase
from opcost.simulate.log import Log
from opcost.simulate.metrics import duration_s
from opcost.simulate.profile import simulator_profile
from opcost.simulate.ranges import result_ranges, step_doubt, step_sensitivity
from opcost.simulate.run import simulate
from opcost.simulate.saturation import capacity_per_s, judge
from opcost.simulate.scenario import Scenario, prepare
from opcost.simulate.slo import RATE_METRICS, Limit, latency_of

KEEPS_UP = "keeps_up"
FITS = "fits"
# A part of a fleet is made small enough to settle within this many requests, if it can be.
_USUAL_REQUESTS = 12_000
_LEAST_KEPT = 0.94
_REQUEST_STEP = 100
# These floors are easier to meet with more replicas. The others are judged once the size is settled.
_FLOORS_OF_SIZE = ("goodput_per_s", "prefix_hit_rate")


@dataclass(frozen=True)
class Scale:
    """How much of a fleet is simulated, with its share of the load. A part absorbs bursts less well than the whole."""

    most_replicas: int
    least_requests: int
    most_requests: int = _USUAL_REQUESTS
    # A run lasts until the requests in flight have been replaced this often, so that it settles.
    rounds: int = 8


FULL = Scale(most_replicas=16, least_requests=2000, most_requests=40_000)
REPORTED = replace(FULL, rounds=12)
LISTED = replace(FULL, least_requests=1500, rounds=6)
SKETCH = Scale(most_replicas=2, least_requests=700, rounds=7)
SINGLE = Scale(most_replicas=1, least_requests=400, rounds=3)


@dataclass(frozen=True)
class Outcome:
    # By limited metric, `KEEPS_UP` and `FITS`: the share of what is allowed that is used. Above 1, it is broken.
    strains: Mapping[str, float]
    results: Mapping[str, float] = field(default_factory=dict)
    # Why requests were turned away.
    refusal: str = ""

    @property
    def strain(self) -> float:
        return max(self.strains.values(), default=0.0)

    @property
    def holds(self) -> bool:
        return self.strain <= 1


def strain_of(limit: Limit, value: float) -> float:
    used, allowed = (limit.value, value) if limit.is_floor else (value, limit.value)
    if allowed == 0:
        return 2.0 if used else 0.0
    return used / allowed


def worse_end(limit: Limit, row: Mapping[str, Any]) -> float:
    return float(row.get(f"{limit.metric}_{'low' if limit.is_floor else 'high'}", row[limit.metric]))


def _keeps_the_mix(rung: Rung, replicas: int) -> bool:
    """A part's share of the prefill workers is rounded down, which must not lose much."""
    share = replicas * rung.prefill_workers / rung.replicas
    return math.floor(share) >= _LEAST_KEPT * share


def _results(scenario: Scenario, log: Log) -> dict[str, float]:
    return scenario.measure(log) | {
        "completed": len(scenario.traffic),
        "refused": sum(scenario.refusals.values()),
        "preemptions": log.preemptions,
        "prefix_hit_rate": log.hit_tokens / float(scenario.traffic.input_len.sum()),
        "duration_s": duration_s(log),
    }


class Trials:
    """`factor` multiplies a rung's load, and `seed` counts on from the user's."""

    def __init__(self, context: Context, request: ServingRequest, demand: Demand) -> None:
        self._context = context
        self._request = request
        self._demand = demand
        self._limits = [
            limit
            for limit in request.limits
            if not limit.is_floor or (request.has_load and limit.metric in _FLOORS_OF_SIZE)
        ]
        self._outcomes: dict[tuple[SimulationCase, Rung], Outcome] = {}
        self._capacities: dict[tuple[Design, int, int], float] = {}
        self.simulated_requests = 0

    def is_paced(self, design: Design) -> bool:
        return self._request.has_load or not design.clients

    def _part(self, design: Design, rung: Rung, factor: float, scale: Scale) -> tuple[int, int]:
        """The replicas and the requests to simulate. Where the user set the requests, the full scale is exact."""
        ceiling = design.ceiling
        # Where more would run than the limits allow, the design fails long before it settles.
        running = min(ceiling.running_at(rung.rate_per_s * factor / rung.replicas), ceiling.most_running)
        if not self.is_paced(design):
            running = (design.clients or 1) * factor
        given = self._demand.trace_requests or self._request.requests
        if given and (scale.most_replicas == FULL.most_replicas or rung.replicas <= scale.most_replicas):
            return rung.replicas, given
        fewest = min(rung.replicas, scale.most_replicas, max(int(_USUAL_REQUESTS / (scale.rounds * running)), 1))
        replicas = next(count for count in range(fewest, rung.replicas + 1) if _keeps_the_mix(rung, count))
        if given:
            return replicas, given if self._request.trace else max(given * replicas // rung.replicas, 1)
        wanted = _REQUEST_STEP * math.ceil(scale.rounds * running * replicas / _REQUEST_STEP)
        return replicas, min(max(wanted, scale.least_requests), scale.most_requests)

    def case(self, design: Design, rung: Rung, factor: float, scale: Scale, seed: int = 0) -> SimulationCase:
        request = self._request
        rate_per_s = rung.rate_per_s * factor
        replicas, requests = self._part(design, rung, factor, scale)
        choices: dict[str, Any] = {name: getattr(design.choice.case, name) for name in ("gpu", "engine", *LAYOUT_NAMES)}
        choices["requests"] = requests
        if design.clients:
            choices["concurrency"] = max(round(design.clients * replicas * (1 if request.has_load else factor)), 1)
        if request.trace:
            choices["speed_up"] = (request.speed_up or 1.0) * factor
        elif self.is_paced(design):
            choices["request_rate"] = max(rate_per_s * (replicas / rung.replicas), 1e-4)
        if design.prefill:
            choices["prefill_workers"] = replicas * rung.prefill_workers // rung.replicas
            choices["prefill_tp"] = None if design.prefill is design.choice else design.prefill.case.tp
        return request.case(
            **choices,
            replicas=replicas,
            token_budget=design.token_budget,
            max_seqs=design.max_seqs,
            seed=((request.seed or 0) + seed) % 2**32,
        )

    def _sustained(
        self, results: Mapping[str, Any], design: Design, rung: Rung, case: SimulationCase
    ) -> dict[str, Any]:
        """A run's rates count its ramp and its drain. A deployment that keeps up serves just what it is offered."""
        fleet_share = case.replicas / rung.replicas
        offered = dict.fromkeys(RATE_METRICS, 1 / fleet_share) | {"tokens_per_s_per_gpu": 1.0}
        is_served = self.is_paced(design) and not results.get("saturated")
        if is_served:
            served = results["completed"] / (results["completed"] + results["refused"])
            rate_per_s = rung.rate_per_s * served
            tokens = rate_per_s * self._demand.output_len / results["output_tokens_per_s"]
            offered = dict.fromkeys(RATE_METRICS, rate_per_s / results["requests_per_s"])
            offered["output_tokens_per_s"] = tokens
            offered["tokens_per_s_per_gpu"] = tokens * fleet_share
        scaled = dict(results)
        for metric, scale in offered.items():
            for name in (metric, f"{metric}_low", f"{metric}_high"):
                if name in scaled:
                    scaled[name] *= scale
        if is_served:
            scaled["requests_per_s"] = rate_per_s
        if is_served and "goodput_per_s_high" in scaled:
            scaled |= {f"{metric}_high": scaled[metric] for metric in RATE_METRICS if metric != "goodput_per_s"}
            scaled["goodput_per_s_high"] = min(scaled["goodput_per_s_high"], rate_per_s)
        return scaled

    def _run(self, design: Design, rung: Rung, scenario: Scenario) -> Outcome:
        self.simulated_requests += len(scenario.traffic)
        results = self._sustained(_results(scenario, scenario.run()), design, rung, scenario.case)
        return Outcome({limit.metric: strain_of(limit, results[limit.metric]) for limit in self._limits}, results)

    def _at_worse_ends(self, design: Design, rung: Rung, case: SimulationCase) -> Outcome:
        results = self._sustained(flat_result(simulate(self._context, case)), design, rung, case)
        self.simulated_requests += 2 * case.request_count
        return Outcome({limit.metric: strain_of(limit, worse_end(limit, results)) for limit in self._limits}, results)

    def _use(self, design: Design, scenario: Scenario) -> float:
        """The load as a share of the most that the workers get through."""
        case = scenario.case
        copies = 1 if case.prefill_workers or case.concurrency else case.replicas
        key = (design, case.replicas // copies, case.prefill_workers)
        if key not in self._capacities:
            self._capacities[key] = capacity_per_s(scenario) / copies
            self.simulated_requests += len(scenario.traffic) // copies
        slowing = math.exp(scenario.profile.tpot_range[1]) if self._request.pessimistic else 1
        return scenario.traffic.rate_per_s * slowing / (copies * self._capacities[key])

    def _refusal(self, scenario: Scenario) -> str:
        """A request beyond the model's own limit counts against no deployment."""
        return next((cause for cause in scenario.refusals if "model's limit" not in cause), "")

    def _try(
        self, design: Design, rung: Rung, case: SimulationCase, *, is_thorough: bool, is_sketch: bool = False
    ) -> Outcome:
        try:
            scenario = prepare(self._context, case)
        except DoesNotFitError as error:
            return Outcome({FITS: math.inf}, refusal=str(error).rstrip("."))
        if cause := self._refusal(scenario):
            return Outcome({FITS: math.inf}, refusal=f"some requests are {cause}")
        is_thinned = case.trace and case.replicas < rung.replicas
        if is_thinned:
            rows = np.arange(0, len(scenario.traffic), rung.replicas / case.replicas).astype(np.int64)
            scenario = replace(scenario, traffic=scenario.traffic.take(rows))
        outcome = Outcome({})
        if self._limits or is_thorough or not self.is_paced(design):
            outcome = self._run(design, rung, scenario)
        if self._limits and outcome.holds and self._request.pessimistic:
            outcome = self._at_worse_ends(design, rung, case)
        # A backlog shows in TTFT, so a sketch with a limit on it is spared the run that measures capacity.
        shows_backlog = is_sketch and any(latency_of(limit.metric) == "ttft" for limit in self._limits)
        if self.is_paced(design) and (is_thorough or (outcome.holds and not shows_backlog)):
            outcome = replace(outcome, strains={**outcome.strains, KEEPS_UP: self._use(design, scenario)})
        return outcome

    def outcome(self, design: Design, rung: Rung, factor: float, scale: Scale, seed: int = 0) -> Outcome:
        """As little is simulated as settles whether it holds."""
        if self._request.trace and self._request.pessimistic:
            scale = FULL  # ranges come from a case, and no case describes a thinned trace
        case = self.case(design, rung, factor, scale, seed)
        if (case, rung) not in self._outcomes:
            is_sketch = case != self.case(design, rung, factor, FULL, seed)
            self._outcomes[case, rung] = self._try(design, rung, case, is_thorough=False, is_sketch=is_sketch)
        return self._outcomes[case, rung]

    def thorough_outcome(self, design: Design, rung: Rung, factor: float) -> Outcome:
        """With the results of a run, whether it holds or not."""
        case = self.case(design, rung, factor, FULL)
        known = self._outcomes.get((case, rung))
        return known if known and known.results else self._try(design, rung, case, is_thorough=True)

    def with_ranges(self, design: Design, rung: Rung, scale: Scale) -> tuple[dict[str, Any], Sequence[str]]:
        """Return the results, and the simulation's notes.

        Ranges take several more runs. The winner's, and any that limits are held to, are those of `simulate`.
        For the others, the effect of faster and slower steps is taken from a short run of one replica.
        """
        case = self.case(design, rung, 1.0, scale)
        if scale is not LISTED or case.trace:
            simulation = simulate(self._context, case)
            return self._sustained(flat_result(simulation), design, rung, case), simulation.notes
        scenario = prepare(self._context, case)
        log = scenario.run()
        doubt = step_doubt(self._context, scenario, log)
        single = prepare(self._context, self.case(design, rung, 1.0, SINGLE))
        shifts = step_sensitivity(single, single.run(), doubt)
        saturated = judge(scenario, log).saturated
        profile = simulator_profile(self._context.export.sections)
        ranges = result_ranges(scenario.measure(log), shifts, doubt, profile, saturated=saturated)
        results: dict[str, Any] = _results(scenario, log)
        for name, bounds in ranges.items():
            results |= {f"{name}_low": bounds.low, f"{name}_high": bounds.high}
        results["basis"] = doubt.basis.label
        results["kv_cache_tokens"] = scenario.engine.kv_cache_tokens
        results["saturated"] = saturated
        return self._sustained(results, design, rung, case), ()
