"""Fit the training constants to measured runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from opcost.context import Context
from opcost.engines.memory import GB
from opcost.features.ops.declaration import Floats
from opcost.spec.cases import TrainingCase
from opcost.training.costs import TrainingCosts
from opcost.training.estimate import resolve_training
from opcost.training.kernels import training_pricer
from opcost.training.memory import footprints, peak_memory
from opcost.training.step_time import StepTimes

Mask = NDArray[np.bool_]
# Each fitted constant, with how far it may plausibly lie from its default, in e-folds.
TIME_SPREADS = {
    "product_scale": 0.1,
    "blackwell_product_scale": 0.15,
    "fp8_product_scale": 0.1,
    "experts_scale": 0.2,
    "flash2_attention": 0.2,
    "cudnn_attention": 0.3,
    "unknown_attention": 0.3,
    "attention_slowdown": 0.2,
    "compiled_passes": 0.3,
    "engine_passes": 0.3,
    "fused_kernel_passes": 0.4,
    "unfused_passes": 0.4,
    "fp8_cast_passes": 0.5,
    "engine_fp8_cast_passes": 0.5,
    "adapter_passes": 0.5,
    "fp32_adapter_passes": 0.5,
    "dequantize_passes": 0.3,
    "layer_launch_ms": 0.4,
    "routing_launch_ms": 0.6,
    "communication_slowdown": 0.3,
    "engine_line_rate": 0.2,
    "all_to_all_slowdown": 0.4,
    "overlap": 0.2,
    "engine_overlap": 0.2,
    "tensor_overlap": 0.2,
    "optimizer_passes": 0.3,
    "accumulation_passes": 0.3,
}
MEMORY_SPREADS = {
    "backward_copies": 0.4,
    "engine_logit_bytes": 0.3,
    "returned_logit_bytes": 0.3,
    "held_input_copies": 0.4,
    "update_copies": 0.3,
}
# No link runs at its full rate, and no traffic hides whole.
_SHARES = ("overlap", "engine_overlap", "tensor_overlap", "engine_line_rate")
_HIGHEST_SHARE = 0.9
# The log error of a typical run. Larger errors count in proportion, not squared.
_TIME_NOISE = 0.03
_MEMORY_NOISE = 0.02
# Runs from one source share its errors, so together they count as at most this many.
_INDEPENDENT_RUNS = 30


class TrainingRuns:
    """Measured runs, ready to be estimated under many sets of constants. A missing measurement is NaN."""

    def __init__(
        self, context: Context, cases: Sequence[TrainingCase], tokens_per_s: Floats, peak_memory_gb: Floats
    ) -> None:
        self.measured_tokens_per_s = tokens_per_s
        self.measured_memory_gb = peak_memory_gb
        self._setups = [resolve_training(context, case)[0] for case in cases]
        self.times = StepTimes(training_pricer(context.bank), self._setups)
        self.expert_parallel = np.array([case.ep > 1 for case in cases])
        self._footprints = [footprints(setup) for setup in self._setups]

    def time_errors(self, costs: TrainingCosts, rows: Mask) -> Floats:
        return np.asarray(np.log(self.times.tokens_per_s(costs)[rows] / self.measured_tokens_per_s[rows]))

    def memory_gb(self, costs: TrainingCosts, rows: Mask) -> Floats:
        peaks = [peak_memory(self._setups[row], costs, self._footprints[row]) for row in np.flatnonzero(rows)]
        return np.array([peak.total / GB for peak in peaks])

    def memory_errors(self, costs: TrainingCosts, rows: Mask) -> Floats:
        return np.asarray(np.log(self.memory_gb(costs, rows) / self.measured_memory_gb[rows]))


def adjusted(
    start: TrainingCosts, spreads: Mapping[str, float], residuals: Callable[[TrainingCosts], Floats]
) -> TrainingCosts:
    """The most probable constants, given residuals in units of their noise and a log-normal belief about each."""

    def shifted(shifts: Floats) -> TrainingCosts:
        moved = zip(spreads.items(), shifts.tolist(), strict=True)
        return replace(start, **{name: getattr(start, name) * math.exp(by * spread) for (name, spread), by in moved})

    highest = [
        math.log(_HIGHEST_SHARE / getattr(start, name)) / spread if name in _SHARES else np.inf
        for name, spread in spreads.items()
    ]
    solution = least_squares(
        lambda shifts: np.concatenate([residuals(shifted(shifts)), shifts]),
        np.zeros(len(spreads)),
        bounds=(-np.inf, highest),
        method="dogbox",
        ftol=1e-4,
    )
    return shifted(solution.x)


def source_weights(sources: NDArray[np.str_]) -> Floats:
    _, position, counts = np.unique(sources, return_inverse=True, return_counts=True)
    return np.asarray(np.minimum(1, _INDEPENDENT_RUNS / counts[position]))


def _robust(errors: Floats, weights: Floats) -> Floats:
    """Residuals whose squares are the soft L1 loss."""
    return np.asarray(errors * np.sqrt(2 * weights / (1 + np.sqrt(1 + errors**2))))


def fit_constants(runs: TrainingRuns, sources: NDArray[np.str_], used: Mask) -> TrainingCosts:
    """Always from the defaults, so that nothing of the runs left out reaches the result."""
    timed = used & np.isfinite(runs.measured_tokens_per_s)
    time_weights = source_weights(sources[timed])
    costs = adjusted(
        TrainingCosts(), TIME_SPREADS, lambda tried: _robust(runs.time_errors(tried, timed) / _TIME_NOISE, time_weights)
    )
    sized = used & np.isfinite(runs.measured_memory_gb)
    size_weights = source_weights(sources[sized])
    return adjusted(
        costs, MEMORY_SPREADS, lambda tried: _robust(runs.memory_errors(tried, sized) / _MEMORY_NOISE, size_weights)
    )
