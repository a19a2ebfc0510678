"""How a trial stands against the limits, and what a search remembers of its trials."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from opcost.plan.serving.designs import Design, Rung
from opcost.spec.cases import SimulationCase
from opcost.spec.limits import Limit

KEEPS_UP = "keeps_up"
FITS = "fits"
# The longest wait in any stretch of a trace.
BACKLOG = "backlog"


@dataclass(frozen=True)
class Outcome:
    # By limited metric, `KEEPS_UP`, `BACKLOG` and `FITS`: the share of what is allowed that is used. Above 1 breaks.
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


@dataclass
class Lessons:
    """What trials have shown, and what that took."""

    outcomes: MutableMapping[tuple[SimulationCase, Rung, float], Outcome] = field(default_factory=dict)
    refusals: MutableMapping[Design, str] = field(default_factory=dict)
    capacities: MutableMapping[tuple[object, ...], float] = field(default_factory=dict)
    simulated_requests: int = 0

    def add(self, other: Lessons) -> None:
        self.outcomes.update(other.outcomes)
        self.refusals.update(other.refusals)
        self.capacities.update(other.capacities)
        self.simulated_requests += other.simulated_requests
