"""scikit-learn estimators for one table. `X` is its rows (labels, `kernel`, numbers); `y` is latency in ms."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from opcost.features.gpus import Gpu, find_gpu
from opcost.features.op_rows import label_groups
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Floats, Ints
from opcost.features.tables import per_row
from opcost.models.base import BaseKind, term_matrix
from opcost.models.base_fitting import fit_base
from opcost.models.grid import measured_knots
from opcost.models.regimes import find_regimes, geometry_numbers
from opcost.models.table_model import TableModel
from opcost.models.tree_fitting import Boosting, FittedTrees, fit_boosted_trees, fit_forest

_MIN_ROWS_FOR_TREES = 8
_FEW_ROWS = 3000
_ROWS_TO_CHECK = 2000
_MAX_COST_OF_MONOTONY = 0.015
_CurveRows = tuple[Ints, Floats] | None


class LatencyRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Fits `model_`, the exportable form, and `feature_importances_`, a share by feature name."""

    _base_kind: ClassVar[BaseKind]
    op: str
    gpu: Gpu | str
    random_state: int

    def fit(self, X: pd.DataFrame, y: Any) -> Self:
        op, gpu, log_latency = OPS[self.op], find_gpu(self.gpu), np.log(np.asarray(y, dtype=float))
        coverage, regime = find_regimes(op, X)
        groups = list(label_groups(op, X))
        order = np.concatenate([positions for positions, _ in groups])
        limit_ms = np.concatenate([op.hardware_limit_ms(shape, gpu) for _, shape in groups])
        limit_share = np.ones(len(coverage.regimes))
        np.minimum.at(limit_share, regime[order], np.exp(log_latency[order]) / np.maximum(limit_ms, 1e-12))
        model = TableModel(
            gpu=gpu,
            coverage=coverage,
            base_kind=self._base_kind,
            base_parameters=self._fit_base(groups, log_latency[order], regime[order]),
            limit_share=limit_share,
        )
        inputs = pd.concat(pd.DataFrame(model.tree_inputs(shape, regime[positions])) for positions, shape in groups)
        residual = log_latency[order] - (np.log(inputs.base_ms.to_numpy()) if "base_ms" in inputs else 0)
        curve_rows = None
        if op.tuned_per_geometry and self._base_kind == "terms":
            geometry = geometry_numbers(op, X, regime)[1]
            curve_rows = geometry[order], X[op.sizes[0]].to_numpy(dtype=float)[order]
        trees, importances, curves = self._fit_trees(inputs.to_numpy(), residual, curve_rows)
        smooth_axes = op.sizes + op.smooth_geometry if self._base_kind == "terms" else ()
        knots = {name: measured_knots(X[name].to_numpy(dtype=float)) for name in smooth_axes}
        self.model_ = replace(model, trees=trees, curves=curves, knots=knots)
        if knots and self._contradicts_monotony(X, np.exp(log_latency)):
            self.model_ = replace(self.model_, monotone=False)
        self.feature_importances_ = dict(zip(inputs.columns, map(float, importances), strict=False))
        return self

    def predict(self, X: pd.DataFrame) -> Floats:
        check_is_fitted(self, "model_")
        return per_row(self.model_.op, X, lambda shape: self.model_.predict(shape).ms)

    def _contradicts_monotony(self, X: pd.DataFrame, latency_ms: Floats) -> bool:
        """Some engines switch to a much faster kernel as the work grows, across a good part of a table."""
        rows = np.random.default_rng(self.random_state).permutation(len(X))[:_ROWS_TO_CHECK]

        def mean_error(model: TableModel) -> float:
            predicted_ms = per_row(model.op, X.iloc[rows], lambda shape: model.predict(shape).ms)
            return float(np.abs(predicted_ms / latency_ms[rows] - 1).mean())

        return mean_error(self.model_) - mean_error(replace(self.model_, monotone=False)) > _MAX_COST_OF_MONOTONY

    def _fit_base(self, groups: list[Any], log_latency: Floats, regime: Ints) -> Floats:
        if self._base_kind == "none":
            return np.zeros((regime.max() + 1, 0))
        parts = [term_matrix(OPS[self.op], shape, find_gpu(self.gpu), self._base_kind) for _, shape in groups]
        terms = replace(parts[0], values=np.vstack([part.values for part in parts]))
        return fit_base(terms, log_latency, regime, self.random_state)

    def _fit_trees(self, features: Floats, target: Floats, curve_rows: _CurveRows) -> FittedTrees:
        return FittedTrees()


