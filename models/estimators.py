"""scikit-learn estimators for one table. `X` is its rows (labels, `kernel`, numbers); `y` is latency in ms."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import RandomForestRegressor
from sklearn.utils.validation import check_is_fitted

from opcost.features.matrix import BASE_FEATURES, FeatureSet, shape_features
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Floats, Ints, Op
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import label_groups
from opcost.files.op_tables.tables import per_row
from opcost.hardware.gpus import Gpu
from opcost.models.base import BaseKind, TermMatrix, evaluate_base, term_matrix
from opcost.models.base_fitting import fit_base
from opcost.models.grid import filling_knots, measured_knots
from opcost.models.regimes import find_regimes, geometry_numbers
from opcost.models.table_model import TableModel
from opcost.models.tree_fitting import Boosting, CurveRows, FittedTrees, fit_boosted_trees, fit_forest

_MIN_ROWS_FOR_TREES = 8
_FEW_ROWS = 3000
_FULL_SIZE_ROWS = 60_000
_ROWS_TO_CHECK = 2000
_MAX_COST_OF_MONOTONY = 0.002
_ALL_FEATURES = FeatureSet()


def table_terms(op: Op, rows: pd.DataFrame, gpu: Gpu, kind: BaseKind) -> TermMatrix:
    """The terms of rows with any labels, in the rows' order."""
    groups = list(label_groups(op, rows))
    parts = [term_matrix(op, shape, gpu, kind) for _, shape in groups]
    order = np.argsort(np.concatenate([positions for positions, _ in groups]))
    return replace(parts[0], values=np.vstack([part.values for part in parts])[order])


def table_features(op: Op, rows: pd.DataFrame, gpu: Gpu) -> pd.DataFrame:
    """The features of rows with any labels, in the precision that the trees read."""
    parts = [
        pd.DataFrame(shape_features(op, shape, gpu), index=positions) for positions, shape in label_groups(op, rows)
    ]
    return pd.concat(parts).sort_index().astype(np.float32).set_axis(rows.index)


class LatencyRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Fits `model_`, the exportable form, and `feature_importances_`, a share by feature name.

    Features are read from the columns of `X` where it has them all, and otherwise computed. A model type says which
    base it stands on and overrides `_fit_trees`. The arguments of its constructor are its settings.
    """

    _base_kind: ClassVar[BaseKind]

    def __init__(
        self,
        op: str = "gemm",
        gpu: Gpu | str = "h100_sxm",
        *,
        features: FeatureSet = _ALL_FEATURES,
        random_state: int = 0,
    ) -> None:
        self.op = op
        self.gpu = gpu
        self.features = features
        self.random_state = random_state

    def fit(self, X: pd.DataFrame, y: ArrayLike) -> Self:
        """Fit the base to each kernel regime, then the trees to the log of what the base leaves unexplained."""
        op = OPS[self.op]
        gpu = find_gpu(self.gpu)
        latency_ms = np.asarray(y, dtype=float)
        coverage, regime = find_regimes(op, X)
        limit_ms = per_row(op, X, lambda shape: op.hardware_limit_ms(shape, gpu))
        limit_share = np.ones(len(coverage.regimes))
        np.minimum.at(limit_share, regime, latency_ms / np.maximum(limit_ms, 1e-12))

        names = self.features.names(op, gpu)
        if self._base_kind == "none":
            names = tuple(name for name in names if name not in BASE_FEATURES)
            base_parameters = np.zeros((len(coverage.regimes), 0))
            from_base = {}
            target = np.log(latency_ms)
        else:
            terms = table_terms(op, X, gpu, self._base_kind)
            base_parameters = fit_base(terms, np.log(latency_ms), regime, self.random_state)
            from_base = evaluate_base(terms, base_parameters[regime])
            target = np.log(latency_ms / from_base["base_ms"])
        model = TableModel(
            gpu=gpu,
            coverage=coverage,
            base_kind=self._base_kind,
            base_parameters=base_parameters,
            feature_names=names,
            limit_share=limit_share,
        )

        columns = X if set(names) <= {*X.columns, *from_base} else table_features(op, X, gpu)
        inputs = columns.assign(**from_base)[list(names)].assign(**model.label_codes(regime))
        fitted = self._fit_trees(inputs.to_numpy(dtype=np.float32), target, self._curve_rows(op, X, regime))
        self.model_ = replace(model, trees=fitted.trees, curves=fitted.curves)
        self.feature_importances_ = dict(zip(inputs.columns, map(float, fitted.importances), strict=False))
        if self._base_kind == "terms":
            self.model_ = _interpolating(self.model_, X)
            if self._contradicts_monotony(X, latency_ms):
                self.model_ = replace(self.model_, monotone=False)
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

    def _curve_rows(self, op: Op, X: pd.DataFrame, regime: Ints) -> CurveRows | None:
        if not op.tuned_per_geometry or self._base_kind != "terms":
            return None
        return CurveRows(geometry_numbers(op, X, regime)[1], X[op.sizes[0]].to_numpy(dtype=float))

    def _fit_trees(self, features: Floats, target: Floats, curve_rows: CurveRows | None) -> FittedTrees:
        return FittedTrees()


def _interpolating(model: TableModel, rows: pd.DataFrame) -> TableModel:
    op = model.op
    knots = {name: measured_knots(rows[name].to_numpy(dtype=float)) for name in op.sizes + op.smooth_geometry}
    if not op.repeats_work_across_sizes:
        return replace(model, knots=knots)
    return replace(model, knots=knots, filling_knots=filling_knots(knots[op.sizes[-1]]))


class RooflineRegressor(LatencyRegressor):
    """A fitted launch floor, compute efficiency and memory efficiency per kernel regime."""

    _base_kind = "roofline"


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
        feature_fraction: float = 0.45,
        robust_scale: float = 0.05,
        features: FeatureSet = _ALL_FEATURES,
        random_state: int = 0,
    ) -> None:
        super().__init__(op, gpu, features=features, random_state=random_state)
        self.n_estimators = n_estimators
        self.num_leaves = num_leaves
        self.learning_rate = learning_rate
        self.feature_fraction = feature_fraction
        self.robust_scale = robust_scale

    def _fit_trees(self, features: Floats, target: Floats, curve_rows: CurveRows | None) -> FittedTrees:
        rows = len(target)
        base_must_do = rows < _MIN_ROWS_FOR_TREES and self._base_kind != "none"
        if base_must_do or not np.ptp(features, axis=0).any():
            return FittedTrees()
        return fit_boosted_trees(features, target, self._boosting(rows), curve_rows)

    def _boosting(self, rows: int) -> Boosting:
        scale = min(1.0, rows / _FULL_SIZE_ROWS)
        few = rows < _FEW_ROWS
        return Boosting(
            trees=max(1, round(self.n_estimators * scale ** (0.05 if few else 0.2))),
            leaves=max(min(6, self.num_leaves), round(self.num_leaves * scale ** (0.2 if few else 0.3))),
            learning_rate=self.learning_rate * scale**0.2,
            min_leaf_rows=2 if few else round(8 * scale**0.25),
            # Random thresholds smooth a thin table; a dense one has the rows to place them.
            random_splits=few,
            feature_fraction=1.0 if few else self.feature_fraction,
            leaf_shrinkage=5.0 if few else 2.0,
            robust_scale=self.robust_scale,
            seed=self.random_state,
        )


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
        features: FeatureSet = _ALL_FEATURES,
        random_state: int = 0,
    ) -> None:
        super().__init__(op, gpu, features=features, random_state=random_state)
        self.n_estimators = n_estimators
        self.max_leaf_nodes = max_leaf_nodes

    def _fit_trees(self, features: Floats, target: Floats, curve_rows: CurveRows | None) -> FittedTrees:
        forest = RandomForestRegressor(
            self.n_estimators, max_leaf_nodes=self.max_leaf_nodes, max_features=0.5, random_state=self.random_state
        )
        return fit_forest(forest, features, target)


# A name here is all that `model=NAME` and `opcost fit --model NAME` need.
ESTIMATORS: dict[str, type[LatencyRegressor]] = {
    "boosted": BoostedRegressor,
    "roofline": RooflineRegressor,
    "lightgbm": PlainBoostedRegressor,
    "forest": ForestRegressor,
}
