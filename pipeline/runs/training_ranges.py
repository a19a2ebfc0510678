"""Fit the training ranges to errors on models and sources that the constants never saw, as a user's will be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Floats
from opcost.models.ranges import COVERAGE
from opcost.pipeline.runs.training_fitting import Mask, TrainingRuns, source_weights
from opcost.training.costs import TrainingCosts
from opcost.training.step_time import unsure_share

WIDTHS = ("time_width", "communication_width", "expert_parallel_width", "memory_width", "unmeasured_memory_width")
# Candidates for `communication_width` over `time_width`. None is small: runs that communication ruined go unpublished.
_COMMUNICATION_RATIOS = (2, 3, 4, 6)


@dataclass(frozen=True, kw_only=True)
class UnseenErrors:
    """For each run, the larger of its absolute log errors with its model and with its source left out."""

    sources: NDArray[np.str_]
    time: Floats
    memory: Floats
    unsure_share: Floats
    expert_parallel: Mask


@dataclass(frozen=True)
class Split:
    """Each run's group, and for each group the constants fitted without it."""

    groups: NDArray[np.str_]
    without: dict[str, TrainingCosts]


def unseen_errors(runs: TrainingRuns, sources: NDArray[np.str_], splits: Iterable[Split]) -> UnseenErrors:
    time, memory, unsure = np.zeros((3, len(sources)))
    for split in splits:
        for group, costs in split.without.items():
            rows = split.groups == group
            time[rows] = np.maximum(time[rows], np.abs(runs.time_errors(costs, rows)))
            memory[rows] = np.maximum(memory[rows], np.abs(runs.memory_errors(costs, rows)))
            unsure[rows] = unsure_share(runs.times.parts(costs))[rows]
    return UnseenErrors(
        sources=sources, time=time, memory=memory, unsure_share=unsure, expert_parallel=runs.expert_parallel
    )


def _covering(scores: Floats, sources: NDArray[np.str_]) -> float:
    return float(np.quantile(scores, COVERAGE, weights=source_weights(sources), method="inverted_cdf"))


def with_ranges(costs: TrainingCosts, errors: UnseenErrors, used: Mask) -> TrainingCosts:
    """The narrowest ranges that cover nine in ten of the `used` runs. An estimate adds its op tables' own width."""
    timed = used & np.isfinite(errors.time) & ~errors.expert_parallel
    candidates = []
    for ratio in _COMMUNICATION_RATIOS:
        growth = np.hypot(1, ratio * errors.unsure_share[timed])
        width = _covering(errors.time[timed] / growth, errors.sources[timed])
        candidates.append((float(np.mean(width * growth)), width, ratio * width))
    _, time_width, communication_width = min(candidates)
    routed = used & np.isfinite(errors.time) & errors.expert_parallel
    if routed.any():
        needed = _covering(errors.time[routed], errors.sources[routed])
        costs = replace(costs, expert_parallel_width=math.sqrt(max(needed**2 - time_width**2, 0)))

    sized = used & np.isfinite(errors.memory)
    # The memory model's structure was written with each measured stack in view. Another gets the worst of them.
    by_source = [sized & (errors.sources == source) for source in np.unique(errors.sources[sized])]
    return replace(
        costs,
        time_width=time_width,
        communication_width=communication_width,
        memory_width=_covering(errors.memory[sized], errors.sources[sized]),
        unmeasured_memory_width=max(_covering(errors.memory[rows], errors.sources[rows]) for rows in by_source),
    )
