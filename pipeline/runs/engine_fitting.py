"""The one fit of engine costs: to the corpus in the pipeline, and to a user's runs in a calibration."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from opcost.features.ops.declaration import Floats, Ints
from opcost.pipeline.runs.estimators import Costs, Estimators
from opcost.progress import progress
from opcost.serving.steady.case_arrays import Flags
from opcost.serving.step.costs import EngineCosts

# Slopes are taken over this share of a cost: far enough that a simulation's chance events do not drown them.
_SLOPE_STEP = -0.15
_LEAST_KEPT = 0.1


@dataclass(frozen=True)
class Belief:
    """How far a cost may plausibly lie from its start, in e-folds: in all engines alike, and in one of them."""

    shared: float
    own: float = 0.0
    # With all others that have this: a machine that is slower or faster throughout.
    together: float = 0.0


def _scaled(costs: EngineCosts, factors: Mapping[str, float]) -> EngineCosts:
    moved = {name: float(f"{getattr(costs, name) * factor:.4g}") for name, factor in factors.items()}
    return replace(
        costs, **{name: min(value, 1) if name.endswith("_share") else value for name, value in moved.items()}
    )


@dataclass(frozen=True, kw_only=True)
class Slopes:
    """The runs' times as linear in the costs, which is nearly exact, since costs add up.

    Simulations are slow, so they run once for each cost. Every fit, whichever runs it leaves out, then reads this.
    """

    beliefs: Mapping[str, Belief]
    at: Costs
    # Each run's place in `at`.
    engine: Ints
    # Of shape (runs, 2), for TPOT and TTFT; and for each cost, the share of those that is proportional to it.
    times_ms: Floats
    shares: Floats


def take_slopes(
    estimators: Estimators, at: Costs, beliefs: Mapping[str, Belief], wanted: Flags, times_ms: Floats | None = None
) -> Slopes:
    """`times_ms` are those of the whole runs, if they are known already."""
    here = estimators.times_ms(at, wanted, in_short=True)
    shares = []
    for name in progress(beliefs, len(beliefs), "Trying each cost"):
        moved = {
            engine: replace(each, **{name: getattr(each, name) * (1 + _SLOPE_STEP)}) for engine, each in at.items()
        }
        shares.append((estimators.times_ms(moved, wanted, in_short=True) / here - 1) / _SLOPE_STEP)
    if times_ms is None:
        times_ms = estimators.times_ms(at, wanted) if estimators.simulates else here
    return Slopes(
        beliefs=beliefs,
        at=at,
        engine=np.array([list(at).index(engine) for engine in estimators.groups]),
        times_ms=times_ms,
        shares=np.nan_to_num(np.stack(shares, axis=-1)),
    )


def fit_costs(
    slopes: Slopes, measured_ms: Floats, weights: Floats, outlier_errors: tuple[float, float], start: Costs
) -> dict[str, EngineCosts]:
    """The most probable costs, given log errors in units of one over the root of their `weights`.

    Both arrays have shape (runs, 2). Errors beyond `outlier_errors` count for less and less, by Cauchy's loss.
    """
    names = list(slopes.beliefs)
    engines = list(slopes.at)
    rows, metrics = np.nonzero((weights > 0) & np.isfinite(slopes.times_ms / measured_ms))
    shares = slopes.shares[rows, metrics]
    errors = np.log(slopes.times_ms / measured_ms)[rows, metrics]
    scale = np.array(outlier_errors)[metrics]
    strength = scale * np.sqrt(weights[rows, metrics])
    # One shift for each cost that all engines share, those of one engine, and one for all. Each is in its spreads.
    spreads = [np.tile(np.diag([each.shared for each in slopes.beliefs.values()]), (len(engines), 1))]
    spreads.append(np.kron(np.eye(len(engines)), np.diag([each.own for each in slopes.beliefs.values()])))
    spreads.append(np.tile([[each.together] for each in slopes.beliefs.values()], (len(engines), 1)))
    design = np.hstack(spreads)
    design = design[:, design.any(axis=0)].reshape(len(engines), len(names), -1)
    offsets = np.array(
        [[(getattr(start[e], n) or 1) / (getattr(slopes.at[e], n) or 1) for n in names] for e in engines]
    )
    engine = slopes.engine[rows]

    def moved(shifts: Floats) -> tuple[Floats, Floats, Floats]:
        parts = shares * (offsets * np.exp(design @ shifts))[engine]
        ratios = np.maximum(1 + (parts - shares).sum(axis=1), _LEAST_KEPT)
        return (errors + np.log(ratios)) / scale, parts, ratios

    def residuals(shifts: Floats) -> Floats:
        scaled = moved(shifts)[0]
        return np.concatenate([strength * np.sign(scaled) * np.sqrt(np.log1p(scaled**2)), shifts])

    def jacobian(shifts: Floats) -> Floats:
        scaled, parts, ratios = moved(shifts)
        squares = scaled**2 + 1e-12
        bend = strength * np.sqrt(squares / np.log1p(squares)) / (1 + squares) / scale / ratios
        by_shift = np.zeros((len(rows), len(shifts)))
        for number, its_design in enumerate(design):
            by_shift[engine == number] = parts[engine == number] @ its_design
        return np.vstack([bend[:, None] * by_shift, np.eye(len(shifts))])

    factors = np.exp(design @ least_squares(residuals, np.zeros(design.shape[-1]), jacobian, ftol=1e-6).x)
    return {
        each: _scaled(start[each], dict(zip(names, own, strict=True)))
        for each, own in zip(engines, factors, strict=True)
    }
