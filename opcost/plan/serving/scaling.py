"""The fewest of the winner's workers that hold in each hour of a load that changes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from opcost.context import Context
from opcost.interruption import is_interrupted
from opcost.parallel import in_parallel
from opcost.plan.serving.demand import Demand, in_stretch
from opcost.plan.serving.designs import Design, Ladders
from opcost.plan.serving.fleet_parts import Size, sizes_within
from opcost.plan.serving.outcomes import KEEPS_UP
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow
from opcost.plan.serving.sizing import FRESH_SEEDS
from opcost.plan.serving.stretches import busiest_stretch
from opcost.plan.serving.trials import FULL, Trials
from opcost.progress import progress
from opcost.serving.workloads.periods import Period, hours_of
from opcost.serving.workloads.summary import shared_lens

# A floor on goodput is for the peak: an hour with fewer requests cannot reach it.
_OF_THE_PEAK = "goodput_per_s"


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """A small fleet absorbs bursts less well than its share of a large one, so each size is simulated."""

    context: Context
    request: ServingRequest
    demand: Demand
    design: Design
    winner: PlanRow
    # As the winner did, a size must hold at this many times its load.
    load_factor: float
    headroom: float

    @cached_property
    def _sizes(self) -> list[Size]:
        return sizes_within(self.winner)

    def _breaks(self, trials: Trials, size: Size, rate_per_s: float, ignored: Sequence[str] = ()) -> bool:
        if is_interrupted():
            return True
        rung = Ladders(self.request, self.demand).rung(self.design, size.replicas, size.prefill_workers, rate_per_s)
        seeds = (0,) if self.request.is_replay else (0, *FRESH_SEEDS)
        return any(
            strain > 1 and name not in (_OF_THE_PEAK, *ignored)
            for seed in seeds
            for name, strain in trials.outcome(self.design, rung, self.load_factor, FULL, seed).strains.items()
        )

    def _by_rate(self, rates: Sequence[float]) -> dict[float, Size]:
        """Each size takes the rates that are left, from the lowest up to the first that it cannot hold."""
        trials = Trials(self.context, self.request, self.demand)
        most_per_s = max(rates) * (1 + self.headroom) / self.load_factor
        left = sorted(set(rates) - {0})
        sizes = {0.0: self._sizes[0]}
        for size in progress(self._sizes[:-1], len(self._sizes) - 1, "Sizing the quieter hours"):
            held = [rate for rate in left if rate <= size.share * most_per_s]
            if held and size.replicas < FULL.most_replicas and self._breaks(trials, size, held[-1]):
                del held[bisect_left(held, True, key=partial(self._breaks, trials, size)) :]
            sizes |= dict.fromkeys(held, size)
            del left[: len(held)]
        return sizes | dict.fromkeys(left, self._sizes[-1])

    def _of_traced_hour(self, period: Period) -> Size:
        """Its busiest stretch is replayed. If that is all of it, any backlog shows, and its mean rate says nothing."""
        assert self.demand.trace is not None
        if len(period.rows) < 2 or len(self._sizes) == 1:
            return self._sizes[0]
        hour = self.demand.trace.stretch(period.rows)
        busiest = busiest_stretch(hour, shared_lens(hour))
        demand = in_stretch(self.demand, period.rows[busiest.start : busiest.stop])
        trials = Trials(self.context, self.request, demand)
        ignored = [KEEPS_UP] * (len(busiest) == len(hour))

        def holds(size: Size) -> bool:
            return not self._breaks(trials, size, demand.rate_per_s or 0, ignored)

        return self._sizes[bisect_left(self._sizes[:-1], True, key=holds)]

    def sizes_by_period(self) -> list[tuple[Period, Size]]:
        """The peak keeps the whole fleet, which held in longer runs than these."""
        if periods := self.request.daily_load:
            by_rate = self._by_rate([period.request_rate for period in periods])
            peak = self.request.base.request_rate
            return [
                (each, self._sizes[-1] if each.request_rate == peak else by_rate[each.request_rate]) for each in periods
            ]
        if not self.demand.trace:
            return []
        hours = hours_of(self.demand.trace)
        if len(hours) == 1:
            return [(hours[0], self._sizes[-1])]
        sizes = list(progress(in_parallel(self._of_traced_hour, hours), len(hours), "Sizing each hour of the trace"))
        return [
            (hour, self._sizes[-1] if size == max(sizes) else size) for hour, size in zip(hours, sizes, strict=True)
        ]
