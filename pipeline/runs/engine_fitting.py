"""Fit engine costs to measured serving runs, and turn held-out errors into ranges."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.special import expit, logit

from opcost.features.ops.declaration import Floats, Ints
from opcost.models.ranges import covering_quantile
from opcost.serving.steady.batch import ServingBatch
from opcost.serving.steady.cycle import schedule
from opcost.serving.step.costs import EngineCosts

NAMES = [field.name for field in fields(EngineCosts)]
_IS_SHARE = np.array([name.endswith(("_share", "_persistence", "clumping")) for name in NAMES])
# Runs do not record how their requests arrived, so little is known beforehand of the costs that describe it.
_OF_ARRIVALS = (
    "tokenize_ms_per_token",
    "wave_share",
    "wave_persistence",
    "paused_wave_persistence",
    "clumping",
    "convoy_share",
)


def _plausible_spread(name: str) -> float:
    """How far a cost may lie from its default, in e-folds."""
    # Memory-bound kernels run in a model as in a benchmark. One machine may differ, which a calibration then finds.
    if name in ("decode_scale", "experts_scale"):
        return 0.025
    if name.endswith("_scale") or name == "dispersal_tokens":
        return 0.15
    # Left free, these two soak up the delays of flags that public runs do not record, and pass them on to everyone.
    if name in ("request_ms", "polling_steps"):
        return 0.4
    if name == "dispersal_sharpness":
        return 0.3
    return 1.8 if name in _OF_ARRIVALS else 1.0


_SPREAD = np.array([_plausible_spread(name) for name in NAMES])
_STEP = 1e-4
_MIN_RANGE = 0.02
# The loss is Cauchy's, on log errors: one well beyond its metric's scale hardly steers the fit.
_TPOT_SCALE = 0.45
_TTFT_SCALE = 0.08
# TTFT also depends on arrival patterns and flags that runs do not record, so it says less.
_TTFT_WEIGHT = 0.8


@dataclass(frozen=True)
class Measurements:
    """Arrays in a batch's order. NaN is a value that was not measured."""

    ttft_ms: Floats
    tpot_ms: Floats
    # How many runs each one counts for.
    weight: Floats | float = 1.0
    # Whether a run records how its requests arrived, which makes its TTFT as sure as its TPOT.
    knows_arrivals: NDArray[np.bool_] | bool = False


def to_vector(costs: EngineCosts) -> Floats:
    """Unbounded coordinates: logs of times and scales, logits of shares."""
    values = np.array([getattr(costs, name) for name in NAMES], dtype=float)
    return np.asarray(np.where(_IS_SHARE, logit(np.clip(values, 1e-6, 1 - 1e-6)), np.log(np.maximum(values, 1e-12))))


def to_costs(vectors: Floats) -> EngineCosts:
    """`vectors` has shape (costs,) or (cases, costs)."""
    values = np.where(_IS_SHARE, expit(vectors), np.exp(vectors))
    columns = values.T if values.ndim > 1 else [float(f"{value:.4g}") for value in values]
    return EngineCosts(**dict(zip(NAMES, columns, strict=True)))


def fit_costs(
    batch: ServingBatch, measured: Measurements, used: NDArray[np.bool_], group: Ints, prior: Floats, pull: float
) -> Floats:
    """Return one vector per group: a shift from `prior` that all groups share, plus each group's own.

    Moving a cost by its plausible spread is penalised like a log error of `pull` on one run.
    """
    groups = int(group.max()) + 1
    membership = np.tile(np.column_stack([np.ones(used.sum()), np.eye(groups)[group[used]]]), (2, 1))

    spreads = np.tile(_SPREAD, (groups + 1, 1))
    ttft_scale = np.where(np.broadcast_to(measured.knows_arrivals, used.shape), _TPOT_SCALE, _TTFT_SCALE)
    robust_scale = np.concatenate([np.full(used.sum(), _TPOT_SCALE), ttft_scale[used]])
    weights = np.tile(np.broadcast_to(measured.weight, used.shape)[used], 2)

    def vectors(shifts: Floats) -> Floats:
        table = shifts.reshape(groups + 1, -1) * spreads
        return np.asarray(prior + table[0] + table[1:])

    def misfit(per_run: Floats) -> Floats:
        result = schedule(batch.stack, batch.work, to_costs(per_run))
        tpot = np.log(result.tpot_ms / measured.tpot_ms)
        ttft = np.log(result.ttft_ms / measured.ttft_ms)
        return np.asarray(np.nan_to_num(np.concatenate([tpot[used], _TTFT_WEIGHT * ttft[used]])))

    def robust(errors: Floats) -> Floats:
        """Squares to the Cauchy loss, so mislabelled runs cannot steer. scipy's `loss` would bend the penalty too."""
        return np.asarray(np.sign(errors) * robust_scale * np.sqrt(weights * np.log1p((errors / robust_scale) ** 2)))

    def residuals(shifts: Floats) -> Floats:
        return np.concatenate([robust(misfit(vectors(shifts)[group])), pull * shifts])

    def jacobian(shifts: Floats) -> Floats:
        # A run depends on its own group's costs only, so one evaluation per cost serves all groups.
        per_run = vectors(shifts)[group]
        here = robust(misfit(per_run))
        slopes = np.column_stack([robust(misfit(per_run + _STEP * move)) - here for move in np.eye(len(NAMES))]) / _STEP
        data = (membership[:, :, None] * slopes[:, None, :] * spreads).reshape(len(here), -1)
        return np.vstack([data, pull * np.eye(len(shifts))])

    return vectors(least_squares(residuals, np.zeros((groups + 1) * len(NAMES)), jacobian, ftol=1e-4, max_nfev=40).x)


def excess_range(measured: Floats, predicted: Floats, op_width: Floats) -> tuple[float, float]:
    """The 5% and 95% points of the log error that the ops' own ranges do not explain."""
    error = np.log(measured / predicted)
    excess = (np.sign(error) * np.sqrt(np.maximum(error**2 - op_width**2, 0)))[np.isfinite(error)]
    low, high = (round(max(covering_quantile(sign * excess, 0.95), _MIN_RANGE), 4) for sign in (-1, 1))
    return -low, high
