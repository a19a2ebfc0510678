"""The routers and host tiers that a search tries."""

from __future__ import annotations

import math

from opcost.engines.memory import GB, cache_layout
from opcost.plan.serving.choice import Choice
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.request import ServingRequest

_HOST_TIER_RATIO = 2
# A usual server of eight GPUs has 2 TB.
_MOST_HOST_GB_PER_GPU = 192


def _can_reuse(demand: Demand, choice: Choice) -> bool:
    return demand.has_reuse and choice.deployment.rules.prefix_cache


def routers_for(request: ServingRequest, demand: Demand, choice: Choice) -> tuple[str, ...]:
    """`choice` is the worker that gets the prompts."""
    if pinned := request.pinned("router"):
        return (pinned,)
    return ("cache-aware", "least-loaded") if _can_reuse(demand, choice) else ("least-loaded",)


def offloads_for(request: ServingRequest, demand: Demand, choice: Choice) -> tuple[float, ...]:
    """In GB, the most first. How engines offload windows and recurrent states, if they do, is not modelled."""
    if (pinned := request.pinned("offload_gb")) is not None:
        return (pinned,)
    cache = cache_layout(choice.deployment)
    if not _can_reuse(demand, choice) or cache.use.windows or cache.use.state_bytes:
        return (0.0,)
    return (float(choice.gpus * min(math.ceil(_HOST_TIER_RATIO * cache.pool_bytes / GB), _MOST_HOST_GB_PER_GPU)), 0.0)


def threshold_for(request: ServingRequest, demand: Demand, choice: Choice, router: str) -> float | None:
    is_tree = router == "cache-aware" and choice.deployment.engine.cache_aware_router == "prefix-tree"
    pinned: float | None = request.pinned("cache_threshold")
    return pinned or (demand.cache_threshold if is_tree else None)
