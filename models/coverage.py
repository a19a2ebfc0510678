"""Which kernel regimes and shapes a table measured, and how far a query lies from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.declaration import Floats, Ints, Op, Shape
from opcost.models.grid import chunks_of, distinct_rows

# In octaves of geometry: a kernel variant outweighs any difference in head counts or widths.
_VARIANT_WEIGHT = 8.0
_FALLBACK_KERNEL_COST = 6.0
_CHUNK_CELLS = 2**21


@dataclass(frozen=True)
class Regime:
    """Rows that one fitted base describes. `kernels` are those that the engine switches between by size."""

    labels: dict[str, str]
    kernels: tuple[str, ...]
    rows: int


def label_distance(op: Op, wanted: Mapping[str, object], measured: Mapping[str, str]) -> float:
    """0 for equal labels. Under 1 for a dtype of the same width on the same unit."""
    distance = 0.0
    for name in op.labels:
        first = str(wanted[name])
        second = measured[name]
        if first == second:
            continue
        if name.endswith("type"):
            width_octaves = abs(np.log2(DTYPES[first].weight_bytes / DTYPES[second].weight_bytes))
            other_unit = 0.0 if DTYPES[first].pipe == DTYPES[second].pipe else 0.5
            distance += 0.8 + 0.5 * float(width_octaves) + other_unit
        elif name == "distribution":
            distance += 0.9 if "balanced" in (first, second) else 0.2
        else:
            distance += 3.0
    return distance


@dataclass(frozen=True, eq=False)
class Coverage:
    op: Op
    regimes: Sequence[Regime]
    geometries: Floats  # (distinct geometries of all regimes, geometry columns)
    geometry_regime: Ints
    lowest: Floats  # (regimes, numbers + 1): the op's numbers, then the product of its sizes
    highest: Floats

    def _coordinates(self, geometries: Floats) -> Floats:
        variant = self.op.variant(dict(zip(self.op.geometry, geometries.T, strict=True)))
        # A window and no window differ in kind, not by 19 octaves.
        scaled = [_VARIANT_WEIGHT * np.log2(1 + np.minimum(column, 2**15)) for column in variant]
        return np.column_stack([np.log2(1 + np.minimum(geometries, 2**20)), *scaled])

    @cached_property
    def _measured_coordinates(self) -> Floats:
        return self._coordinates(self.geometries)

    def _regime_costs(self, shape: Shape) -> Floats:
        distance = np.array([label_distance(self.op, shape, regime.labels) for regime in self.regimes])
        allowed = distance == distance.min()
        named = allowed & [shape.get("kernel", "") in regime.kernels for regime in self.regimes]
        fallback = [self.op.is_fallback(regime.kernels[0]) for regime in self.regimes]
        rows = np.array([regime.rows for regime in self.regimes])
        # Of kernels that measured the same shape, the default is the one measured most.
        costs = np.where(fallback, _FALLBACK_KERNEL_COST, 0) + 1e-3 / np.sqrt(rows)
        return np.where(named if named.any() else allowed, costs, np.inf)

    def locate(self, shape: Shape) -> tuple[Ints, Floats]:
        """Return each row's nearest measured geometry, which fixes its regime, and the octaves between them."""
        costs = self._regime_costs(shape)[self.geometry_regime]
        candidates = np.flatnonzero(np.isfinite(costs))
        measured = self._measured_coordinates[candidates]
        first, inverse = distinct_rows([shape[name] for name in self.op.geometry])
        wanted = self._coordinates(np.column_stack([shape[name][first] for name in self.op.geometry]))
        nearest = np.empty(len(wanted), dtype=np.int64)
        for rows in chunks_of(len(wanted), max(1, _CHUNK_CELLS // measured.size)):
            distances = np.abs(wanted[rows, None] - measured).sum(axis=2)
            nearest[rows] = (distances + costs[candidates]).argmin(axis=1)
        octaves = np.abs(wanted - measured[nearest])[:, : len(self.op.geometry)].sum(axis=1)
        return candidates[nearest][inverse], octaves[inverse]

    def octaves_outside(self, shape: Shape, regime: Ints) -> Floats:
        """How far each row lies outside the box that its regime measured: 0 inside."""
        extent = np.log2(np.maximum(extent_matrix(self.op, shape), 1))
        lowest = np.log2(np.maximum(self.lowest, 1))[regime]
        highest = np.log2(np.maximum(self.highest, 1))[regime]
        # Below the box latency flattens to its floor, which is far easier to predict than growth above it.
        outside = np.maximum(extent - highest, 0.5 * (lowest - extent))
        return np.asarray(np.maximum(outside.max(axis=1), 0))


def extent_matrix(op: Op, shape: Shape) -> Floats:
    """Grids leave out large products of sizes, so the product is an extent of its own."""
    return np.column_stack([*(shape[name] for name in op.numbers), np.prod([shape[name] for name in op.sizes], axis=0)])
