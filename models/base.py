"""The physical base: serial costs plus a soft maximum of compute and memory costs, each with a fitted weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from opcost.features.gpus import Gpu
from opcost.features.ops.declaration import LAUNCH_MS, Floats, Op, Shape, Terms, compute_ms, memory_ms

BaseKind = Literal["terms", "roofline", "none"]


@dataclass(frozen=True)
class TermMatrix:
    """`values` has shape (rows, terms): the serial terms, then compute from `compute_start`, then memory."""

    values: Floats
    compute_start: int
    memory_start: int

    def group_sums(self, parameters: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return (serial, compute, memory, exponent of the soft maximum).

        `parameters` has shape (terms + 1,) or (rows, terms + 1): log weights, then log(exponent - 1).
        """
        scaled = np.exp(parameters)
        weighted = self.values * scaled[..., :-1]
        serial, compute, memory = np.add.reduceat(weighted, [0, self.compute_start, self.memory_start], axis=1).T
        return serial, compute, memory, 1 + scaled[..., -1]


def soft_maximum(first: Floats, second: Floats, exponent: Floats) -> Floats:
    """The p-norm: a sum at 1, a maximum as the exponent grows."""
    larger = np.maximum(first, second)
    return np.asarray(larger * (1 + (np.minimum(first, second) / larger) ** exponent) ** (1 / exponent))


def term_matrix(op: Op, shape: Shape, gpu: Gpu, kind: BaseKind) -> TermMatrix:
    if kind == "terms":
        terms = op.terms(shape, gpu)
    else:
        work = op.work(shape)
        compute, memory = compute_ms(work.flops, gpu, work.pipe), memory_ms(work.bytes_moved, gpu)
        terms = Terms({"launch": LAUNCH_MS}, {"flops": compute}, {"bytes": memory})
    columns = [*terms.serial.values(), *terms.compute.values(), *terms.memory.values()]
    values = np.empty((len(shape[op.sizes[0]]), len(columns)))
    for position, column in enumerate(columns):
        values[:, position] = column
    return TermMatrix(values, len(terms.serial), len(terms.serial) + len(terms.compute))


def evaluate_base(terms: TermMatrix, parameters: Floats) -> dict[str, Floats]:
    """The base in ms, and the shares that tell the trees which cost dominates."""
    serial, compute, memory, exponent = terms.group_sums(parameters)
    base_ms = serial + soft_maximum(compute, memory, exponent)
    return {"base_ms": base_ms, "serial_share": serial / base_ms, "compute_share": compute / (compute + memory)}
