"""Fit an adaptation of a predictor to a small table."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from threadpoolctl import threadpool_limits

from opcost.features.op_rows import label_groups
from opcost.features.ops.declaration import Floats
from opcost.features.tables import Table, per_row
from opcost.models.adaptation import Adaptation, coordinates
from opcost.models.bank import OpBank
from opcost.models.base import evaluate_base, term_matrix
from opcost.models.base_fitting import fit_base
from opcost.models.catalog import Source, StoredTable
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


def _process_settings(points: Floats, residuals: Floats) -> tuple[Floats, float, float]:
    """Return (length scales in octaves, signal variance, noise variance)."""
    length_scales = np.full(points.shape[1], 4.0)
    if len(points) < _MIN_ROWS_TO_TUNE:
        return length_scales, 0.15**2, 0.03**2
    kernel = ConstantKernel(0.01, (0.03**2, 0.25)) * Matern(length_scales, (1.0, 50.0), nu=1.5)
    process = GaussianProcessRegressor(kernel + WhiteKernel(0.03**2, (0.01**2, 0.1)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # an axis that does not matter ends at its bound
        fitted = process.fit(points, residuals).kernel_
    return fitted.k1.k2.length_scale, float(fitted.k1.k1.constant_value), float(fitted.k2.noise_level)


def fit_adaptation(table: Table, rows: pd.DataFrame, bank: OpBank) -> Adaptation:
    op, gpu, source = table.op, table.gpu, Source(table.gpu, table.engine, table.version)
    groups = list(label_groups(op, rows))
    log_ms = np.log(rows.latency_ms.to_numpy()[np.concatenate([positions for positions, _ in groups])])
    label_values = [f"{name}={value}" for name in op.labels for value in sorted(rows[name].unique())]
    priors = [bank.predict(op, source, shape).ms for _, shape in groups]
    pairs = zip(groups, priors, strict=True)
    points = np.vstack([coordinates(op, shape, gpu, prior_ms, label_values) for (_, shape), prior_ms in pairs])
    parts = [term_matrix(op, shape, gpu, "terms") for _, shape in groups]
    terms = replace(parts[0], values=np.vstack([part.values for part in parts]))
    base_parameters = fit_base(terms, log_ms, np.zeros(len(rows), dtype=np.int64), seed=0)[0]

    gap = log_ms - np.log(np.concatenate(priors))
    base_gap = gap - log_ms + np.log(evaluate_base(terms, base_parameters)["base_ms"])
    slope = np.mean((gap - gap.mean()) * (base_gap - base_gap.mean())) / (base_gap.var() + 1e-3)
    # The base was fitted on these same rows, so with few of them it looks better than it is.
    base_share = float(np.clip(slope, 0, 1) * len(rows) / (len(rows) + _ROWS_TO_TRUST_BASE))
    offset = float(np.median(gap - base_share * base_gap))
    residuals = gap - base_share * base_gap - offset
    # A Gaussian process would spread one disturbed measurement over all its neighbours.
    reach = _OUTLIER_MEDIANS * max(float(np.median(np.abs(residuals))), 0.02)
    residuals = np.clip(residuals, -reach, reach)
    length_scales, signal_variance, noise_variance = _process_settings(points, residuals)
    limit_ms = np.concatenate([op.hardware_limit_ms(shape, gpu) for _, shape in groups])
    model = Adaptation(
        op=op,
        label_values=label_values,
        base_parameters=base_parameters,
        base_share=base_share,
        offset=offset,
        points=points,
        residuals=residuals,
        length_scales=length_scales,
        signal_variance=signal_variance,
        noise_variance=noise_variance,
        width_per_deviation=_MIN_WIDTH_PER_DEVIATION,
        limit_share=float(min(1, np.min(np.exp(log_ms) / np.maximum(limit_ms, 1e-12)))),
    )
    left_out_deviations = np.abs(model.precision @ residuals) / np.sqrt(np.diag(model.precision))
    # Only the process leaves each row out; the trend and the tuning saw it.
    optimism = 1 + _ROWS_TO_TRUST_BASE / (len(rows) + _ROWS_TO_TRUST_BASE)
    width = optimism * max(covering_quantile(left_out_deviations), _MIN_WIDTH_PER_DEVIATION)
    return replace(model, width_per_deviation=width)


def adapt_table(table: Table, bank: OpBank, seed: int = 0) -> TrainedTable:
    op, rows, source = table.op, table.rows, Source(table.gpu, table.engine, table.version)
    hidden, held_out = hidden_rows(op, rows, "random", seed), None
    with threadpool_limits(1):
        if hidden.any():
            trial = fit_adaptation(table, rows[~hidden], bank)
            predicted_ms = per_row(
                op, rows[hidden], lambda shape: trial.predict(shape, table.gpu, bank.predict(op, source, shape)).ms
            )
            held_out = rows[hidden].assign(predicted_ms=predicted_ms)
        content = adaptation_to_bytes(fit_adaptation(table, rows, bank))
    return TrainedTable(StoredTable(describe(table, held_out, "adaptation"), table.gpu, content), held_out, {})
