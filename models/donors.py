"""Which tables answer for a GPU that has none of its own, and how their answers combine."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opcost.features.ops.declaration import Floats, Ints, Op
from opcost.hardware.gpus import Gpu
from opcost.models.catalog import Lane, generation_distance, size_distance
from opcost.models.ranges import Basis, Latency
from opcost.models.transfer import has_hbm

_MAX_DONORS = 5
# The graphics chips of three generations have the same kind of SM, and so run much the same kernels.
_GRAPHICS_SM_VERSIONS = (86, 89, 120, 121)
_OTHER_GRAPHICS_CHIP = 0.3
_OTHER_MEMORY = 0.25
_REACH_IN_SOFTNESS = 3.5
_FAMILY_DISTANCE = 0.3
# GPUs nearer than this are siblings: one chip with other memory or another clock.
_SIBLING_DISTANCE = 0.2
# The further the nearest donor, the more donors share the answer and the less their own quirks count.
_SOFTNESS = 0.08
_SOFTNESS_PER_DISTANCE = 0.3
_QUIRKS_LOST_PER_DISTANCE = 0.5
# A donor is that much further for each octave between a row and what it measured.
_DISTANCE_PER_OCTAVE = 0.3
_MAX_OCTAVES = 3
# Half-widths in log latency, added in quadrature to the donors' own and to their disagreement.
_WIDTH = 0.08
_WIDTH_PER_DISTANCE = 0.45
_OTHER_VENDOR_WIDTH = 0.5
_NORMAL_90 = 1.645


@dataclass(frozen=True)
class Vote:
    """One lane's answer for the GPU that was asked about."""

    lane: Lane
    entry_numbers: Ints  # which of the lane's entries answered each row
    latency: Latency
    weight: Floats  # of each row; the lanes' add up to 1


def donor_distance(op: Op, wanted: Gpu, measured: Gpu) -> float:
    generation = generation_distance(wanted, measured)
    if wanted.sm_version in _GRAPHICS_SM_VERSIONS and measured.sm_version in _GRAPHICS_SM_VERSIONS:
        generation = min(generation, _OTHER_GRAPHICS_CHIP)
    memory = 0 if has_hbm(wanted) == has_hbm(measured) else _OTHER_MEMORY
    return size_distance(op, wanted, measured) + generation + memory


def family_weights(op: Op, gpus: Mapping[str, Gpu]) -> dict[str, float]:
    """Four GPUs with one chip are one piece of evidence, not four."""
    return {
        name: 1 / sum(math.exp(-donor_distance(op, gpu, other) / _FAMILY_DISTANCE) for other in gpus.values())
        for name, gpu in gpus.items()
    }


def remoteness(op: Op, wanted: Gpu, donor: Gpu) -> float:
    """From 0 for a GPU whose main donor is its sibling to 1."""
    return float(np.clip(donor_distance(op, wanted, donor) - _SIBLING_DISTANCE, 0, 1))


def softness(remote: float) -> float:
    return _SOFTNESS + _SOFTNESS_PER_DISTANCE * remote


def kept_quirks(remote: float) -> float:
    """The share of a donor's departure from the pooled base that carries over."""
    return 1 - _QUIRKS_LOST_PER_DISTANCE * remote


def choose_donors(ranked: Sequence[Lane], remote: float) -> list[Lane]:
    """The lanes that can have a say. A sparse one may yield any row to a dense one, so reach counts from those."""
    dense = [lane for lane in ranked if not lane.entries[0].is_sparse] or list(ranked)
    limit = dense[0].distance + _REACH_IN_SOFTNESS * softness(remote)
    chosen = [lane for lane in dense if lane.distance < limit][:_MAX_DONORS]
    return [lane for lane in ranked if lane in chosen or (lane not in dense and lane.distance < limit)]


def row_distances(lane: Lane, octaves_away: Floats) -> Floats:
    return lane.distance + _DISTANCE_PER_OCTAVE * np.minimum(octaves_away, _MAX_OCTAVES)


def home_share(octaves_away: Floats, octaves_outside: Floats, gpu_distance: float) -> Floats:
    """The weight of a sparse table of the GPU's own vendor. It fades slowly between its shapes, fast beyond them."""
    return np.exp(-octaves_away / 2 - 2 * octaves_outside - gpu_distance)


def combine(votes: Sequence[Vote], distance: Floats | float, other_vendor_share: Floats | float) -> Latency:
    """A geometric mean. The range grows with the lanes' disagreement and, unless it is 0, with their `distance`."""
    weights = np.array([vote.weight for vote in votes])
    log_ms = np.log([vote.latency.ms for vote in votes])
    centre = (weights * log_ms).sum(axis=0)
    spreads = np.square([vote.latency.log_width for vote in votes]) + (_NORMAL_90 * (log_ms - centre)) ** 2
    variance = (weights * spreads).sum(axis=0)
    is_borrowed = np.asarray(distance) > 0
    variance += np.where(is_borrowed, (_WIDTH + _WIDTH_PER_DISTANCE * np.minimum(distance, 2)) ** 2, 0)
    variance += other_vendor_share * _OTHER_VENDOR_WIDTH**2
    basis = np.min([vote.latency.basis for vote in votes], axis=0)
    return Latency(
        np.exp(centre), np.sqrt(variance), np.where(is_borrowed, np.maximum(basis, Basis.TRANSFERRED), basis)
    )
