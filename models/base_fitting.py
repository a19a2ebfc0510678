"""Fit the physical base on relative error, pulling thinly measured regimes toward the whole table."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from opcost.features.ops.declaration import Floats, Ints
from opcost.models.base import TermMatrix, soft_maximum

_MAX_ROWS = 2000
_ROBUST_SCALE = 0.08
# One e-fold away from the prior costs as much as this log error on one row.
_TABLE_PULL = 0.06
_REGIME_PULL = 0.06
_PARAMETER_LIMIT = 9.0


def _log_base_and_gradient(terms: TermMatrix, parameters: Floats) -> tuple[Floats, Floats]:
    serial, compute, memory, exponent = terms.group_sums(parameters)
    overlap = soft_maximum(compute, memory, exponent)
    base_ms = serial + overlap
    gradient = np.empty((len(base_ms), len(parameters)))
    gradient[:, :-1] = terms.values * np.exp(parameters[:-1])
    compute_part, memory_part = compute / overlap + 1e-12, memory / overlap + 1e-12
    gradient[:, terms.compute_start : terms.memory_start] *= (compute_part ** (exponent - 1))[:, None]
    gradient[:, terms.memory_start : -1] *= (memory_part ** (exponent - 1))[:, None]
    entropy = compute_part**exponent * np.log(compute_part) + memory_part**exponent * np.log(memory_part)
    gradient[:, -1] = overlap * entropy * (exponent - 1) / exponent
    return np.log(base_ms), gradient / base_ms[:, None]


def _fit(terms: TermMatrix, log_latency: Floats, prior: Floats, pull: float) -> Floats:
    def residuals(parameters: Floats) -> Floats:
        bounded = np.clip(parameters, -_PARAMETER_LIMIT, _PARAMETER_LIMIT)
        log_base, last["gradient"] = _log_base_and_gradient(terms, bounded)
        return np.concatenate([log_base - log_latency, pull * (parameters - prior)])

    last: dict[str, Floats] = {}
    solution = least_squares(
        residuals,
        prior + 0.1,  # the first trust region is as large as the start vector, so zero would stall it
        jac=lambda _: np.vstack([last["gradient"], pull * np.eye(len(prior))]),
        loss="soft_l1",
        f_scale=_ROBUST_SCALE,
        max_nfev=40,
        ftol=1e-4,
    )
    return np.asarray(np.clip(solution.x, -_PARAMETER_LIMIT, _PARAMETER_LIMIT))


def fit_base(terms: TermMatrix, log_latency: Floats, regime: Ints, seed: int) -> Floats:
    """Return parameters of shape (regimes, terms + 1), rounded as an export stores them."""
    rng = np.random.default_rng(seed)

    def fit_rows(rows: Ints, prior: Floats, pull: float) -> Floats:
        rows = rng.choice(rows, _MAX_ROWS, replace=False) if len(rows) > _MAX_ROWS else rows
        return _fit(replace(terms, values=terms.values[rows]), log_latency[rows], prior, pull)

    pooled = fit_rows(np.arange(len(regime)), np.zeros(terms.values.shape[1] + 1), _TABLE_PULL)
    regimes = range(regime.max() + 1)
    return np.round([fit_rows(np.flatnonzero(regime == number), pooled, _REGIME_PULL) for number in regimes], 3)
