"""Tree ensembles as plain arrays, evaluated with NumPy alone."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Floats
from opcost.models.grid import chunks_of

MAX_LEAVES = 64
NO_SPLIT = 255
_ALL_LEAVES = np.uint64(2**64 - 1)
_CHUNK_CELLS = 2**15  # keeps a chunk's masks in the CPU cache
_CACHED_MASK_TABLES = 32


@dataclass(frozen=True, eq=False)
class BoostedTrees:
    """Trees of at most 64 leaves, numbered left to right. Split i lies between leaves i and i + 1.

    Each feature's bin selects, per tree, a bit mask of the leaves that are still reachable. The leftmost bit
    that survives all masks is the row's leaf (Lucchese et al., "QuickScorer", 2015), so nothing walks a tree.
    """

    edges: NDArray[np.float32]  # all features' bin edges, end to end
    edge_counts: NDArray[np.uint8]  # (features,)
    split_feature: NDArray[np.uint8]  # (trees, 63)
    split_edge: NDArray[np.uint8]  # (trees, 63)
    left_leaves: NDArray[np.uint8]  # (trees, 63)
    leaf_level: NDArray[np.int8]  # (trees, 64)
    leaf_scale: NDArray[np.float32]  # (trees, 2): a leaf's value is offset + step * level

    def predict(self, features: Floats) -> Floats:
        """`features` has shape (rows, features)."""
        masks, leaf_values = _mask_table(self)
        starts = np.concatenate([[0], np.cumsum(self.edge_counts, dtype=np.int64)])
        mask_rows = [
            starts[column] + column + np.searchsorted(self.edges[starts[column] : starts[column + 1]], values)
            for column, values in enumerate(features.T.astype(np.float32))
            if self.edge_counts[column] or column == 0
        ]
        first_leaf = np.arange(len(self.leaf_level), dtype=np.int32) * MAX_LEAVES - 1
        total = np.empty(len(features))
        for part in chunks_of(len(features), max(1, _CHUNK_CELLS // len(first_leaf))):
            reachable = masks[mask_rows[0][part]]
            for rows in mask_rows[1:]:
                reachable &= masks[rows[part]]
            leaves = np.bitwise_count(reachable ^ (reachable - np.uint64(1))) + first_leaf
            total[part] = leaf_values.take(leaves).sum(axis=1)
        return total


@lru_cache(maxsize=_CACHED_MASK_TABLES)
def _mask_table(trees: BoostedTrees) -> tuple[NDArray[np.uint64], Floats]:
    """Masks of shape (bins of all features, trees), and the flat leaf values. They take up to 10 MB."""
    starts = np.concatenate([[0], np.cumsum(trees.edge_counts.astype(np.int64) + 1)])
    tree_count = len(trees.leaf_level)
    # Pages of their own go back to the system when they are freed, which the heap's do not.
    pages = mmap.mmap(-1, 8 * max(int(starts[-1]) * tree_count, 1), access=mmap.ACCESS_COPY)
    masks = np.ndarray((starts[-1], tree_count), np.uint64, pages)
    masks.fill(_ALL_LEAVES)
    tree, split = np.nonzero(trees.split_feature != NO_SPLIT)
    width = trees.left_leaves[tree, split].astype(np.uint64)
    left = ((np.uint64(1) << width) - np.uint64(1)) << (split.astype(np.uint64) + np.uint64(1) - width)
    first_bin_on_right = starts[trees.split_feature[tree, split]] + trees.split_edge[tree, split] + 1
    np.bitwise_and.at(masks.reshape(-1), first_bin_on_right * tree_count + tree, ~left)
    for start, end in zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True):
        for row in range(start + 1, end):  # twice as fast as `accumulate` down the rows
            masks[row] &= masks[row - 1]
    offset, step = trees.leaf_scale.astype(float).T
    return masks, (offset[:, None] + step[:, None] * trees.leaf_level).ravel()


def forget_masks() -> None:
    """For a program that lives long, and keeps the curves that it needs."""
    _mask_table.cache_clear()


@dataclass(frozen=True, eq=False)
class DeepTrees:
    """The mean of trees of any size, for the random forest baseline. A leaf points to itself."""

    roots: NDArray[np.int32]
    node_feature: NDArray[np.uint8]
    node_threshold: NDArray[np.float32]
    node_children: NDArray[np.int32]  # (nodes, 2)
    node_value: NDArray[np.float32]

    def predict(self, features: Floats) -> Floats:
        values = features.astype(np.float32)
        rows = np.arange(len(features))[:, None]
        nodes = np.tile(self.roots, (len(features), 1))
        while True:
            goes_right = values[rows, self.node_feature[nodes]] > self.node_threshold[nodes]
            following = self.node_children[nodes, goes_right.astype(int)]
            if np.array_equal(following, nodes):
                return np.asarray(self.node_value[nodes].mean(axis=1, dtype=float))
            nodes = following


Trees = BoostedTrees | DeepTrees


def trees_from_arrays(arrays: Mapping[str, Any]) -> Trees | None:
    for kind in (BoostedTrees, DeepTrees):
        if fields(kind)[0].name in arrays:
            return kind(*(arrays[field.name] for field in fields(kind)))
    return None
