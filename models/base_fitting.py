"""Fit the physical base on relative error, pulling thinly measured regimes toward the whole table."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.models.base import TermMatrix, soft_maximum

_MAX_ROWS = 2000
_ROBUST_SCALE = 0.08
# One e-fold away from the prior costs as much as this log error on one row.
_PULL = 0.06
_PARAMETER_LIMIT = 9.0
_MAX_STEPS = 40
_MAX_STEP_SIZE = 1.5
_ENOUGH_GAIN = 2e-4


class _Trial(NamedTuple):
    """One set of parameters. Errors and gradient have a row for each measurement, then one for each prior."""

    parameters: Floats
    errors: Floats
    gradient: Floats
    loss: float


def _log_base_and_gradient(terms: TermMatrix, parameters: Floats) -> tuple[Floats, Floats]:
    sums = terms.group_sums(parameters)
    exponent = sums.exponent
    overlap_ms = soft_maximum(sums.compute_ms, sums.memory_ms, exponent)
    base_ms = sums.serial_ms + overlap_ms
    compute_part = sums.compute_ms / overlap_ms + 1e-12
    memory_part = sums.memory_ms / overlap_ms + 1e-12
    compute_slope = compute_part ** (exponent - 1)
    memory_slope = memory_part ** (exponent - 1)

    gradient = np.empty((len(base_ms), len(parameters)))
    gradient[:, :-1] = terms.values * np.exp(parameters[:-1])
    gradient[:, terms.compute_start : terms.memory_start] *= compute_slope[:, None]
    gradient[:, terms.memory_start : -1] *= memory_slope[:, None]
    entropy = compute_slope * compute_part * np.log(compute_part) + memory_slope * memory_part * np.log(memory_part)
    gradient[:, -1] = overlap_ms * entropy * (exponent - 1) / exponent
    return np.log(base_ms), gradient / base_ms[:, None]


def _softened(errors: Floats) -> Floats:
    """The soft L1 loss of each row: quadratic in small errors, linear in large ones."""
    return np.sqrt(1 + (errors / _ROBUST_SCALE) ** 2)


def _fit(terms: TermMatrix, log_latency: Floats, prior: Floats) -> Floats:
    """Levenberg-Marquardt on the normal equations. SciPy's robust solver takes an SVD a step, and thrice the time."""
    identity = np.eye(len(prior))

    def try_out(parameters: Floats) -> _Trial:
        log_base, gradient = _log_base_and_gradient(terms, parameters)
        errors = np.concatenate([log_base - log_latency, _PULL * (parameters - prior)])
        return _Trial(parameters, errors, np.vstack([gradient, _PULL * identity]), float((_softened(errors) - 1).sum()))

    best = try_out(prior)
    damping = 1e-4 * len(log_latency)
    for _ in range(_MAX_STEPS):
        weighted = best.gradient.T / _softened(best.errors)
        step = np.linalg.solve(weighted @ best.gradient + damping * identity, -weighted @ best.errors)
        step = np.clip(step, -_MAX_STEP_SIZE, _MAX_STEP_SIZE)
        trial = try_out(np.clip(best.parameters + step, -_PARAMETER_LIMIT, _PARAMETER_LIMIT))
        if not trial.loss < best.loss:
            damping = 8 * damping + 1e-3
            continue
        converged = trial.loss > best.loss * (1 - _ENOUGH_GAIN)
        best = trial
        damping /= 3
        if converged:
            break
    return best.parameters


def fit_base(terms: TermMatrix, log_latency: Floats, regime: Ints, seed: int) -> Floats:
    """Return parameters of shape (regimes, terms + 1), rounded as an export stores them."""
    rng = np.random.default_rng(seed)

    def fit_rows(rows: Ints, prior: Floats) -> Floats:
        if len(rows) > _MAX_ROWS:
            rows = rng.choice(rows, _MAX_ROWS, replace=False)
        return _fit(replace(terms, values=terms.values[rows]), log_latency[rows], prior)

    pooled = fit_rows(np.arange(len(regime)), np.zeros(terms.values.shape[1] + 1))
    return np.round([fit_rows(np.flatnonzero(regime == number), pooled) for number in range(regime.max() + 1)], 3)
