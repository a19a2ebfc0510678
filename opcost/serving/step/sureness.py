"""How sure a time made of engine steps is, and the least that the data sheet allows for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from opcost.features.ops.declaration import Floats
from opcost.serving.forward.calls import PARTS
from opcost.serving.forward.curves import BASIS, BOUND, WIDTH, CurveStack
from opcost.serving.forward.pricing import overall_basis
from opcost.serving.step.time import StepLoad, read_tables, total_ms


@dataclass(frozen=True, kw_only=True)
class Steps:
    """`count` equal steps, and each part's time in one of them."""

    count: Floats
    load: StepLoad
    parts: dict[str, Floats]

    @property
    def step_ms(self) -> Floats:
        return total_ms(self.parts)

    @property
    def summed_parts(self) -> dict[str, Floats]:
        return {part: ms * self.count for part, ms in self.parts.items()}


@dataclass(frozen=True)
class Sureness:
    """The ops' own log half-width and basis, weighted by the time that each part takes."""

    log_width: Floats
    basis: Floats


def sureness(stack: CurveStack, kinds_of_step: Sequence[Steps]) -> Sureness:
    times_ms = []
    widths = []
    bases = []
    for steps in kinds_of_step:
        part_widths = read_tables(stack, steps.load, WIDTH)
        part_bases = read_tables(stack, steps.load, BASIS)
        for part in PARTS:
            times_ms.append(steps.parts[part] * steps.count)
            widths.append(part_widths[part])
            bases.append(part_bases[part])
    weights = np.array(times_ms)
    return Sureness((weights * widths).sum(axis=0) / weights.sum(axis=0), overall_basis(weights, np.array(bases)))


def range_factors(log_range: ArrayLike, op_width: ArrayLike) -> tuple[Floats, Floats]:
    """Multipliers for the two ends. `log_range` has shape (2,) or (2, cases)."""
    below, above = np.asarray(log_range)
    return np.exp(-np.hypot(below, op_width)), np.exp(np.hypot(above, op_width))


def bound_ms(stack: CurveStack, load: StepLoad) -> Floats:
    """The step with every kernel at the GPU's peak bandwidth or arithmetic. No range may reach below it."""
    return total_ms(read_tables(stack, load, BOUND))
