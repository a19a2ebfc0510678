"""Fit the training ranges to errors on models and sources that the constants never saw, as a user's will be."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from opcost.doubt import Evidence
from opcost.features.ops.declaration import Floats
from opcost.models.ranges import COVERAGE
from opcost.pipeline.runs.conformal import deployment_weights, fit_widths
from opcost.pipeline.runs.training_fitting import Mask, TrainingRuns
from opcost.training.costs import TrainingCosts
from opcost.training.step_time import unsure_share

WIDTHS = ("time_width", "communication_width", "expert_parallel_width", "memory_width", "unmeasured_memory_width")


@dataclass(frozen=True, kw_only=True)
class UnseenErrors:
    """For each run, the larger of its absolute log errors with its model and with its source left out."""

    sources: NDArray[np.str_]
    # Runs of one source and model share their errors.
    deployments: NDArray[np.str_]
    time: Floats
    memory: Floats
    unsure_share: Floats
    expert_parallel: Mask


@dataclass(frozen=True)
class Split:
    """Each run's group, and for each group the constants fitted without it."""

    groups: NDArray[np.str_]
    without: dict[str, TrainingCosts]


def unseen_errors(
    runs: TrainingRuns, sources: NDArray[np.str_], models: NDArray[np.str_], splits: Iterable[Split]
) -> UnseenErrors:
    time, memory, unsure = np.zeros((3, len(sources)))
    for split in splits:
        for group, costs in split.without.items():
            rows = split.groups == group
            time[rows] = np.maximum(time[rows], np.abs(runs.time_errors(costs, rows)))
            memory[rows] = np.maximum(memory[rows], np.abs(runs.memory_errors(costs, rows)))
            unsure[rows] = unsure_share(runs.times.parts(costs))[rows]
    return UnseenErrors(
        sources=sources,
        deployments=np.char.add(sources, models),
        time=time,
        memory=memory,
        unsure_share=unsure,
        expert_parallel=runs.expert_parallel,
    )


def _half_widths(
    errors: UnseenErrors, values: Floats, used: Mask, costs: TrainingCosts, evidence: Evidence
) -> dict[str, Any]:
    start = {name: [getattr(costs, name)] * 2 for name in evidence}
    weights = deployment_weights(pd.Series(errors.deployments))
    fitted = fit_widths(np.where(used, values, np.nan), evidence, weights, start, symmetric=True)
    return {name: width for name, (width, _) in fitted.items()}


def with_ranges(costs: TrainingCosts, errors: UnseenErrors, used: Mask) -> TrainingCosts:
    """From the errors of the `used` runs. An estimate adds its op tables' own width."""
    of_time = {
        "time_width": 1,
        "communication_width": errors.unsure_share,
        "expert_parallel_width": errors.expert_parallel,
    }
    widths = _half_widths(errors, errors.time, used, costs, of_time)
    widths |= _half_widths(errors, errors.memory, used, costs, {"memory_width": 1})
    # The memory model's structure was written with each measured stack in view. Another gets the worst of them.
    sized = used & np.isfinite(errors.memory)
    by_source = [errors.memory[sized & (errors.sources == source)] for source in np.unique(errors.sources[sized])]
    return replace(
        costs, **widths, unmeasured_memory_width=max(float(np.quantile(each, COVERAGE)) for each in by_source)
    )
