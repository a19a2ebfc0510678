"""The one way from errors on unseen runs to 90% ranges, for serving and training alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from opcost.doubt import Evidence, Widths
from opcost.features.ops.declaration import Floats
from opcost.models.ranges import COVERAGE

_TAIL = (1 - COVERAGE) / 2
# The starting widths count as this many deployments whose errors bear them out.
_PRIOR_DEPLOYMENTS = 4.0
# Moving a width by one e-fold costs as much as this much of one deployment's interval score.
_PULL = 1.0
# Nor may it move further than this, or one cluster of mislabelled runs would widen whichever reason they share.
_LARGEST_SHIFT = 1.0
_HINGE_ROUNDING = 0.02
_LARGEST_FACTOR = 3.0
# Few deployments call for a higher quantile, but not so high that the worst of them alone decides.
_LEAST_TAIL_KEPT = 0.85
# A deployment with few runs shows its error only through their noise.
_RUNS_FOR_HALF_WEIGHT = 4


def deployment_weights(deployments: pd.Series) -> Floats:
    """Runs of one deployment share their error, so together they count as one at most."""
    return np.asarray(1 / (deployments.groupby(deployments).transform("size") + _RUNS_FOR_HALF_WEIGHT), dtype=float)


def interval_score(errors: Floats, below: Floats, above: Floats) -> Floats:
    """A range's width, and 20 times the distance by which it misses. Only the true 90% range minimises its mean."""
    return np.asarray(below + above + (np.maximum(errors - above, 0) + np.maximum(-errors - below, 0)) / _TAIL)


def _one_end(errors: Floats, amounts: Floats, known: Floats, weights: Floats, start: Floats, tail: float) -> Floats:
    """First the widths with the best interval score. Then one factor on all, which leaves `tail` of the errors out."""
    squares = (amounts * start) ** 2

    def loss(shifts: Floats) -> tuple[float, Floats]:
        parts = squares * np.exp(2 * shifts)
        ends = np.sqrt(known**2 + parts.sum(axis=1) + 1e-12)
        misses = (errors - ends) / _HINGE_ROUNDING
        # The hinge is rounded off, so that the loss has a slope.
        score = ends + _HINGE_ROUNDING * np.logaddexp(0, misses) / tail
        slopes = 1 - (1 + np.tanh(misses / 2)) / (2 * tail)
        return weights @ score + _PULL * shifts @ shifts, (weights * slopes / ends) @ parts + 2 * _PULL * shifts

    bounds = [(-_LARGEST_SHIFT, _LARGEST_SHIFT)] * len(start)
    shaped = start * np.exp(minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", bounds=bounds).x)
    own = np.sqrt(amounts**2 @ shaped**2)
    rows = own > 0
    if not rows.any():
        return np.asarray(shaped)
    needed = np.sqrt(np.maximum(np.maximum(errors, 0) ** 2 - known**2, 0))[rows] / own[rows]
    deployments = weights[rows].sum()
    level = min((1 - tail) * (deployments + 1) / deployments, 1 - _LEAST_TAIL_KEPT * tail)
    factor = np.quantile(needed, level, weights=weights[rows], method="inverted_cdf")
    trust = deployments / (deployments + _PRIOR_DEPLOYMENTS)
    factor = np.clip(factor, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR) ** trust
    # The errors say nothing of a reason that none of the runs has.
    return np.asarray(np.where(amounts.any(axis=0), shaped * factor, start))


def fit_widths(
    errors: Floats,
    evidence: Evidence | pd.DataFrame,
    weights: Floats,
    start: Widths,
    known: Sequence[Any] | None = None,
    *,
    symmetric: bool = False,
) -> dict[str, list[float]]:
    """`errors` are log(measured / predicted) of runs that the prediction never saw, or NaN.

    `known` is the part of each run's range that is settled already. Weights count deployments.
    """
    rows = np.isfinite(errors)
    if not rows.any():
        return {reason: list(ends) for reason, ends in start.items()}
    amounts = np.column_stack([np.broadcast_to(evidence.get(reason, 0.0), len(errors)) for reason in start])[rows]
    settled = (
        np.zeros((2, len(errors))) if known is None else np.array([np.broadcast_to(end, len(errors)) for end in known])
    )
    starts = np.array(list(start.values()), dtype=float).T

    def end(side: int, signed: Floats, tail: float) -> Floats:
        return _one_end(signed[rows], amounts, settled[side][rows], weights[rows], starts[side], tail)

    ends = [end(1, np.abs(errors), 2 * _TAIL)] * 2 if symmetric else [end(0, -errors, _TAIL), end(1, errors, _TAIL)]
    return {reason: np.round(pair, 4).tolist() for reason, pair in zip(start, np.transpose(ends), strict=True)}
