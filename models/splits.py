"""Ways to hide rows. Tables hold one row per shape, so no repeat can straddle a split."""

from __future__ import annotations

from typing import Literal, assert_never

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from opcost.features.ops.declaration import Ints, Op
from opcost.models.grid import distinct_rows

Split = Literal["random", "offgrid", "shapes", "beyond"]
HIDDEN_SHARE = 0.2


def hidden_rows(op: Op, rows: pd.DataFrame, split: Split, seed: int, share: float = HIDDEN_SHARE) -> NDArray[np.bool_]:
    """`random` hides a share of the shapes, and `shapes` a share of the model geometries.

    Along the op's main size, `offgrid` hides every third grid point and `beyond` all above a quarter of the largest.
    """
    sizes = rows[op.sizes[-1]].to_numpy()
    match split:
        case "offgrid":
            return np.isin(sizes, np.unique(sizes)[1 + seed % 3 : -1 : 3])
        case "beyond":
            return np.asarray(sizes > sizes.max() / 4)
        case "shapes":
            return _hide_groups(group_numbers(rows, op.geometry), share, seed)
        case "random":
            return _hide_groups(group_numbers(rows, op.numbers), share, seed)
        case _:
            assert_never(split)


def group_numbers(rows: pd.DataFrame, columns: tuple[str, ...]) -> Ints:
    """A number from 0 for each row, shared by those that agree in `columns`."""
    return distinct_rows([rows[name].to_numpy() for name in columns])[1]


def _hide_groups(group: Ints, share: float, seed: int) -> NDArray[np.bool_]:
    count = group.max() + 1
    return np.isin(group, np.random.default_rng(seed).choice(count, round(share * count), replace=False))
