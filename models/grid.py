"""Grid points of a table, and interpolation between them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opcost.features.ops.declaration import Floats, Ints

_MAX_KNOTS = 128
_OCTAVES_PAST_EDGE = 8
_TILE = 16
_MIN_TILE_PAIRS = 4
# Of a gap between knots, as the ratio of its ends: narrower ones are only interpolated.
_MIN_GAP_TO_FILL = 1.35


def distinct_rows(columns: Sequence[Floats | Ints]) -> tuple[Ints, Ints]:
    """Return (one position of each distinct row, each row's number among them)."""
    varying = [column for column in columns if len(column) and column.min() != column.max()]
    if not varying:
        return np.zeros(min(1, len(columns[0])), dtype=np.int64), np.zeros(len(columns[0]), dtype=np.int64)
    order = np.lexsort(varying)
    starts = np.zeros(len(order), dtype=bool)
    starts[0] = True
    for column in varying:
        starts[1:] |= np.diff(column[order]) != 0
    inverse = np.empty(len(order), dtype=np.int64)
    inverse[order] = np.cumsum(starts) - 1
    return order[starts], inverse


def measured_knots(values: Floats) -> Floats:
    """The distinct values of an axis, thinned if a table has too many to be a grid."""
    distinct = np.unique(values)
    aligned = distinct[distinct % _TILE == 0]
    one_past = distinct[(distinct % _TILE == 1) & (distinct > 1)]
    if np.isin(aligned + 1, one_past).sum() >= _MIN_TILE_PAIRS:
        # The table measures tile steps (128, 129). Where it lacks one side of a step, the trees supply it.
        distinct = np.unique(np.concatenate([distinct, one_past - 1, aligned[aligned < one_past[-1]] + 1]))
    return np.asarray(distinct[np.unique(np.linspace(0, len(distinct) - 1, _MAX_KNOTS).round().astype(int))])


def filling_knots(knots: Floats) -> Floats:
    """Sizes in the wide gaps of an axis about which the trees know more than interpolation does.

    A grid of doublings that lacks 1 x 256 tokens has measured the same work as 2 x 128. That holds for the series that
    the axis has itself, such as 2^i and 3 x 2^i, and for no other size.
    """
    mantissas, counts = np.unique(np.frexp(knots[knots > 0])[0], return_counts=True)
    sizes = np.unique(np.outer(mantissas[counts > 1], 2.0 ** np.arange(1, 33)))
    sizes = sizes[(sizes % 1 == 0) & (sizes > knots[0]) & (sizes < knots[-1]) & ~np.isin(sizes, knots)]
    above = np.searchsorted(knots, sizes)
    return np.asarray(sizes[knots[above] > _MIN_GAP_TO_FILL * knots[above - 1]])


def extended_knots(knots: Floats) -> Floats:
    """Continue an axis in octaves, so that what the trees learned from other axes applies past its ends."""
    octaves = 2.0 ** np.arange(1, _OCTAVES_PAST_EDGE + 1)
    return np.unique(np.concatenate([np.ceil(knots[0] / octaves), knots, knots[-1] * octaves]))


def bracket(knots: Floats, values: Floats) -> tuple[Ints, Floats]:
    """Return (the knot at or below each value, the log-scale weight of the next one). The ends clamp."""
    position = np.interp(np.log1p(values), np.log1p(knots), np.arange(len(knots)))
    below = position.astype(np.int64)
    return below, position - below


def chunks_of(rows: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, rows, max(size, 1))]
