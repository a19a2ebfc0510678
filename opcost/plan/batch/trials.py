"""One design's size, time and cost for a batch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from opcost.context import Context
from opcost.plan.batch.pace import Pace
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.designs import Design, Ladders, other_settings
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow
from opcost.plan.serving.traffic_rows import unrun_row
from opcost.plan.serving.trials import Trials
from opcost.results import Range
from opcost.serving.simulate.metrics import hit_rates
from opcost.serving.simulate.ranges import result_ranges, step_doubt, step_sensitivity
from opcost.spec.search import BatchSearch

# A run replaces the requests in flight this often, and has at least so many: in the search, and for what is shown.
_SKETCH = (6, 600)
_SETTLED = (12, 2000)
# What is shown draws enough lengths for their mean to have this standard error, within so many requests.
_LENGTH_ERROR = 0.01
_MOST_REQUESTS = 60_000
# Another budget or cap is chosen only if it gains more than a short run's error.
_LEAST_GAIN = 1.02


@dataclass(frozen=True, kw_only=True)
class Job:
    """A design at the smallest size that ends in time, or else at its largest."""

    design: Design
    replicas: int
    hours: float
    # Its hours as a share of the deadline. Above 1 it is late.
    lateness: float

    @property
    def cost(self) -> float:
        """Without prices, its GPU-hours."""
        return self.design.choice.cost * self.replicas * self.hours

    @property
    def standing(self) -> float:
        return self.cost * self.design.doubt

    @property
    def order(self) -> tuple[float, float]:
        return max(self.lateness, 1), self.standing


@dataclass(frozen=True)
class Settled:
    job: Job
    pace: Pace
    # Of the hours, as factors.
    hours_range: Range
    basis: str


@dataclass(frozen=True)
class BatchTrials:
    context: Context
    search: BatchSearch
    request: ServingRequest
    demand: Demand

    def counts(self, design: Design) -> range:
        """The numbers of replicas that it may have."""
        most = Ladders(self.request, self.demand).most_gpus(design) // design.choice.gpus
        if pinned := self.request.pinned("replicas"):
            return range(pinned, min(pinned, most) + 1)
        return range(1, min(most, self.search.requests) + 1)

    def _unrun(self, design: Design, replicas: int) -> PlanRow:
        return unrun_row(self.request, design, Ladders(self.request, self.demand).rung(design, replicas, 0, 1.0))

    def _pace(self, design: Design, rounds: int, least: int) -> Pace:
        running = min(design.ceiling.running[-1], design.max_seqs * design.choice.placement.layout.attention_dp)
        requests = min(max(math.ceil(rounds * running), least), _MOST_REQUESTS)
        return Pace(self.context, self.request.case(**self._unrun(design, 1).flags, requests=requests))

    def refusal(self, design: Design) -> str:
        return Trials(self.context, self.request, self.demand).refusal(design, self._pace(design, *_SKETCH).case)

    def _job(self, design: Design, pace: Pace, slowest: float, counts: range) -> Job:
        deadline_h = (self.search.deadline_h or math.inf) / (slowest if self.search.pessimistic else 1)
        replicas = (
            pace.fewest_replicas(self.search.requests, deadline_h, counts) if self.search.deadline_h else counts[0]
        )
        hours = pace.hours(self.search.requests, replicas)
        return Job(design=design, replicas=replicas, hours=hours, lateness=hours / deadline_h)

    def sketch(self, design: Design) -> Job | None:
        """None if it turns some requests away."""
        if self.refusal(design):
            return None
        pace = self._pace(design, *_SKETCH)
        slowest = _hours_range(self.context, pace)[0].high if self.search.pessimistic else 1.0
        return self._job(design, pace, slowest, self.counts(design))

    def tuned(self, job: Job) -> Job:
        """With the best of the other budgets and caps."""
        others = filter(None, map(self.sketch, other_settings(self.request, job.design)))
        best = min(others, key=lambda each: each.order, default=job)
        is_better = best.order[0] < job.order[0] or _LEAST_GAIN * best.standing < job.standing
        return best if is_better and best.order < job.order else job

    def settled(self, design: Design, counts: range | None = None) -> Settled:
        demand = self.demand
        spread = max(demand.input_len_std / demand.input_len, demand.output_len_std / demand.output_len)
        rounds, least = _SETTLED
        pace = self._pace(design, rounds, max(least, round((spread / _LENGTH_ERROR) ** 2)))
        hours_range, basis = _hours_range(self.context, pace)
        return Settled(
            self._job(design, pace, hours_range.high, counts or self.counts(design)), pace, hours_range, basis
        )

    def row(self, settled: Settled, replicas: int) -> PlanRow:
        """Its rates are those of the whole job, from its start to its last token."""
        design, requests = settled.job.design, self.search.requests
        gpus = replicas * design.choice.gpus
        hours = settled.pace.hours(requests, replicas)
        low, high = settled.hours_range.low, settled.hours_range.high
        results: dict[str, Any] = {"requests": requests}
        for end, longer, slower in (("", 1.0, 1.0), ("_low", low, high), ("_high", high, low)):
            amounts = {"hours": hours, "gpu_hours": hours * gpus}
            if design.choice.gpu_price:
                amounts["cost"] = hours * gpus * design.choice.gpu_price
            per_s = requests / hours / 3600
            tokens_per_s = per_s * self.demand.counted_len
            rates = {
                "requests_per_s": per_s,
                "output_tokens_per_s": tokens_per_s,
                "tokens_per_s_per_gpu": tokens_per_s / gpus,
            }
            results |= {name + end: amount * longer for name, amount in amounts.items()}
            results |= {name + end: rate / slower for name, rate in rates.items()}
        results |= {
            "prefix_hit_rate": hit_rates(settled.pace.scenario.run())["prefix_hit_rate"],
            "basis": settled.basis,
        }
        judged_h = results["hours_high" if self.search.pessimistic else "hours"]
        is_in_time = judged_h <= (self.search.deadline_h or math.inf)
        return replace(self._unrun(design, replicas), results=results, meets_limits=is_in_time)


def _hours_range(context: Context, pace: Pace) -> tuple[Range, str]:
    """As factors, which are those of a saturated engine's throughput; and what the times rest on."""
    scenario, log = pace.scenario, pace.scenario.run()
    doubt = step_doubt(context, scenario, log)
    results = scenario.measure(log)
    ranges = result_ranges(results, step_sensitivity(scenario, log, doubt), doubt, scenario.profile, saturated=True)
    rate, bounds = results["requests_per_s"], ranges["requests_per_s"]
    return Range(rate / bounds.high, rate / bounds.low), doubt.basis.label
