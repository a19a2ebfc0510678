"""How many times better than a sure training configuration an untried or tight one must look, to rank above it."""

from __future__ import annotations

import math

from opcost.plan.training.request import TrainingRequest
from opcost.training.costs import TrainingCosts
from opcost.training.fit import Placed
from opcost.training.setup import Setup


def _is_untried(request: TrainingRequest, setup: Setup) -> bool:
    """Whether the search, not the user, chose to divide the job in a way that no measured run of the stack does."""
    case = setup.case
    ways = {name for name in ("tp", "pp", "cp", "ep") if getattr(case, name) > 1 and name not in request.given}
    if case.sharding in ("zero1", "zero2") and "sharding" not in request.given:
        ways.add(case.sharding)
    return not ways <= set(setup.stack.measured_ways)


def training_margin(request: TrainingRequest, placed: Placed, costs: TrainingCosts) -> float:
    """An untried way counts at the slow end of a step's range. Tight memory counts by how far its range overflows."""
    setup = placed.setup
    high_bytes = placed.device_bytes(placed.peak.total * math.exp(costs.memory_log_width(setup)))
    overflow = max(1.0, high_bytes / setup.gpu.memory_bytes)
    return overflow * (math.exp(costs.time_width) if _is_untried(request, setup) else 1.0)
