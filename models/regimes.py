"""Group a table's rows into kernel regimes."""

from __future__ import annotations

import numpy as np
import pandas as pd

from opcost.features.ops.declaration import Ints, Op
from opcost.models.coverage import Coverage, Regime, extent_matrix
from opcost.models.grid import distinct_rows


def _kernel_teams(op: Op, rows: pd.DataFrame) -> list[list[str]]:
    """Kernels that share a geometry but never a shape are one kernel to a user: the engine picks by size."""
    kernels = rows.kernel.value_counts().sort_index().sort_values(ascending=False, kind="stable").index.tolist()
    if len(kernels) == 1:
        return [kernels]
    keys = [distinct_rows([rows[name].to_numpy() for name in names])[1] for names in (op.geometry, op.numbers)]
    teams: list[tuple[list[str], set[int], set[int]]] = []
    for kernel in kernels:
        geometries, shapes = (set(key[(rows.kernel == kernel).to_numpy()].tolist()) for key in keys)
        rival = any(part in kernel for part in op.fallback_kernels)
        team = next((team for team in teams if team[1] & geometries and not team[2] & shapes and not rival), None)
        if team is None:
            teams.append(([kernel], geometries, shapes))
        else:
            team[0].append(kernel)
            team[2].update(shapes)
    return [team[0] for team in teams]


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
