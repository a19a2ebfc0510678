"""The physical base: serial costs plus a soft maximum of compute and memory costs, each with a fitted weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from opcost.errors import InputError
from opcost.features.ops.declaration import LAUNCH_MS, Floats, Op, Shape, Terms, compute_ms, memory_ms
from opcost.hardware.gpus import Gpu

BaseKind = Literal["terms", "roofline", "none"]
Column = TypeVar("Column")


class GroupSums(NamedTuple):
    serial_ms: Floats
    compute_ms: Floats
    memory_ms: Floats
    exponent: Floats  # of the soft maximum


@dataclass(frozen=True)
class TermMatrix:
    """`values` has shape (rows, terms): the serial terms, then compute from `compute_start`, then memory."""

    values: Floats
    compute_start: int
    memory_start: int

    def group_sums(self, parameters: Floats) -> GroupSums:
        """`parameters` has shape (terms + 1,) or (rows, terms + 1): log weights, then log(exponent - 1)."""
        scaled = np.exp(parameters)
        weighted = self.values * scaled[..., :-1]
        sums = np.add.reduceat(weighted, [0, self.compute_start, self.memory_start], axis=1)
        return GroupSums(sums[:, 0], sums[:, 1], sums[:, 2], 1 + scaled[..., -1])


def soft_maximum(first: Floats, second: Floats, exponent: Floats) -> Floats:
    """The p-norm: a sum at 1, a maximum as the exponent grows."""
    larger = np.maximum(first, second)
    return np.asarray(larger * (1 + (np.minimum(first, second) / larger) ** exponent) ** (1 / exponent))


def pick_stored(op: Op, declared: Mapping[str, Column], stored_names: Sequence[str]) -> list[Column]:
    """The terms or features that a stored model was fitted with, in its order."""
    try:
        return [declared[name] for name in stored_names]
    except KeyError as error:
        raise InputError(
            f"the predictor's {op.name} model reads {error}, which this opcost does not compute. A newer release or"
            " changed code fitted it: upgrade, or fit it again."
        ) from error


def term_names(op: Op, gpu: Gpu) -> tuple[str, ...]:
    return op.stored_terms or tuple(op.terms(op.any_shape(), gpu).by_name())


def _roofline_terms(op: Op, shape: Shape, gpu: Gpu) -> Terms:
    work = op.work(shape)
    return Terms(
        serial={"launch": LAUNCH_MS},
        compute={"flops": compute_ms(work.flops, gpu, work.pipe)},
        memory={"bytes": memory_ms(work.bytes_moved, gpu)},
    )


def term_matrix(op: Op, shape: Shape, gpu: Gpu, kind: BaseKind) -> TermMatrix:
    if kind == "terms":
        declared = op.terms(shape, gpu).by_name()
        names = op.stored_terms or tuple(declared)
    else:
        declared = _roofline_terms(op, shape, gpu).by_name()
        names = tuple(declared)
    values = np.empty((len(shape[op.sizes[0]]), len(names)))
    for position, column in enumerate(pick_stored(op, declared, names)):
        values[:, position] = column
    groups = [name.partition(".")[0] for name in names]
    return TermMatrix(values, groups.index("compute"), groups.index("memory"))


def evaluate_base(terms: TermMatrix, parameters: Floats) -> dict[str, Floats]:
    """The base's features by name: its time in ms, and the shares that tell the trees which cost dominates."""
    sums = terms.group_sums(parameters)
    base_ms = sums.serial_ms + soft_maximum(sums.compute_ms, sums.memory_ms, sums.exponent)
    return {
        "base_ms": base_ms,
        "serial_share": sums.serial_ms / base_ms,
        "compute_share": sums.compute_ms / (sums.compute_ms + sums.memory_ms),
    }
