"""90% ranges of one table, as half-widths in log latency."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Floats, Ints

COVERAGE = 0.9
_FOREIGN_GEOMETRY = 0.2


class Basis(IntEnum):
    """What an answer rests on, from most to least sure."""

    MEASURED = 0
    EXTRAPOLATED = 1
    TRANSFERRED = 2
    ANALYTIC = 3

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Latency:
    """Predictions for some rows. The 90% range is `ms * exp(±log_width)`."""

    ms: Floats
    log_width: Floats
    basis: Ints


@dataclass(frozen=True)
class Position:
    """Where rows lie relative to a table's measurements."""

    between_knots: NDArray[np.bool_]
    geometry_octaves: Floats
    octaves_outside: Floats


@dataclass(frozen=True, kw_only=True)
class Ranges:
    """The defaults serve tables too small to hold rows out."""

    # Half-width on the grid, piecewise linear in log latency.
    log_ms: tuple[float, ...] = (0.0,)
    on_grid: tuple[float, ...] = (0.35,)
    # Multiples of it between grid points and for an unmeasured geometry.
    between_factor: float = 1.0
    geometry_factor: float = 1.0
    # Added in quadrature per square root of an octave outside the table.
    outside: float = 0.25
    # Added in quadrature for an unmeasured geometry, in a table that has so few that each may run its own kernel.
    geometry_width: float = 0.0

    def log_width(self, latency_ms: Floats, position: Position) -> Floats:
        factor = np.maximum(
            np.where(position.between_knots, self.between_factor, 1.0),
            np.where(position.geometry_octaves > 0, self.geometry_factor, 1.0),
        )
        inside = factor * np.interp(np.log(latency_ms), self.log_ms, self.on_grid)
        # `outside` was calibrated along sizes. An unmeasured geometry out there may well run another kernel.
        outside = np.where(position.geometry_octaves > 0, max(self.outside, _FOREIGN_GEOMETRY), self.outside)
        geometry = np.where(position.geometry_octaves > 0, self.geometry_width, 0.0)
        return np.asarray(np.sqrt(inside**2 + geometry**2 + outside**2 * position.octaves_outside))


def covering_quantile(scores: Floats, coverage: float = COVERAGE) -> float:
    """The conformal quantile: a new score falls under it with at least this probability."""
    return float(np.quantile(scores, min(1.0, coverage * (len(scores) + 1) / len(scores))))
