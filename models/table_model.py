"""One table's latency model: a physical base times a tree residual that is interpolated between grid points."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from opcost.features.matrix import shape_features
from opcost.features.ops.declaration import Floats, Ints, Op, Shape
from opcost.hardware.gpus import Gpu
from opcost.models.base import BaseKind, evaluate_base, pick_stored, term_matrix
from opcost.models.coverage import Coverage
from opcost.models.grid import bracket, distinct_rows, extended_knots
from opcost.models.local_curves import LocalCurves
from opcost.models.ranges import Basis, Latency, Position, Ranges
from opcost.models.trees import Trees

_MORE_WORK = 10
# A shape whose base is this many times a prediction cannot turn out cheaper than it.
_SURELY_SLOWER = 2.0
_MAX_DECADES = 9
_NO_CURVE = -1
# More than a bin edge was rounded by, and less than any two grid points differ by.
_EDGE_NUDGE = 1.0005


def take_rows(op: Op, shape: Shape, rows: Ints) -> dict[str, object]:
    return {**shape, **{name: shape[name][rows] for name in op.numbers}}


@dataclass(frozen=True, eq=False, kw_only=True)
class TableModel:
    gpu: Gpu
    coverage: Coverage
    base_kind: BaseKind
    base_parameters: Floats  # (regimes, terms + 1)
    # The trees' numeric inputs, in their order. The labels and the kernel follow them.
    feature_names: tuple[str, ...] = ()
    trees: Trees | None = None
    curves: LocalCurves | None = None
    # Measured values of each interpolated axis. Baselines have none, and get no physical correction either.
    knots: dict[str, Floats] = field(default_factory=dict)
    # Unmeasured values of the op's last size at which the trees are asked too.
    filling_knots: Floats = field(default_factory=lambda: np.zeros(0))
    # Per regime, the fastest measurement as a share of the hardware limit, at most 1.
    limit_share: Floats
    # Whether ten times the work is kept from being cheaper. Not so for a table whose own rows show otherwise.
    monotone: bool = True
    ranges: Ranges = field(default_factory=Ranges)

    @property
    def op(self) -> Op:
        return self.coverage.op

    def predict(self, shape: Shape, gpu: Gpu | None = None) -> Latency:
        """Predict rows that share their labels. On another `gpu`, the base follows that GPU's data sheet."""
        latency_ms, position = self.predict_with_position(shape, gpu)
        basis = np.where(position.octaves_outside > 0, Basis.EXTRAPOLATED, Basis.MEASURED)
        return Latency(latency_ms, self.ranges.log_width(latency_ms, position), basis)

    def predict_with_position(self, shape: Shape, gpu: Gpu | None = None) -> tuple[Floats, Position]:
        geometry, geometry_octaves = self.coverage.locate(shape)
        regime = self.coverage.geometry_regime[geometry]
        outside = self.coverage.octaves_outside(shape, regime)
        own_gpu = gpu is None or gpu.name == self.gpu.name
        between = np.zeros(len(regime), dtype=bool)
        for name, knots in self.knots.items():
            between |= bracket(knots, shape[name])[1] > 0
        if self.knots:
            # An autotuner's picks hold for one geometry on one GPU.
            curve = np.where((geometry_octaves == 0) & own_gpu, geometry, _NO_CURVE)
            latency_ms = self._never_cheaper_with_more_work(shape, regime, curve, gpu or self.gpu)
            # Rows that beat the data sheet are believed inside the table, and less with each octave outside.
            share = self.limit_share[regime] ** np.clip(1 - outside / 3, 0, 1) if own_gpu else 1
            latency_ms = np.maximum(latency_ms, share * self.op.hardware_limit_ms(shape, gpu or self.gpu))
        else:
            latency_ms = self._base_ms(shape, regime, gpu or self.gpu) * np.exp(self._residual(shape, regime))
        return latency_ms, Position(between, geometry_octaves, outside)

    def tree_inputs(self, shape: Shape, regime: Ints) -> dict[str, Floats]:
        declared = shape_features(self.op, shape, self.gpu) | self.base_features(shape, regime)
        inputs = dict(zip(self.feature_names, pick_stored(self.op, declared, self.feature_names), strict=True))
        return inputs | self.label_codes(regime)

    def base_features(self, shape: Shape, regime: Ints) -> dict[str, Floats]:
        if self.base_kind == "none":
            return {}
        return evaluate_base(term_matrix(self.op, shape, self.gpu, self.base_kind), self.base_parameters[regime])

    def label_codes(self, regime: Ints) -> dict[str, Floats]:
        return {name: codes[regime] for name, codes in self._codes_by_regime.items()}

    @cached_property
    def _codes_by_regime(self) -> dict[str, Floats]:
        regimes = self.coverage.regimes
        labels = {name: [regime.labels[name] for regime in regimes] for name in self.op.labels}
        labels["kernel"] = [regime.kernels[0] for regime in regimes]
        return {name: np.unique(values, return_inverse=True)[1].astype(float) for name, values in labels.items()}

    @cached_property
    def _lattice(self) -> dict[str, Floats]:
        lattice = {name: extended_knots(knots) for name, knots in self.knots.items()}
        filled_axis = self.op.sizes[-1]
        return lattice | {filled_axis: np.union1d(lattice[filled_axis], self.filling_knots)}

    def _base_ms(self, shape: Shape, regime: Ints, gpu: Gpu) -> Floats:
        if self.base_kind == "none":
            return np.ones(len(regime))
        return evaluate_base(term_matrix(self.op, shape, gpu, self.base_kind), self.base_parameters[regime])["base_ms"]

    def _residual(self, shape: Shape, regime: Ints) -> Floats:
        if self.trees is None:
            return np.zeros(len(regime))
        inputs = np.column_stack(list(self.tree_inputs(shape, regime).values()))
        if not len(self.filling_knots):
            return self.trees.predict(inputs)
        # Midway between two measured values a feature lies on a bin's edge, and then each side counts half.
        filled = np.isin(shape[self.op.sizes[-1]], self.filling_knots)
        upper_side = inputs[filled] * _EDGE_NUDGE
        inputs[filled] /= _EDGE_NUDGE
        answers = self.trees.predict(np.vstack([inputs, upper_side]))
        residual = answers[: len(inputs)]
        residual[filled] = (residual[filled] + answers[len(inputs) :]) / 2
        return residual

    def _interpolated_residual(self, shape: Shape, regime: Ints) -> Floats:
        """Ask the trees only at grid points, so that measured steps stay and their own steps never show."""
        # Each axis splits the rows that lie between its knots in two, until every row is a set of weighted corners.
        row = np.arange(len(regime))
        weight = np.ones(len(regime))
        knot_of: dict[str, Ints] = {}
        for name, knots in self._lattice.items():
            below, share = bracket(knots, shape[name][row])
            split = np.flatnonzero(share)
            knot_of = {axis: np.concatenate([knot, knot[split]]) for axis, knot in knot_of.items()}
            knot_of[name] = np.concatenate([below, below[split] + 1])
            weight = np.concatenate([weight * (1 - share), weight[split] * share[split]])
            row = np.concatenate([row, row[split]])
        # Neighbouring rows share corners, which are worth asking only once.
        fixed = distinct_rows([regime, *(shape[name] for name in self.op.numbers if name not in knot_of)])[1]
        extents = [fixed.max() + 1, *(len(knots) for knots in self._lattice.values())]
        corner = np.ravel_multi_index([fixed[row], *knot_of.values()], extents)
        _, first, inverse = np.unique(corner, return_index=True, return_inverse=True)
        corners = take_rows(self.op, shape, row[first])
        corners |= {name: self._lattice[name][knot[first]] for name, knot in knot_of.items()}
        return np.asarray(np.bincount(row, weight * self._residual(corners, regime[row[first]])[inverse]), dtype=float)

    def _never_cheaper_with_more_work(self, shape: Shape, regime: Ints, curve: Ints, gpu: Gpu) -> Floats:
        """The least prediction over the shape and its tenfold multiples along any sizes.

        Lowering the small shape is the right repair: near the launch floor, outliers are slow, never fast.
        """
        base_ms = self._base_ms(shape, regime, gpu)
        # `points` gathers the shapes and their multiples, and `row` says whose multiple each is.
        points = dict(shape)
        row = np.arange(len(regime))
        point_base_ms = base_ms
        for name in self.op.sizes if self.monotone else ():
            growing = row
            grown = points
            for _ in range(_MAX_DECADES):
                grown = {**grown, name: grown[name] * _MORE_WORK}
                grown_ms = self._base_ms(grown, regime[growing], gpu)
                close = np.flatnonzero(grown_ms < _SURELY_SLOWER * base_ms[growing])
                if not len(close):
                    break
                growing = growing[close]
                grown = take_rows(self.op, grown, close)
                row = np.concatenate([row, growing])
                point_base_ms = np.concatenate([point_base_ms, grown_ms[close]])
                points = points | {key: np.concatenate([points[key], grown[key]]) for key in self.op.numbers}
        residual = self._interpolated_residual(points, regime[row])
        if self.curves is not None:
            correction = self.curves.predict(curve[row], points[self.op.sizes[0]])
            residual += np.where(curve[row] == _NO_CURVE, 0, correction)
        least_ms = np.full(len(regime), np.inf)
        np.minimum.at(least_ms, row, point_base_ms * np.exp(residual))
        return least_ms
