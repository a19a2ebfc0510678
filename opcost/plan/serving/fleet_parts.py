"""The parts of the winner's fleet that may be left running in a quieter hour."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow
from opcost.serving.workloads.periods import Period


class Size(NamedTuple):
    replicas: int
    prefill_workers: int
    # Of the whole fleet, in the pool where that is least.
    share: float


def sizes_within(winner: PlanRow) -> list[Size]:
    """From one worker of each role up to the whole fleet, with the roles in proportion."""
    replicas, prefill_workers = winner.replicas.count, winner.prefill.count if winner.prefill else 0
    shares = {Fraction(part, pool.count) for pool in winner.pools for part in range(1, pool.count + 1)}
    return [Size(math.ceil(each * replicas), math.ceil(each * prefill_workers), float(each)) for each in sorted(shares)]


def sizes_in_closed_form(request: ServingRequest, winner: PlanRow) -> list[tuple[Period, Size]]:
    """There, a part of the fleet serves just its share."""
    most_per_s = winner.results["requests_per_s_low" if request.options.pessimistic else "requests_per_s"]
    sizes = sizes_within(winner)
    return [
        (period, next((size for size in sizes if period.request_rate <= size.share * most_per_s), sizes[-1]))
        for period in request.daily_load
    ]
