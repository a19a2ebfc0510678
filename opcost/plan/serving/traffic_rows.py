"""What a simulated search settled on, as rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opcost.engines.interface import Role
from opcost.engines.launching import Settings
from opcost.plan.result import Row
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.designs import Design, Ladders, Rung
from opcost.plan.serving.options import Option, Pool
from opcost.plan.serving.request import LAYOUT_NAMES, ServingRequest
from opcost.plan.serving.sizing import Sized
from opcost.plan.serving.space import Choice
from opcost.plan.serving.trials import Trials, strain_of, worse_end
from opcost.serving.description import deployment_inputs
from opcost.serving.simulate.result import Simulation

# The frontier also shows the winner with its load a replica changed by these factors.
_FRONTIER_LOADS = (0.7, 1.3)
_OPPOSITE_ENDS = {"": "", "_low": "_high", "_high": "_low"}


@dataclass(frozen=True)
class Reporter:
    request: ServingRequest
    demand: Demand
    trials: Trials
    ladders: Ladders

    def settings_row(self, design: Design, rung: Rung) -> dict[str, Any]:
        row: dict[str, Any] = {"mode": "disaggregated" if design.prefill else "aggregated"}
        row |= deployment_inputs(design.choice.placement)
        row |= {"replicas": rung.replicas, "total_gpus": rung.total_gpus}
        row |= {"token_budget": design.token_budget, "max_seqs": design.max_seqs}
        if design.prefill:
            row |= {"decode_workers": rung.replicas, "prefill_workers": rung.prefill_workers}
            row |= {f"prefill_{name}": getattr(design.prefill.case, name) for name in LAYOUT_NAMES}
            row |= {"prefill_token_budget": design.prefill.token_budget, "prefill_max_seqs": design.prefill_max_seqs}
        return row | {"simulated": True, "margin": design.doubt - 1}

    def _meets_limits(self, row: Row) -> bool:
        """Floors are judged on the sustained rates of the whole fleet, which the run's own verdict does not know."""
        is_pessimistic = self.request.pessimistic
        values = ((each, worse_end(each, row) if is_pessimistic else row[each.metric]) for each in self.request.limits)
        return row["serves_all"] and all(strain_of(limit, value) <= 1 for limit, value in values)

    def row(self, design: Design, rung: Rung, *, in_full: bool = False) -> tuple[dict[str, Any], Simulation | None]:
        """A trace's row is always of the whole trace, and a pessimistic one has the ranges of `simulate`."""
        simulation = None
        if in_full or self.request.trace or self.request.pessimistic:
            row, simulation = self.trials.in_full(design, rung)
        else:
            row = self.trials.in_brief(design, rung)
        row |= self.settings_row(design, rung)
        in_flight = row["requests_per_s"] * row["request_latency_ms"] / 1000
        row["concurrency"] = design.clients or max(round(in_flight / rung.replicas), 1)
        if design.prefill:
            row["decode_batch"] = row["concurrency"]
            row["prefill_batch"] = max(int(design.prefill.token_budget // self.demand.input_len), 1)
        if self.demand.trace:
            row |= {"request_rate": self.demand.trace.rate_per_s, "peak_request_rate": rung.rate_per_s}
        elif self.trials.is_paced(design):
            row["request_rate"] = rung.rate_per_s
        price = design.choice.gpu_price
        for end, opposite in _OPPOSITE_ENDS.items():
            gap_ms = row[f"tpot_ms{opposite}"] or row[f"ttft_ms{opposite}"]
            row[f"tokens_per_s_per_user{end}"] = 1000 / gap_ms
            if price:
                row["cost_per_hour"] = price * rung.total_gpus
                tokens_per_hour = 3600 * row[f"output_tokens_per_s{opposite}"]
                row[f"cost_per_million_tokens{end}"] = 1e6 * row["cost_per_hour"] / tokens_per_hour
        row["meets_limits"] = self._meets_limits(row)
        del row["serves_all"]
        return self.settings_row(design, rung) | row, simulation

    def _pool(self, design: Design, choice: Choice, role: Role, count: int) -> Pool:
        request = self.request
        settings = Settings(
            placement=choice.placement,
            role=role,
            token_budget=choice.token_budget if role == "prefill" else design.token_budget,
            max_seqs=(role == "prefill" and design.prefill_max_seqs) or design.max_seqs,
            memory_fraction=request.memory_fraction,
            prefix_cache=request.prefix_cache,
            draft_method=request.draft_method,
            draft_tokens=request.draft_tokens,
        )
        return Pool(settings, count)

    def option(self, sized: Sized, row: dict[str, Any], notes: Sequence[str] = ()) -> Option:
        design = sized.design
        rung = sized.rung
        pools = [self._pool(design, design.choice, "decode" if design.prefill else "replica", rung.replicas)]
        if design.prefill:
            pools.insert(0, self._pool(design, design.prefill, "prefill", rung.prefill_workers))
        score = rung.score
        standing = sized.standing
        if not self.trials.is_paced(design):  # the rung's rate was only a guess
            score = self.ladders.rung(design, rung.replicas, 0, row["requests_per_s"]).score
            standing = score * design.doubt
        return Option(
            row=row, pools=tuple(pools), score=score, standing=standing, tie_break=sized.tie_break, notes=notes
        )

    def neighbours(self, winner: Sized) -> list[Row]:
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
        others = [each for each in rungs - {rung} if each.total_gpus <= self.request.max_gpus]
        return [self.row(design, each)[0] for each in sorted(others, key=lambda each: each.score)]
