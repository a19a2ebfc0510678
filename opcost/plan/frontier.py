"""The configurations that no other beats on both of two measures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from opcost.features.ops.declaration import Floats, Ints

_MAX_POINTS = 40
Row = TypeVar("Row")


def pareto_rows(first: Floats, second: Floats) -> Ints:
    """Higher is better on both. Rows come by falling `first`, thinned to even steps of `second`."""
    order = np.lexsort((-second, -first))
    best_before = np.concatenate([[-np.inf], np.maximum.accumulate(second[order])[:-1]])
    rows = order[second[order] > best_before]
    if len(rows) <= _MAX_POINTS:
        return rows
    steps = np.linspace(second[rows[0]], second[rows[-1]], _MAX_POINTS)
    return np.asarray(rows[np.unique(np.minimum(np.searchsorted(second[rows], steps), len(rows) - 1))])


def evenly_thinned(rows: Sequence[Row], most: int) -> list[Row]:
    """The first, the last, and rows at even steps between them."""
    if len(rows) <= most:
        return list(rows)
    return [rows[round(step * (len(rows) - 1) / (most - 1))] for step in range(most)]
