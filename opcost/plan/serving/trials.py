"""Simulate one design at one size and load, and say whether it holds."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opcost.context import Context
from opcost.doubt import log_range
from opcost.engines.prefill_workers import layout_flags
from opcost.engines.refusals import NONE_SERVED
from opcost.errors import DoesNotFitError
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.designs import Design, Rung
from opcost.plan.serving.outcomes import BACKLOG, FITS, KEEPS_UP, Lessons, Outcome, strain_of, worse_end
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.trial_traffic import settled_scenario, share_of_stretch
from opcost.results import flat_result, range_ends
from opcost.serving.forward.traits import traits_of
from opcost.serving.simulate.bill import token_shares
from opcost.serving.simulate.ongoing import prepare_ongoing
from opcost.serving.simulate.parts import fewest_like, prefix_count_of_part, replicas_of_part
from opcost.serving.simulate.ranges import result_ranges, step_doubt, step_sensitivity
from opcost.serving.simulate.result import Simulation
from opcost.serving.simulate.run import run_case, summarise
from opcost.serving.simulate.saturation import (
    backlog_grows,
    capacity_per_s,
    judge,
    longest_backlog,
    session_strain,
    smallest_like,
)
from opcost.serving.simulate.scenario import Scenario, prepare
from opcost.serving.simulate.settling import Run, run_once
from opcost.spec.cases import SimulationCase
from opcost.spec.limits import RATE_METRICS, latency_of

# A part of a fleet is made small enough to settle within this many requests, if it can be.
_USUAL_REQUESTS = 12_000
_REQUEST_STEP = 100
# A limit that is exceeded this many times over needs no closer look.
_HOPELESS = 1.6
# Sessions that hold have been run about this many more times, to find their number.
_SESSION_RUNS = 2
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
LISTED = replace(FULL, least_requests=1500, rounds=6)
SKETCH = Scale(most_replicas=2, least_requests=700, rounds=7)
GLANCE = Scale(most_replicas=1, least_requests=300, rounds=6)
SINGLE = Scale(most_replicas=1, least_requests=400, rounds=3)


def _as_counted(simulation: Simulation) -> dict[str, Any]:
    """Until it has its rows, a search counts the input tokens of a model that pools as its output."""
    figures = flat_result(simulation)
    rates = {name: figures.pop(name) for name in list(figures) if name.startswith("input_tokens_per_s")}
    return figures | {name.replace("input", "output"): rate for name, rate in rates.items()}


class Trials:
    """`factor` multiplies a rung's load, and `seed` counts on from the user's."""

    def __init__(self, context: Context, request: ServingRequest, demand: Demand) -> None:
        self._context = context
        self._request = request
        self._demand = demand
        # Those that the search judges.
        self.limits = [
            limit
            for limit in request.limits
            if not limit.is_floor or (request.has_load and limit.metric in _FLOORS_OF_SIZE)
        ]
        self.lessons = Lessons()

    @contextmanager
    def apart(self) -> Iterator[Lessons]:
        """Keep what is learned meanwhile aside, so that it is the same in whichever process, and can be dropped."""
        known, new = self.lessons, Lessons()
        self.lessons = Lessons(
            ChainMap(new.outcomes, known.outcomes),
            ChainMap(new.refusals, known.refusals),
            ChainMap(new.capacities, known.capacities),
        )
        try:
            yield new
        finally:
            new.simulated_requests = self.lessons.simulated_requests
            self.lessons = known

    def is_paced(self, design: Design) -> bool:
        return self._request.has_load or not design.clients

    def _part(self, design: Design, rung: Rung, factor: float, scale: Scale) -> tuple[int, int]:
        """The replicas and the requests to simulate. Where the user set the requests, the full scale is exact."""
        ceiling = design.ceiling
        # Where more would run than the limits allow, the design fails long before it settles.
        running = min(ceiling.running_at(rung.rate_per_s * factor / rung.replicas), ceiling.most_running)
        if not self.is_paced(design):
            running = (design.clients or 1) * factor
        given = len(self._demand.stretch) or self._request.base.requests
        if given and (scale.most_replicas == FULL.most_replicas or rung.replicas <= scale.most_replicas):
            return rung.replicas, given
        fewest = min(rung.replicas, scale.most_replicas, max(int(_USUAL_REQUESTS / (scale.rounds * running)), 1))
        is_scattered = self._request.is_replay and self._demand.has_reuse
        fewest = max(fewest, FULL.most_replicas if is_scattered else fewest_like(self._request.base, design.router))
        replicas = replicas_of_part(fewest, rung.replicas, rung.prefill_workers)
        if given:
            return replicas, given if self._request.is_replay else -(-given * replicas // rung.replicas)
        wanted = _REQUEST_STEP * math.ceil(scale.rounds * running * replicas / _REQUEST_STEP)
        return replicas, min(max(wanted, scale.least_requests), scale.most_requests)

    def case(self, design: Design, rung: Rung, factor: float, scale: Scale, seed: int = 0) -> SimulationCase:
        request = self._request
        rate_per_s = rung.rate_per_s * factor
        replicas, requests = self._part(design, rung, factor, scale)
        choices: dict[str, Any] = dict(vars(design.choice.placement.spec))
        share = replicas / rung.replicas
        # Traffic that goes on has its warm-up behind it, and a trace's is its history.
        is_benchmark = request.base.requests and not request.is_replay
        choices["warmup_requests"] = min(int(share * request.base.warmup_requests), requests - 1) if is_benchmark else 0
        choices["requests"] = requests
        choices["prefix_count"] = prefix_count_of_part(request.base, design.router, share)
        if design.clients:
            choices["concurrency"] = max(round(design.clients * replicas * (1 if request.has_load else factor)), 1)
        if request.is_replay:
            choices["speed_up"] = request.base.speed_up * factor
        elif self.is_paced(design):
            choices["request_rate"] = max(rate_per_s * share, 1e-4)
        if design.prefill:
            choices["prefill_workers"] = replicas * rung.prefill_workers // rung.replicas
            choices |= layout_flags(design.prefill.placement.layout, design.choice.placement.layout)
            choices["prefill_gpu"] = request.pinned("prefill_gpu")
            choices["prefill_token_budget"] = design.prefill.token_budget
            choices["prefill_max_seqs"] = design.prefill_max_seqs
        return request.case(
            **choices,
            replicas=replicas,
            token_budget=design.token_budget,
            max_seqs=design.max_seqs,
            router=design.router,
            cache_threshold=design.cache_threshold,
            offload_gb=design.offload_gb,
            seed=(request.base.seed + seed) % 2**32,
        )

    def _sustained(
        self, results: Mapping[str, Any], design: Design, rung: Rung, case: SimulationCase
    ) -> dict[str, Any]:
        """A run's rates count its ramp and its drain. A deployment that keeps up serves just what it is offered."""
        fleet_share = case.replicas / rung.replicas
        offered = dict.fromkeys(RATE_METRICS, 1 / fleet_share) | {"tokens_per_s_per_gpu": 1.0}
        is_served = self.is_paced(design) and not results.get("saturated")
        rate_per_s = rung.rate_per_s
        counted_len = self._demand.counted_len
        if (trace := self._demand.trace) and case.requests is None:
            rate_per_s = trace.rate_per_s
            counted_len = float(trace.counted_len.mean()) + self._demand.image_tokens * trace.is_pooled
        if is_served:
            tokens = rate_per_s * counted_len / results["output_tokens_per_s"]
            offered = dict.fromkeys(RATE_METRICS, rate_per_s / results["requests_per_s"])
            offered["output_tokens_per_s"] = tokens
            offered["tokens_per_s_per_gpu"] = tokens * fleet_share
        scaled = dict(results)
        if "live_sessions" in results:
            scaled["live_sessions"] /= fleet_share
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
        self.lessons.simulated_requests += len(scenario.traffic)
        log = scenario.run()
        results = self._sustained(scenario.measure(log) | scenario.count(log), design, rung, scenario.case)
        strains = {limit.metric: strain_of(limit, results[limit.metric]) for limit in self.limits}
        if self._request.is_replay:
            backlog = longest_backlog(scenario, log)
            strains[BACKLOG] = backlog.wait_ms / backlog.allowed_ms
        outcome = Outcome(strains, results)
        if not (self.limits and outcome.holds and self._request.options.pessimistic):
            return outcome
        self.lessons.simulated_requests += len(scenario.traffic)
        run = Run(case=scenario.case, scenario=scenario, log=log, verdict=judge(scenario, log))
        results = self._sustained(_as_counted(summarise(self._context, run)), design, rung, scenario.case)
        strains |= {limit.metric: strain_of(limit, worse_end(limit, results)) for limit in self.limits}
        return Outcome(strains, results)

    def _use(self, design: Design, rung: Rung, scenario: Scenario, is_sketch: bool) -> float:
        """The load as a share of the most that the workers get through."""
        case = scenario.case
        slowing = 1.0
        if self._request.options.pessimistic:
            traits = traits_of(self._context.bank, scenario.engine.placement)
            slowing = math.exp(log_range(scenario.profile.widths["step"], traits)[1])
        if scenario.traffic.turns:
            self.lessons.simulated_requests += _SESSION_RUNS * len(scenario.traffic)
            return session_strain(scenario if slowing == 1 else self._scenario(rung, case, slowing))
        return scenario.traffic.rate_per_s * slowing / self._capacity_per_s(design, is_sketch, scenario)

    def _capacity_per_s(self, design: Design, is_sketch: bool, scenario: Scenario) -> float:
        """It depends on the lengths drawn, where they differ."""
        traffic = scenario.traffic
        part = smallest_like(scenario).cluster
        copies = scenario.case.replicas / part.replicas
        draw = (
            (scenario.case.seed, is_sketch)
            if traffic.prefixes or np.ptp(traffic.input_len) or np.ptp(traffic.output_len)
            else None
        )
        key = (design, part.replicas, part.prefill_workers, part.worker.time_scale, draw)
        if key not in self.lessons.capacities:
            self.lessons.capacities[key] = capacity_per_s(scenario) / copies
            self.lessons.simulated_requests += round(len(traffic) / copies)
        return copies * self.lessons.capacities[key]

    def refusal(self, design: Design, case: SimulationCase) -> str:
        """Why a design turns some of the requests away, if it does."""
        if design not in self.lessons.refusals:
            try:
                causes = prepare(self._context, case, traffic=self._demand.extremes).refusals
                self.lessons.refusals[design] = next((f"some requests are {cause}" for cause in causes), "")
            except DoesNotFitError as error:
                self.lessons.refusals[design] = str(error).replace(NONE_SERVED, "some requests are").rstrip(".")
        return self.lessons.refusals[design]

    def _is_hopeless(self, scenario: Scenario) -> bool:
        results = scenario.measure(scenario.run())
        latencies = (limit for limit in self.limits if latency_of(limit.metric))
        return any(strain_of(limit, results[limit.metric]) > _HOPELESS for limit in latencies)

    def _scenario(
        self, rung: Rung, case: SimulationCase, slowdown: float = 1.0, *, may_give_up: bool = False
    ) -> Scenario:
        if not (self._demand.trace or self._request.base.requests):
            is_hopeless = self._is_hopeless if may_give_up else None
            return settled_scenario(self._context, self._demand, case, slowdown, is_hopeless)
        pace = case.speed_up / self._request.base.speed_up
        traffic = share_of_stretch(self._demand, case.replicas, rung.replicas, pace) if self._demand.trace else None
        scenario = prepare(self._context, case, traffic=traffic)
        return replace(scenario, cluster=scenario.cluster.with_time_scale(slowdown))

    def _try(
        self,
        design: Design,
        rung: Rung,
        case: SimulationCase,
        *,
        is_thorough: bool = False,
        is_sketch: bool = False,
        slowdown: float = 1.0,
    ) -> Outcome:
        if cause := self.refusal(design, case):
            return Outcome({FITS: math.inf}, refusal=cause)
        scenario = self._scenario(rung, case, slowdown, may_give_up=not is_thorough)
        outcome = Outcome({})
        if self.limits or is_thorough or self._request.is_replay or not self.is_paced(design):
            outcome = self._run(design, rung, scenario)
        # A backlog shows in TTFT, so a sketch with a limit on it is spared the run that measures capacity.
        limits_ttft = any(latency_of(limit.metric) == "ttft" for limit in self.limits)
        shows_backlog = is_sketch and limits_ttft and not scenario.traffic.turns
        if self.is_paced(design) and (is_thorough or (outcome.holds and not shows_backlog)):
            outcome = replace(
                outcome, strains={**outcome.strains, KEEPS_UP: self._use(design, rung, scenario, is_sketch)}
            )
        return outcome

    def outcome(
        self, design: Design, rung: Rung, factor: float, scale: Scale, seed: int = 0, slowdown: float = 1.0
    ) -> Outcome:
        """As little is simulated as settles whether it holds. `slowdown` multiplies every step's time."""
        case = self.case(design, rung, factor, scale, seed)
        key = (case, rung, slowdown)
        if key not in self.lessons.outcomes:
            is_sketch = case != self.case(design, rung, factor, FULL, seed)
            self.lessons.outcomes[key] = self._try(design, rung, case, is_sketch=is_sketch, slowdown=slowdown)
        return self.lessons.outcomes[key]

    def thorough_outcome(self, design: Design, rung: Rung, factor: float, scale: Scale = FULL) -> Outcome:
        """With the results of a run, whether it holds or not."""
        case = self.case(design, rung, factor, scale)
        known = self.lessons.outcomes.get((case, rung, 1.0))
        return known if known and known.results else self._try(design, rung, case, is_thorough=True)

    def glance(self, design: Design, rung: Rung, factor: float) -> dict[str, Any] | None:
        """A short run's results at `factor` times the rung's load, unless a queue builds up in it."""
        case = self.case(design, rung, factor, GLANCE)
        if self.refusal(design, case):
            return None
        scenario = self._scenario(rung, case)
        log = scenario.run()
        if session_strain(scenario) > 1 or (not self._request.is_replay and backlog_grows(log, deviations=3, slack=3)):
            return None
        return self._sustained(scenario.measure(log), design, replace(rung, rate_per_s=factor * rung.rate_per_s), case)

    def _results(self, design: Design, rung: Rung, run: Run, results: Mapping[str, Any]) -> dict[str, Any]:
        refused = sum(run.scenario.refusals.values())
        return self._sustained(results, design, rung, run.case) | {
            "requests": len(run.scenario.traffic) + refused,
            "seed": run.case.seed,
            "simulated_replicas": run.scenario.case.replicas,
            "serves_all": not (run.verdict.falls_behind or run.rising or (refused and not self._demand.outgrown.count)),
            "token_shares": token_shares(run.scenario, run.log),
        }

    def in_full(self, design: Design, rung: Rung) -> tuple[dict[str, Any], Simulation]:
        """As `simulate` answers: on the whole trace, or until the load has settled."""
        case = self.case(design, rung, 1.0, FULL)
        base = self._request.base
        if self._demand.trace:
            whole = replace(case, requests=base.requests, warmup_requests=base.warmup_requests)
            run = replace(run_case(self._context, whole), case=replace(whole, requests=None))
        elif self.is_paced(design) and not base.requests:
            run = run_case(self._context, replace(case, requests=None))
        elif self._demand.has_sessions and not base.requests:
            run = run_once(prepare_ongoing(self._context, replace(case, requests=None)))
        else:
            run = run_case(self._context, case)
        simulation = summarise(self._context, run)
        return self._results(design, rung, run, _as_counted(simulation)), simulation

    def in_brief(self, design: Design, rung: Rung) -> dict[str, Any]:
        """Ranges take several more runs, so the effect of other step times is that on a short run of one replica."""
        case = self.case(design, rung, 1.0, LISTED)
        scenario = self._scenario(rung, case)
        verdict = judge(scenario, scenario.run(), partial(self._capacity_per_s, design, True))
        run = Run(case=scenario.case, scenario=scenario, log=scenario.run(), verdict=verdict)
        doubt = step_doubt(self._context, run.scenario, run.log)
        single = self._scenario(rung, self.case(design, rung, 1.0, SINGLE))
        shifts = step_sensitivity(single, single.run(), doubt)
        measured = run.scenario.measure(run.log)
        results: dict[str, Any] = measured | run.scenario.count(run.log)
        results |= range_ends(
            result_ranges(measured, shifts, doubt, run.scenario.profile, saturated=run.verdict.saturated)
        )
        results["basis"] = doubt.basis.label
        results["kv_cache_tokens"] = run.scenario.engine.kv_cache_tokens
        results["saturated"] = run.verdict.saturated
        return self._results(design, rung, run, results)
