"""What a simulated search settled on, as rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opcost.money import inverse_of
from opcost.plan.result import Row
from opcost.plan.serving.choice import Choice
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.designs import Design, Ladders, Rung, ways_to_reuse
from opcost.plan.serving.options import Option
from opcost.plan.serving.outcomes import strain_of, worse_end
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow, Pool, describe_fleet
from opcost.plan.serving.sizing import Sized, Sizing
from opcost.plan.serving.trials import SKETCH, Trials
from opcost.serving.simulate.result import Simulation
from opcost.spec.deployment import SpeculationSpec
from opcost.spec.limits import latency_of

# The frontier also shows the winner with its load a replica changed by these factors.
_FRONTIER_LOADS = (0.7, 1.3)


def user_speed(results: Row) -> Row:
    """Where no request has a second token, all that count come with the first."""
    if results["tpot_ms"]:
        return inverse_of("tokens_per_s_per_user", 1000, "tpot_ms", results)
    tokens = results["output_tokens_per_s"] / results["requests_per_s"]
    return inverse_of("tokens_per_s_per_user", 1000 * tokens, "ttft_ms", results)


def unrun_row(request: ServingRequest, design: Design, rung: Rung) -> PlanRow:
    speculation = vars(SpeculationSpec.of(request.base))

    def pool(choice: Choice, token_budget: int, max_seqs: int | None, count: int) -> Pool:
        offload_gb = design.offload_gb if choice is (design.prefill or design.choice) else 0.0
        limits = {"token_budget": token_budget, "max_seqs": max_seqs, "offload_gb": offload_gb}
        return Pool(choice.deployment.started_with(**limits, **speculation), count, choice.gpu_price)

    prefill = design.prefill
    return PlanRow(
        replicas=pool(design.choice, design.token_budget, design.max_seqs, rung.replicas),
        prefill=pool(prefill, prefill.token_budget, design.prefill_max_seqs, rung.prefill_workers) if prefill else None,
        router=design.router,
        cache_threshold=design.cache_threshold,
        simulated=True,
        doubt=design.doubt,
    )


@dataclass(frozen=True)
class Reporter:
    request: ServingRequest
    demand: Demand
    trials: Trials
    ladders: Ladders

    def _meets_limits(self, row: Row) -> bool:
        """Floors are judged on the sustained rates of the whole fleet, which the run's own verdict does not know."""
        is_pessimistic = self.request.options.pessimistic
        values = ((each, worse_end(each, row) if is_pessimistic else row[each.metric]) for each in self.request.limits)
        return all(strain_of(limit, value) <= 1 for limit, value in values)

    def row(self, design: Design, rung: Rung, *, in_full: bool = False) -> tuple[PlanRow, Simulation | None]:
        """A trace's row is always of the whole trace, and a pessimistic one has the ranges of `simulate`."""
        simulation = None
        if in_full or self.request.is_replay or self.request.options.pessimistic:
            row, simulation = self.trials.in_full(design, rung)
        else:
            row = self.trials.in_brief(design, rung)
        if self.demand.trace:
            row |= {"request_rate": self.demand.trace.rate_per_s, "peak_request_rate": rung.rate_per_s}
        elif self.trials.is_paced(design):
            row["request_rate"] = rung.rate_per_s
        row |= user_speed(row)
        in_flight = row["requests_per_s"] * row["request_latency_ms"] / 1000
        meets_limits = row.pop("serves_all") and self._meets_limits(row)
        return replace(
            unrun_row(self.request, design, rung),
            token_shares=row.pop("token_shares"),
            results=row,
            meets_limits=meets_limits,
            in_flight=rung.replicas * (design.clients or max(round(in_flight / rung.replicas), 1)),
            has_clients=bool(design.clients),
        ), simulation

    def listed_row(self, design: Design, rung: Rung) -> PlanRow:
        return self.row(design, rung)[0]

    def option(self, sized: Sized, row: PlanRow, notes: Sequence[str] = ()) -> Option:
        design = sized.design
        rung = sized.rung
        score = rung.score
        standing = sized.standing
        if not self.trials.is_paced(design):  # the rung's rate was only a guess
            score = self.ladders.rung(design, rung.replicas, 0, row.results["requests_per_s"]).score
            standing = score * design.doubt
        return Option(row=row, score=score, standing=standing, tie_break=sized.tie_break, notes=notes)

    def describe(self, sized: Sized) -> str:
        return describe_fleet(unrun_row(self.request, sized.design, sized.rung).flat)

    def glance(self, design: Design, rung: Rung, factor: float) -> Row | None:
        if not (results := self.trials.glance(design, rung, factor)):
            return None
        is_met = all(limit.is_met(results[limit.metric]) for limit in self.request.limits if latency_of(limit.metric))
        return replace(
            unrun_row(self.request, design, rung), results={**results, **user_speed(results)}, meets_limits=is_met
        ).flat

    def neighbours(self, winner: Sized) -> list[Rung]:
        """What a smaller or larger fleet would do, or without a given load, a higher or lower one."""
        design = winner.design
        rung = winner.rung
        if not self.trials.is_paced(design):
            return []
        rungs = set()
        for factor in _FRONTIER_LOADS:
            if self.demand.rate_per_s:
                rounded = math.ceil if factor < 1 else math.floor
                replicas = max(rounded(rung.replicas / factor), 1)
                prefill_workers = max(rounded(rung.prefill_workers / factor), 1) if design.prefill else 0
                rungs.add(self.ladders.rung(design, replicas, prefill_workers, rung.rate_per_s))
            else:
                rate_per_s = float(f"{rung.rate_per_s * factor:.3g}")
                rungs.add(self.ladders.rung(design, rung.replicas, rung.prefill_workers, rate_per_s))
        return sorted(filter(self.ladders.allows, rungs - {rung}), key=lambda each: each.score)

    def reuse_options(self, sizing: Sizing, winner: Sized) -> list[Row]:
        """The winner's layout with each router and host tier, at the best size or load where it then holds."""
        ways = ways_to_reuse(self.request, self.demand, winner.design)
        rows: list[Row] = []
        for design in ways if len(ways) > 1 else ():
            is_winner = (design.router, design.offload_gb) == (winner.design.router, winner.design.offload_gb)
            rung = winner.rung if is_winner else sizing.best_rung_from(design, winner.rung.score)
            row = {"router": design.router, "offload_gb": design.offload_gb, "is_winner": is_winner}
            if rung:
                results = self.trials.thorough_outcome(design, rung, 1.0, SKETCH).results
                row |= {"total_gpus": rung.total_gpus, "requests_per_s": results["requests_per_s"]}
                row |= {"prefix_hit_rate": results["prefix_hit_rate"]}
            rows.append(row)
        return rows
