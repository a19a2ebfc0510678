"""Set a deployment's cache size from what its engine logged."""

from __future__ import annotations

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opcost.context import Context
from opcost.engines.corrections import cache_key
from opcost.engines.deployment import Deployment
from opcost.engines.memory import GB, CacheLayout, cache_layout, weight_bytes
from opcost.engines.placement import Placement
from opcost.errors import InputError
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.spec.deployment import EngineSpec, PlacementSpec

# Drivers and graphs move the pool by a few GB. Beyond this share of the GPU, a flag is likelier to be wrong.
_PLAUSIBLE_CORRECTION = 0.15
_ADVICE = "Check the GPU, tp, weights, kv_cache and memory fraction."


@dataclass(frozen=True)
class CacheOutcome:
    """Tokens for one DP attention rank, and GB on one GPU."""

    scope: str
    estimated_tokens: int
    logged_tokens: int
    correction_gb: float


def _layout(placement: Placement, run: MeasuredRun, correction_bytes: float) -> CacheLayout:
    corrected = replace(placement, pool_correction_bytes=correction_bytes)
    return cache_layout(Deployment(corrected, EngineSpec.of(run.case, kv_cache_tokens=None)))


def _correction_bytes(placement: Placement, run: MeasuredRun) -> int | None:
    """None if no GPU of this kind could hold the cache. A figure that was not logged is NaN, and compares as false."""
    tokens, pool_gb = run.measured
    memory_bytes = round(placement.gpu.memory_bytes)
    own = _layout(placement, run, 0)
    # With windows or state, releases count tokens in different ways, and bytes in one.
    by_tokens = tokens > 0 and not (pool_gb > 0 and (own.use.windows or own.use.state_bytes))

    def is_enough(correction_bytes: int) -> bool:
        layout = _layout(placement, run, correction_bytes)
        return layout.tokens >= tokens if by_tokens else layout.pool_bytes >= pool_gb * GB

    correction = bisect_left(range(-memory_bytes, memory_bytes), True, key=is_enough) - memory_bytes
    pool_bytes = _layout(placement, run, correction).pool_bytes
    if not is_enough(correction) or pool_bytes + weight_bytes(placement) > memory_bytes:
        return None
    return correction


def cache_scope(context: Context, case: PlacementSpec) -> str:
    return cache_key(context.resolve(PlacementSpec.of(case)).placement)


def calibrate_cache(context: Context, runs: Sequence[MeasuredRun]) -> tuple[dict[str, int], CacheOutcome, list[str]]:
    """For runs of one scope: the bytes that bring opcost's cache to the logged size, and the reasons to doubt them."""
    corrections = []
    doubts = []
    for run in runs:
        placement = context.placement(run.case)
        correction = _correction_bytes(placement, run)
        if correction is None:
            raise InputError(f"{run.place}: so large a KV cache cannot fit beside the weights. {_ADVICE}")
        if abs(correction) > _PLAUSIBLE_CORRECTION * placement.gpu.memory_bytes:
            gap_gb = abs(correction) / GB
            doubts.append(f"{run.place}: the logged KV cache is {gap_gb:.0f} GB a GPU from the estimate. {_ADVICE}")
        corrections.append(correction)
    correction = statistics.median_low(corrections)
    outcome = CacheOutcome(
        scope=f"{placement.architecture.name} on {placement.layout.gpus} x {placement.gpu.name}",
        estimated_tokens=_layout(placement, run, placement.pool_correction_bytes).tokens,
        logged_tokens=_layout(placement, run, correction).tokens,
        correction_gb=round(correction / GB, 3),
    )
    return {"pool_correction_bytes": correction}, outcome, doubts
