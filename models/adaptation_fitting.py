"""Fit an adaptation of a predictor to a small table."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from threadpoolctl import threadpool_limits

from opcost.features.ops.declaration import Floats
from opcost.files.op_tables.rows import label_groups
from opcost.files.op_tables.tables import OpTable, per_row
from opcost.models.adaptation import Adaptation, coordinates
from opcost.models.bank import OpBank
from opcost.models.base import evaluate_base, term_matrix
from opcost.models.base_fitting import fit_base
from opcost.models.catalog import Runtime, StoredTable
from opcost.models.ranges import covering_quantile
from opcost.models.serialization import adaptation_to_bytes
from opcost.models.splits import hidden_rows
from opcost.models.training import TrainedTable, describe

# Above this, a table gets trees of its own.
MAX_ADAPTED_ROWS = 600
_MIN_ROWS_TO_TUNE = 12
_OUTLIER_MEDIANS = 5
_ROWS_TO_TRUST_BASE = 20
_MIN_WIDTH_PER_DEVIATION = 1.645


@dataclass(frozen=True)
class _Process:
    length_scales: Floats  # in octaves
    signal_variance: float
    noise_variance: float


@dataclass(frozen=True)
class _Trend:
    base_share: float
    offset: float
    residuals: Floats


def _tune_process(points: Floats, residuals: Floats) -> _Process:
    length_scales = np.full(points.shape[1], 4.0)
    if len(points) < _MIN_ROWS_TO_TUNE:
        return _Process(length_scales, signal_variance=0.15**2, noise_variance=0.03**2)
    kernel = ConstantKernel(0.01, (0.03**2, 0.25)) * Matern(length_scales, (1.0, 50.0), nu=1.5)
    process = GaussianProcessRegressor(kernel + WhiteKernel(0.03**2, (0.01**2, 0.1)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # an axis that does not matter ends at its bound
        fitted = process.fit(points, residuals).kernel_
    return _Process(fitted.k1.k2.length_scale, float(fitted.k1.k1.constant_value), float(fitted.k2.noise_level))


def _fit_trend(gap: Floats, base_gap: Floats) -> _Trend:
    """Regress the rows' log distance from the prior on the refitted base's."""
    slope = np.mean((gap - gap.mean()) * (base_gap - base_gap.mean())) / (base_gap.var() + 1e-3)
    # The base was fitted on these same rows, so with few of them it looks better than it is.
    base_share = float(np.clip(slope, 0, 1) * len(gap) / (len(gap) + _ROWS_TO_TRUST_BASE))
    offset = float(np.median(gap - base_share * base_gap))
    residuals = gap - base_share * base_gap - offset
    # A Gaussian process would spread one disturbed measurement over all its neighbours.
    reach = _OUTLIER_MEDIANS * max(float(np.median(np.abs(residuals))), 0.02)
    return _Trend(base_share, offset, np.clip(residuals, -reach, reach))


def fit_adaptation(table: OpTable, rows: pd.DataFrame, bank: OpBank) -> Adaptation:
    """Learn how `rows` depart from what `bank` predicts: first a physical trend, then a process around it."""
    op = table.op
    gpu = table.gpu
    runtime = Runtime(gpu, table.engine, table.version)
    groups = list(label_groups(op, rows))
    shapes = [shape for _, shape in groups]
    log_ms = np.log(rows.latency_ms.to_numpy()[np.concatenate([positions for positions, _ in groups])])
    label_values = [f"{name}={value}" for name in op.labels for value in sorted(rows[name].unique())]
    priors_ms = [bank.predict(op, runtime, shape).ms for shape in shapes]
    pairs = zip(shapes, priors_ms, strict=True)
    points = np.vstack([coordinates(op, shape, gpu, prior_ms, label_values) for shape, prior_ms in pairs])
    parts = [term_matrix(op, shape, gpu, "terms") for shape in shapes]
    terms = replace(parts[0], values=np.vstack([part.values for part in parts]))
    base_parameters = fit_base(terms, log_ms, np.zeros(len(rows), dtype=np.int64), seed=0)[0]

    log_prior_ms = np.log(np.concatenate(priors_ms))
    log_base_ms = np.log(evaluate_base(terms, base_parameters)["base_ms"])
    trend = _fit_trend(log_ms - log_prior_ms, log_base_ms - log_prior_ms)
    process = _tune_process(points, trend.residuals)
    limit_ms = np.concatenate([op.hardware_limit_ms(shape, gpu) for shape in shapes])
    model = Adaptation(
        op=op,
        label_values=label_values,
        base_parameters=base_parameters,
        base_share=trend.base_share,
        offset=trend.offset,
        points=points,
        residuals=trend.residuals,
        length_scales=process.length_scales,
        signal_variance=process.signal_variance,
        noise_variance=process.noise_variance,
        width_per_deviation=_MIN_WIDTH_PER_DEVIATION,
        limit_share=float(min(1, np.min(np.exp(log_ms) / np.maximum(limit_ms, 1e-12)))),
    )
    left_out_deviations = np.abs(model.precision @ trend.residuals) / np.sqrt(np.diag(model.precision))
    # Only the process leaves each row out; the trend and the tuning saw it.
    optimism = 1 + _ROWS_TO_TRUST_BASE / (len(rows) + _ROWS_TO_TRUST_BASE)
    width = optimism * max(covering_quantile(left_out_deviations), _MIN_WIDTH_PER_DEVIATION)
    return replace(model, width_per_deviation=width)


def adapt_table(table: OpTable, bank: OpBank, seed: int = 0) -> TrainedTable:
    """Score an adaptation on rows hidden from it, then fit one on all rows."""
    op = table.op
    rows = table.rows
    runtime = Runtime(table.gpu, table.engine, table.version)
    hidden = hidden_rows(op, rows, "random", seed)
    held_out = None
    with threadpool_limits(1):
        if hidden.any():
            trial = fit_adaptation(table, rows[~hidden], bank)
            predicted_ms = per_row(
                op, rows[hidden], lambda shape: trial.predict(shape, table.gpu, bank.predict(op, runtime, shape)).ms
            )
            held_out = rows[hidden].assign(predicted_ms=predicted_ms)
        content = adaptation_to_bytes(fit_adaptation(table, rows, bank))
    return TrainedTable(StoredTable(describe(table, held_out, "adaptation"), table.gpu, content), held_out, {})
