"""What both searches find, and how their findings are ranked."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcost.engines.launching import Settings
from opcost.engines.placement import Placement
from opcost.plan.frontier import pareto_rows
from opcost.plan.result import Row
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.request import LAYOUT_NAMES


@dataclass(frozen=True)
class Pool:
    """Equal workers of one role."""

    settings: Settings
    count: int


@dataclass(frozen=True, kw_only=True)
class Option:
    """One configuration. Its last pool is the one that decodes."""

    row: dict[str, Any]
    pools: tuple[Pool, ...]
    # The ranking figure, turned so that less is better; and the same after the margin for its doubt.
    score: float
    standing: float
    # Decides between equal standings; less is better.
    tie_break: tuple[float, ...]
    notes: Sequence[str] = ()

    @property
    def order(self) -> tuple[float, float, tuple[float, ...]]:
        return self.standing, self.row["margin"], self.tie_break


@dataclass(frozen=True, kw_only=True)
class Findings:
    # Those that meet the limits, best first, one for each deployment and mode.
    ranked: Sequence[Option]
    frontier: Sequence[Row]
    load_curve: Sequence[Row]
    headroom: float
    ranked_by: str
    searched: int
    qualified: int
    # What the winner was sized for.
    demand: Demand
    notes: Sequence[str] = ()


def ranked(options: Iterable[Option]) -> list[Option]:
    """Best first. Each deployment and mode is listed once, or the list would be the winner at five loads."""
    best: dict[tuple[Placement, int], Option] = {}
    for option in sorted(options, key=lambda each: each.order):
        best.setdefault((option.pools[-1].settings.placement, len(option.pools)), option)
    return list(best.values())


def frontier_of(rows: Sequence[Row]) -> list[Row]:
    """The rows that no other beats in both speed per user and cost, or without prices throughput per GPU."""
    speed = np.array([row["tokens_per_s_per_user"] for row in rows])
    economy = np.array([-row.get("cost_per_million_tokens", -row["tokens_per_s_per_gpu"]) for row in rows])
    return [rows[position] for position in pareto_rows(speed, economy)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_ways(row: Row, prefix: str = "") -> str:
    sizes = {name.replace("_", "-"): row[prefix + name] for name in LAYOUT_NAMES}
    return ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "tp 1"


def _describe_pool(row: Row, count: int, noun: str, prefix: str = "") -> str:
    gpus = row[f"{prefix}tp"] * row[f"{prefix}pp"] * row[f"{prefix}attention_dp"]
    ways = f" ({describe_ways(row, prefix)})" if gpus > 1 else ""
    return f"{counted(count, noun)} of {counted(gpus, 'GPU')}{ways}"


def describe_workers(row: Row) -> str:
    """Such as `4 replicas of 2 GPUs (tp 2)`, or `3 prefill workers of 1 GPU and 1 decode worker of 1 GPU`."""
    if row["mode"] == "aggregated":
        return _describe_pool(row, row["replicas"], "replica")
    copies = 1 if row["simulated"] else row["replicas"]
    prefill = _describe_pool(row, copies * row["prefill_workers"], "prefill worker", "prefill_")
    return f"{prefill} and {_describe_pool(row, copies * row['decode_workers'], 'decode worker')}"


def describe(row: Row) -> str:
    return f"{row['engine']} with {describe_workers(row)} on {row['total_gpus']:,} x {row['gpu']}"
