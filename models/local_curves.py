"""A small correction curve for each measured geometry.

An autotuner picks kernels per geometry, and a poor pick slows a whole stretch of sizes. Trees spend most of
their leaves on that and then pass it on to unmeasured geometries, so it is kept apart, as a random effect.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Floats, Ints
from opcost.models.grid import bracket

_OCTAVES_PER_POINT = 1.5
_LEVEL_STEP = 0.015
# In units of one well-fitted row's weight.
_PULL_TO_ZERO = 0.03
_ROWS_TO_TRUST = 20
_PULL_TO_NEIGHBOUR = 0.4


@dataclass(frozen=True, eq=False)
class LocalCurves:
    curve_sizes: Floats  # (points,)
    curve_levels: NDArray[np.int8]  # (geometries, points)

    def predict(self, geometry: Ints, sizes: Floats) -> Floats:
        """The log correction, piecewise linear in log size."""
        below, share = bracket(self.curve_sizes, sizes)
        above = np.minimum(below + 1, len(self.curve_sizes) - 1)
        levels = (1 - share) * self.curve_levels[geometry, below] + share * self.curve_levels[geometry, above]
        return np.asarray(_LEVEL_STEP * levels)


def fit_local_curves(geometry: Ints, sizes: Floats, residual: Floats, weight: Floats) -> LocalCurves:
    """Weighted ridge regression of every geometry's curve at once."""
    points = 2 + int(np.log2(sizes.max() / sizes.min()) / _OCTAVES_PER_POINT)
    curve_sizes = np.geomspace(sizes.min(), sizes.max() * (1 + 1e-9), points)
    below, share = bracket(curve_sizes, sizes)
    count = geometry.max() + 1

    def summed(values: Floats, offset: int) -> Floats:
        sums = np.bincount(geometry * points + below + offset, weight * values, count * points)
        return np.asarray(sums, dtype=float).reshape(count, points)

    steps = np.diff(np.eye(points), axis=0)
    diagonal = np.arange(points)
    # With a row or two per curve, an outlier cannot be told from a slow stretch.
    pull = _PULL_TO_ZERO * (1 + _ROWS_TO_TRUST * count / len(sizes))
    normal = np.tile(pull * np.eye(points) + _PULL_TO_NEIGHBOUR * steps.T @ steps, (count, 1, 1))
    normal[:, diagonal, diagonal] += summed((1 - share) ** 2, 0) + summed(share**2, 1)
    coupling = summed(share * (1 - share), 0)[:, :-1]
    normal[:, diagonal[:-1], diagonal[1:]] += coupling
    normal[:, diagonal[1:], diagonal[:-1]] += coupling
    right = summed((1 - share) * residual, 0) + summed(share * residual, 1)
    levels = np.linalg.solve(normal, right[:, :, None])[:, :, 0] / _LEVEL_STEP
    return LocalCurves(curve_sizes, np.clip(levels.round(), -127, 127).astype(np.int8))
