"""LightGBM and scikit-learn ensembles, converted to the arrays that an export holds."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

from opcost.features.ops.declaration import Floats, Ints
from opcost.models.local_curves import LocalCurves, fit_local_curves
from opcost.models.trees import MAX_LEAVES, NO_SPLIT, BoostedTrees, DeepTrees, Trees

_MAX_BINS = 96
_CURVES_FROM = 0.2
_ROUNDS_PER_REFIT = 20
_LEAF_LEVELS = 127
# Edges keep 13 bits of mantissa: enough to part 4,096 from 4,097, and the rest compresses away.
_EDGE_BITS = np.uint32(0xFFFFFC00)


@dataclass(frozen=True, kw_only=True)
class Boosting:
    trees: int
    leaves: int
    learning_rate: float
    min_leaf_rows: int
    feature_fraction: float  # of the features that each split may choose from
    leaf_shrinkage: float  # in well-fitted rows of residual zero
    robust_scale: float
    random_splits: bool
    seed: int


class CurveRows(NamedTuple):
    """Where each row lies among the local curves."""

    geometry: Ints
    size: Floats


class FittedTrees(NamedTuple):
    trees: Trees | None = None
    importances: Floats = np.zeros(0)
    curves: LocalCurves | None = None


def _bin_edges(values: NDArray[np.float32]) -> NDArray[np.float32]:
    distinct = np.unique(values)
    upper = np.arange(1, len(distinct))
    if len(distinct) > _MAX_BINS:
        quantiles = np.quantile(values, np.linspace(0, 1, _MAX_BINS + 1)[1:-1], method="higher")
        upper = np.unique(np.maximum(np.searchsorted(distinct, quantiles), 1))
    # Sizes come in geometric series, so the fair place for an edge is the geometric mean.
    low = distinct[upper - 1].astype(float)
    high = distinct[upper].astype(float)
    middle = np.where(low > 0, np.sqrt(np.abs(low * high)), (low + high) / 2) * (1 + 1e-6)
    return np.unique((middle.astype(np.float32).view(np.uint32) & _EDGE_BITS).view(np.float32))


@dataclass
class _Objective:
    """Pseudo-Huber loss by reweighted least squares. Unlike with LightGBM's own, a far-off leaf takes a full step.

    With `curve_rows`, it also refits the local curves as boosting goes.
    """

    target: Floats
    settings: Boosting
    curve_rows: CurveRows | None
    curves: LocalCurves | None = None
    correction: Floats | float = 0.0
    rounds: int = 0

    def __call__(self, predicted: Floats, _: object) -> tuple[Floats, Floats]:
        self.rounds += 1
        # The trees go first, so that they learn what geometries share.
        if self.rounds >= _CURVES_FROM * self.settings.trees and self.rounds % _ROUNDS_PER_REFIT == 0:
            self._refit_curves(self.target - predicted)
        error = predicted + self.correction - self.target
        # Relative error grows with exp(error), so a row that interference slowed down pulls less.
        weight = self._weight(error) * np.exp(np.clip(error, -2.0, 0.5))
        return weight * error, weight

    def _weight(self, error: Floats) -> Floats:
        return self.settings.robust_scale / np.sqrt(error * error + self.settings.robust_scale**2)

    def _refit_curves(self, residual: Floats) -> None:
        if self.curve_rows is not None:
            self.curves = fit_local_curves(*self.curve_rows, residual, self._weight(residual - self.correction))
            self.correction = self.curves.predict(*self.curve_rows)


def fit_boosted_trees(
    features: Floats, target: Floats, settings: Boosting, curve_rows: CurveRows | None
) -> FittedTrees:
    columns = features.T.astype(np.float32)
    edges = [_bin_edges(column) for column in columns]
    bins = np.column_stack([np.searchsorted(*pair) for pair in zip(edges, columns, strict=True)]).astype(np.float32)
    centre = float(np.median(target))
    objective = _Objective(target - centre, settings, curve_rows)
    parameters = {
        "objective": lambda predicted, data: objective(predicted, data),  # LightGBM would copy an object
        "num_leaves": min(settings.leaves, MAX_LEAVES),
        "learning_rate": settings.learning_rate,
        "min_data_in_leaf": settings.min_leaf_rows,
        "min_sum_hessian_in_leaf": 1e-6,
        "feature_fraction_bynode": settings.feature_fraction,
        "lambda_l2": settings.leaf_shrinkage,
        "min_data_in_bin": 1,
        "feature_pre_filter": False,
        "seed": settings.seed,
        "deterministic": True,
        "force_row_wise": True,
        "num_threads": 1,
        "verbose": -1,
        "extra_trees": settings.random_splits,
    }
    booster = lightgbm.train(parameters, lightgbm.Dataset(bins, target), settings.trees)
    trees = pack_booster(booster, edges)
    trees.leaf_scale[0, 0] += centre
    gain = booster.feature_importance("gain")
    return FittedTrees(trees, gain / max(gain.sum(), 1e-30), objective.curves)


class _Split(NamedTuple):
    feature: int
    edge: int
    left_leaves: int


def _flatten(node: dict[str, Any], splits: list[_Split], leaves: list[float]) -> int:
    """Append the splits and the leaf values under a node of LightGBM's dump, left to right. Return its leaf count."""
    if "leaf_value" in node:
        leaves.append(node["leaf_value"])
        return 1
    left_leaves = _flatten(node["left_child"], splits, leaves)
    splits.append(_Split(node["split_feature"], int(node["threshold"]), left_leaves))
    return left_leaves + _flatten(node["right_child"], splits, leaves)


