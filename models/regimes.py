"""Group a table's rows into kernel regimes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from opcost.features.ops.declaration import Ints, Op
from opcost.models.coverage import Coverage, Regime, extent_matrix
from opcost.models.grid import distinct_rows
from opcost.models.splits import group_numbers


@dataclass
class _Team:
    kernels: list[str]
    geometries: set[int]
    shapes: set[int]


def _kernel_teams(op: Op, rows: pd.DataFrame) -> list[list[str]]:
    """Kernels that share a geometry but never a shape are one kernel to a user: the engine picks by size."""
    most_measured_first = rows.kernel.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    kernels = most_measured_first.index.tolist()
    if len(kernels) == 1:
        return [kernels]
    geometry = group_numbers(rows, op.geometry)
    shape = group_numbers(rows, op.numbers)
    teams: list[_Team] = []
    for kernel in kernels:
        own_rows = (rows.kernel == kernel).to_numpy()
        own = _Team([kernel], set(geometry[own_rows].tolist()), set(shape[own_rows].tolist()))
        partners = [team for team in teams if team.geometries & own.geometries and not team.shapes & own.shapes]
        if partners and not op.is_fallback(kernel):
            partners[0].kernels.append(kernel)
            partners[0].shapes |= own.shapes
        else:
            teams.append(own)
    return [team.kernels for team in teams]


def geometry_numbers(op: Op, rows: pd.DataFrame, regime: Ints) -> tuple[Ints, Ints]:
    """Return one row of each regime's geometries, and each row's number among them."""
    return distinct_rows([*(rows[name].to_numpy(dtype=float) for name in reversed(op.geometry)), regime])


def find_regimes(op: Op, rows: pd.DataFrame) -> tuple[Coverage, Ints]:
    """Return the table's coverage and each row's regime: its labels, kernels and variant."""
    numbers = {name: rows[name].to_numpy(dtype=float) for name in op.numbers}
    variant = distinct_rows([np.zeros(len(rows)), *op.variant(numbers)])[1]
    regimes: list[Regime] = []
    regime = np.empty(len(rows), dtype=np.int64)
    for positions in rows.groupby(list(op.labels), sort=True).indices.values():
        group = rows.iloc[positions]
        labels = {name: str(group[name].iloc[0]) for name in op.labels}
        for kernels in _kernel_teams(op, group):
            members = np.asarray(positions)[group.kernel.isin(kernels).to_numpy()]
            for value in np.unique(variant[members]):
                chosen = members[variant[members] == value]
                regime[chosen] = len(regimes)
                regimes.append(Regime(labels, tuple(kernels), len(chosen)))
    first, _ = geometry_numbers(op, rows, regime)
    geometries = np.column_stack([numbers[name][first] for name in op.geometry])
    extents = pd.DataFrame(extent_matrix(op, numbers)).groupby(regime)
    return Coverage(op, regimes, geometries, regime[first], extents.min().to_numpy(), extents.max().to_numpy()), regime
