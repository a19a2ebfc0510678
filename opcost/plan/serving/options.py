"""What both searches find, and how their findings are ranked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from opcost.engines.placement import Placement
from opcost.plan.frontier import pareto_rows
from opcost.plan.result import Row
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.fleet_parts import Size
from opcost.plan.serving.rows import PlanRow
from opcost.serving.workloads.periods import Period


@dataclass(frozen=True, kw_only=True)
class Option:
    """A row with its place in the ranking."""

    row: PlanRow
    # The ranking figure, turned so that less is better; and the same after the margin for its doubt.
    score: float
    standing: float
    # Decides between equal standings; less is better.
    tie_break: tuple[float, ...]
    notes: Sequence[str] = ()

    @property
    def order(self) -> tuple[float, float, tuple[float, ...]]:
        return self.standing, self.row.doubt, self.tie_break


@dataclass(frozen=True, kw_only=True)
class Findings:
    # Those that meet the limits, best first, one for each deployment and mode.
    ranked: Sequence[Option]
    frontier: Sequence[Row]
    throughput_curves: Sequence[Row]
    load_curve: Sequence[Row]
    reuse_options: Sequence[Row] = ()
    headroom: float
    # Where the load changes over the day.
    sizes_by_period: Sequence[tuple[Period, Size]]
    ranked_by: str
    searched: int
    qualified: int
    is_complete: bool
    # What the winner was sized for.
    demand: Demand
    notes: Sequence[str] = ()


def ranked(options: Iterable[Option]) -> list[Option]:
    """Best first. Each deployment and mode is listed once, or the list would be the winner at five loads."""
    best: dict[tuple[Placement, int], Option] = {}
    for option in sorted(options, key=lambda each: each.order):
        best.setdefault((option.row.replicas.deployment.placement, len(option.row.pools)), option)
    return list(best.values())


def frontier_of(rows: Sequence[Row]) -> list[Row]:
    """The rows that no other beats in both speed per user and cost, or without prices throughput per GPU."""
    speed = np.array([row["tokens_per_s_per_user"] for row in rows])
    economy = np.array([-row.get("cost_per_million_tokens", -row["tokens_per_s_per_gpu"]) for row in rows])
    return [rows[position] for position in pareto_rows(speed, economy)]


def curves_of(rows: Iterable[Row]) -> list[Row]:
    """For each GPU kind and mode, the rows that no other beats in both speed per user and throughput per GPU."""
    lines: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        lines[row["gpu"], row["mode"]].append(row)
    curves = []
    for line in lines.values():
        speed, throughput = (np.array([row[f"tokens_per_s_per_{name}"] for row in line]) for name in ("user", "gpu"))
        curves += [line[position] for position in pareto_rows(speed, throughput)]
    return curves
