"""Shapes on which several fitted tables can be compared, and what each of them answers there."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from opcost.features.ops.declaration import Floats, Op, Shape
from opcost.models.table_model import TableModel, take_rows

_SEED = 0


def shared_numbers(op: Op, models: Sequence[TableModel], geometries: int, steps: int) -> dict[str, Floats]:
    """A draw of the models' `geometries`, favouring those that many measured, each at `steps` values of every size."""
    counts: Counter[tuple[float, ...]] = Counter()
    for model in models:
        counts.update({tuple(row) for row in model.coverage.geometries.tolist()})
    candidates = sorted(counts)
    weights = np.array([counts[geometry] for geometry in candidates], dtype=float) ** 3
    drawn = np.random.default_rng(_SEED).choice(
        len(candidates), min(geometries, len(candidates)), replace=False, p=weights / weights.sum()
    )
    lowest = np.median([model.coverage.lowest.min(axis=0) for model in models], axis=0)
    highest = np.median([model.coverage.highest.max(axis=0) for model in models], axis=0)
    axes = []
    for axis in range(len(op.sizes)):
        octaves = np.linspace(np.log2(max(lowest[axis], 1)), np.log2(max(highest[axis], 1)), steps)
        axes.append(np.unique(2 ** np.round(octaves)))
    rows = np.array([(*sizes, *candidates[number]) for number in drawn for sizes in itertools.product(*axes)])
    return dict(zip(op.numbers, rows.T, strict=True))


def measured_ms(
    model: TableModel, labels: Mapping[str, str], numbers: Mapping[str, Floats], reach: float = 0
) -> Floats:
    """The model's answers, with NaN for shapes outside its table or over `reach` octaves from a measured geometry."""
    shape: Shape = {**labels, **numbers}
    geometry, octaves_away = model.coverage.locate(shape)
    outside = model.coverage.octaves_outside(shape, model.coverage.geometry_regime[geometry])
    inside = np.flatnonzero((octaves_away <= reach) & (outside == 0))
    latency_ms = np.full(len(outside), np.nan)
    if len(inside):
        latency_ms[inside] = model.predict(take_rows(model.op, shape, inside)).ms
    return latency_ms