def pack_booster(booster: lightgbm.Booster, edges: list[NDArray[np.float32]]) -> BoostedTrees:
    """The arrays of a booster that was fitted on bin numbers. Leaves become 8-bit levels, and unused edges go."""
    trees = booster.dump_model()["tree_info"]
    count = max(len(trees), 1)
    splits = np.zeros((len(_Split._fields), count, MAX_LEAVES - 1), dtype=np.uint8)
    feature, edge, left_leaves = splits
    feature[:] = NO_SPLIT
    levels = np.zeros((count, MAX_LEAVES), dtype=np.int8)
    scales = np.zeros((count, 2), dtype=np.float32)
    for number, tree in enumerate(trees):
        tree_splits: list[_Split] = []
        leaves: list[float] = []
        _flatten(tree["tree_structure"], tree_splits, leaves)
        splits[:, number, : len(tree_splits)] = np.reshape(tree_splits, (-1, len(_Split._fields))).T
        offset = statistics.median(leaves)
        deviations = np.subtract(leaves, offset)
        step = max(np.abs(deviations).max() / _LEAF_LEVELS, _smallest_step(count))
        levels[number, : len(leaves)] = np.round(deviations / step)
        scales[number] = offset, step
    kept_edges = []
    for column, column_edges in enumerate(edges):
        used, renumbered = np.unique(edge[feature == column], return_inverse=True)
        edge[feature == column] = renumbered
        kept_edges.append(column_edges[used])
    counts = np.array([len(kept) for kept in kept_edges], dtype=np.uint8)
    return BoostedTrees(np.concatenate(kept_edges), counts, feature, edge, left_leaves, levels, scales)


def _smallest_step(trees: int) -> float:
    """Rounding every leaf to this step adds 0.2% of noise to the sum. Finer levels would only cost bytes."""
    return float(0.002 * np.sqrt(12 / trees))


def fit_forest(forest: RandomForestRegressor | ExtraTreesRegressor, features: Floats, target: Floats) -> FittedTrees:
    forest.fit(features, target)
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.column_stack([tree.children_left, tree.children_right])
        children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
    packed = DeepTrees(
        roots.astype(np.int32),
        np.concatenate([np.maximum(tree.feature, 0) for tree in trees]).astype(np.uint8),
        np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
        np.concatenate(children).astype(np.int32),
        np.concatenate([tree.value.ravel() for tree in trees]).astype(np.float32),
    )
    return FittedTrees(packed, forest.feature_importances_)
