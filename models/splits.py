"""Ways to hide rows. Tables hold one row per shape, so no repeat can straddle a split."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from opcost.features.ops.declaration import Op
from opcost.models.grid import distinct_rows

SPLITS = ("random", "offgrid", "shapes", "beyond")
HIDDEN_SHARE = 0.2


def hidden_rows(op: Op, rows: pd.DataFrame, split: str, seed: int, share: float = HIDDEN_SHARE) -> NDArray[np.bool_]:
    """`random` hides a share of the shapes, and `shapes` a share of the model geometries.

    Along the op's main size, `offgrid` hides every third grid point and `beyond` all above a quarter of the largest.
    """
    sizes = rows[op.sizes[-1]].to_numpy()
    if split == "offgrid":
        return np.isin(sizes, np.unique(sizes)[1 + seed % 3 : -1 : 3])
    if split == "beyond":
        return np.asarray(sizes > sizes.max() / 4)
    group = distinct_rows([rows[name].to_numpy() for name in (op.geometry if split == "shapes" else op.numbers)])[1]
    count = group.max() + 1
    return np.isin(group, np.random.default_rng(seed).choice(count, round(share * count), replace=False))