class RooflineRegressor(LatencyRegressor):
    """A fitted launch floor, compute efficiency and memory efficiency per kernel regime."""

    _base_kind = "roofline"

    def __init__(self, op: str = "gemm", gpu: Gpu | str = "h100_sxm", *, random_state: int = 0) -> None:
        self.op = op
        self.gpu = gpu
        self.random_state = random_state


class BoostedRegressor(LatencyRegressor):
    """LightGBM on the log residual of a physical base. Small tables get fewer and smaller trees."""

    _base_kind: ClassVar[BaseKind] = "terms"

    def __init__(
        self,
        op: str = "gemm",
        gpu: Gpu | str = "h100_sxm",
        *,
        n_estimators: int = 600,
        num_leaves: int = 64,
        learning_rate: float = 0.25,
        feature_fraction: float = 0.7,
        robust_scale: float = 0.05,
        random_state: int = 0,
    ) -> None:
        self.op = op
        self.gpu = gpu
        self.n_estimators = n_estimators
        self.num_leaves = num_leaves
        self.learning_rate = learning_rate
        self.feature_fraction = feature_fraction
        self.robust_scale = robust_scale
        self.random_state = random_state

    def _fit_trees(self, features: Floats, target: Floats, curve_rows: _CurveRows) -> FittedTrees:
        rows = len(target)
        if (rows < _MIN_ROWS_FOR_TREES and self._base_kind != "none") or not np.ptp(features, axis=0).any():
            return FittedTrees()
        scale, few = min(1.0, rows / 60_000), rows < _FEW_ROWS
        settings = Boosting(
            trees=max(1, round(self.n_estimators * scale ** (0.1 if few else 0.2))),
            leaves=max(min(6, self.num_leaves), round(self.num_leaves * scale ** (0.2 if few else 0.3))),
            learning_rate=self.learning_rate * scale**0.2,
            min_leaf_rows=2 if few else round(8 * scale**0.25),
            # Random thresholds smooth a thin table; a dense one has the rows to place them.
            random_splits=few,
            feature_fraction=1.0 if few else self.feature_fraction,
            robust_scale=self.robust_scale,
            seed=self.random_state,
        )
        return fit_boosted_trees(features, target, settings, curve_rows)


class PlainBoostedRegressor(BoostedRegressor):
    """The same trees on log latency, with no base and no interpolation."""

    _base_kind = "none"


class ForestRegressor(LatencyRegressor):
    """A random forest on log latency."""

    _base_kind = "none"

    def __init__(
        self,
        op: str = "gemm",
        gpu: Gpu | str = "h100_sxm",
        *,
        n_estimators: int = 30,
        max_leaf_nodes: int = 4096,
        random_state: int = 0,
    ) -> None:
        self.op = op
        self.gpu = gpu
        self.n_estimators = n_estimators
        self.max_leaf_nodes = max_leaf_nodes
        self.random_state = random_state

    def _fit_trees(self, features: Floats, target: Floats, curve_rows: _CurveRows) -> FittedTrees:
        sizes = {"n_estimators": self.n_estimators, "max_leaf_nodes": self.max_leaf_nodes}
        return fit_forest(features, target, **sizes, max_features=0.5, random_state=self.random_state)


ESTIMATORS: dict[str, type[LatencyRegressor]] = {
    "boosted": BoostedRegressor,
    "roofline": RooflineRegressor,
    "lightgbm": PlainBoostedRegressor,
    "forest": ForestRegressor,
}
