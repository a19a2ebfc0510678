"""A correction of an existing predictor, learned from a few of a user's rows.

Trees need hundreds of rows. A Gaussian process on the log ratio needs dozens, and says how sure it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opcost.features.ops.declaration import Floats, Op, Shape
from opcost.hardware.gpus import Gpu
from opcost.models.base import evaluate_base, term_matrix
from opcost.models.grid import chunks_of
from opcost.models.ranges import Basis, Latency

_OUTSIDE_WIDTH = 0.12
_CHUNK_ROWS = 2048


def coordinates(op: Op, shape: Shape, gpu: Gpu, prior_ms: Floats, label_values: list[str]) -> Floats:
    """Shape (rows, axes): the op's numbers, its intensity and the prior in octaves, then one axis per label value."""
    work = op.work(shape)
    numbers = [*(np.minimum(shape[name], 2**24) + 1 for name in op.numbers), work.flops / work.bytes_moved, prior_ms]
    present = {f"{name}={shape[name]}" for name in op.labels}
    return np.column_stack([*np.log2(numbers), *(np.full(len(prior_ms), value in present) for value in label_values)])


def matern(first: Floats, second: Floats) -> Floats:
    squared = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    distance = np.sqrt(3 * np.maximum(squared, 0))
    return np.asarray((1 + distance) * np.exp(-distance))


@dataclass(frozen=True, eq=False, kw_only=True)
class Adaptation:
    op: Op
    label_values: list[str]
    # The trend: the prior moved `base_share` of the way to a base refitted on the user's rows, times exp(offset).
    base_parameters: Floats
    base_share: float
    offset: float
    # The process around it.
    points: Floats  # (rows, axes)
    residuals: Floats
    length_scales: Floats
    signal_variance: float
    noise_variance: float
    width_per_deviation: float
    limit_share: float

    @cached_property
    def precision(self) -> Floats:
        scaled = self.points / self.length_scales
        covariance = self.signal_variance * matern(scaled, scaled) + self.noise_variance * np.eye(len(scaled))
        return np.asarray(np.linalg.inv(covariance), dtype=float)

    def predict(self, shape: Shape, gpu: Gpu, prior: Latency) -> Latency:
        """Correct the `prior`, which the layers below gave for the same rows."""
        base_ms = evaluate_base(term_matrix(self.op, shape, gpu, "terms"), self.base_parameters)["base_ms"]
        trend_ms = prior.ms * (base_ms / prior.ms) ** self.base_share * np.exp(self.offset)
        wanted = coordinates(self.op, shape, gpu, prior.ms, self.label_values)
        correction = np.empty(len(wanted))
        variance = np.empty(len(wanted))
        for rows in chunks_of(len(wanted), _CHUNK_ROWS):
            near = self.signal_variance * matern(wanted[rows] / self.length_scales, self.points / self.length_scales)
            weights = near @ self.precision
            correction[rows] = weights @ self.residuals
            variance[rows] = self.signal_variance + self.noise_variance - (weights * near).sum(axis=1)
        # Below the rows latency flattens to its floor, so an octave there counts half.
        beyond = np.maximum(wanted - self.points.max(axis=0), 0.5 * (self.points.min(axis=0) - wanted))
        outside = np.maximum(beyond[:, : len(self.op.numbers)].max(axis=1), 0)
        limit_ms = self.limit_share ** np.clip(1 - outside / 3, 0, 1) * self.op.hardware_limit_ms(shape, gpu)
        return Latency(
            np.maximum(trend_ms * np.exp(correction), limit_ms),
            np.sqrt(self.width_per_deviation**2 * variance + _OUTSIDE_WIDTH**2 * outside),
            np.where(outside > 1e-9, Basis.EXTRAPOLATED, Basis.MEASURED),
        )
