"""Find single geometries at which a table is several times as slow as its neighbours."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.declaration import Floats, Op
from opcost.models.catalog import Entry, labels_of, nearest_labels
from opcost.models.probes import measured_ms, shared_numbers
from opcost.models.table_model import TableModel

_STEPS = 4
# Engines' kernels honestly differ by up to about two times.
AGREE = 1.5
SLOWER_THAN_MOST = 2.5
SLOWER_THAN_BF16 = 1.75
# Labels nearer than this differ at most in a dtype of the same width, or in a like routing.
_LIKE_FORMAT = 0.85

# Labels, and the numbers of a geometry.
_Key = tuple[str | None, tuple[float, ...]]


def wider_twins(op: Op, joined: str, entry: Entry) -> list[str]:
    """The table's other labels that differ only in a format which is no narrower, and so should be no faster."""
    name = op.dtype_label
    labels = labels_of(op, joined)
    twins = {each: labels_of(op, each) for each in entry.labels if each != joined}
    return [
        each
        for each, other in twins.items()
        if name and other | {name: labels[name]} == labels
        if DTYPES[other[name]].weight_bytes >= DTYPES[labels[name]].weight_bytes
    ]


def _keys(op: Op, model: TableModel) -> list[_Key]:
    coverage = model.coverage
    labels = [",".join(regime.labels[name] for name in op.labels) for regime in coverage.regimes]
    pairs = zip(coverage.geometry_regime.tolist(), coverage.geometries.tolist(), strict=True)
    return [(labels[regime], tuple(geometry)) for regime, geometry in pairs]


def _curves(op: Op, model: TableModel, keys: Sequence[_Key], sizes: dict[str, Floats]) -> Iterator[tuple[_Key, Floats]]:
    """Each key's log times at the `sizes`, with NaN outside the table."""
    points = len(sizes[op.sizes[0]])
    for labels in dict.fromkeys(labels for labels, _ in keys):
        own = [key for key in keys if key[0] == labels]
        geometries = np.repeat([geometry for _, geometry in own], points, axis=0)
        numbers = {name: np.tile(values, len(own)) for name, values in sizes.items()}
        latency_ms = measured_ms(
            model, labels_of(op, str(labels)), numbers | dict(zip(op.geometry, geometries.T, strict=True))
        )
        yield from zip(own, np.log(latency_ms).reshape(len(own), points), strict=True)


def _log_gap(curve: Floats, other: Floats | None) -> float:
    """NaN unless both have two sizes or more."""
    gaps = [] if other is None else [gap for gap in (curve - other).tolist() if gap == gap]
    return sum(gaps) / len(gaps) if len(gaps) > 1 else math.nan


def _sound_table(entry: Entry, gaps: dict[Entry, float], is_slower_than_wider: bool) -> Entry | None:
    """A typical one of the tables that outvote this one. Its own engine's other versions often share its fault."""
    faster = sorted((other for other, gap in gaps.items() if gap >= math.log(SLOWER_THAN_MOST)), key=gaps.__getitem__)
    alike = {other.engine for other, gap in gaps.items() if gap < math.log(AGREE)}
    if not faster or alike - {entry.engine, *(other.engine for other in faster)}:
        return None
    return faster[len(faster) // 2] if len(faster) > 1 or is_slower_than_wider else None


def _like_labels(op: Op, labels: str, other: Entry) -> str | None:
    """The other table's rows that would answer for these labels, if they are sound and of a like format."""
    distance, nearest = nearest_labels(op, labels_of(op, labels), other)
    return nearest if distance < _LIKE_FORMAT and nearest not in other.far_out else None


def slow_geometries(op: Op, tables: Sequence[tuple[Entry, TableModel]]) -> dict[Entry, dict[str, list[int]]]:
    """For tables of one op and GPU. It takes two witnesses, of which one may be the table's own wider formats."""
    found: dict[Entry, dict[str, list[int]]] = defaultdict(dict)
    if op.smooth_geometry == op.geometry or len(tables) < 2:
        return found
    numbers = shared_numbers(op, [model for _, model in tables], 1, _STEPS)
    sizes = {name: numbers[name] for name in op.sizes}
    keys = {entry: _keys(op, model) for entry, model in tables}
    tables_with = Counter(geometry for own in keys.values() for geometry in {geometry for _, geometry in own})
    curves = {
        entry: dict(_curves(op, model, [key for key in dict.fromkeys(keys[entry]) if tables_with[key[1]] > 1], sizes))
        for entry, model in tables
    }
    for entry, own in keys.items():
        sound_labels = set(entry.labels) - entry.far_out.keys()
        like = {labels: {other: _like_labels(op, labels, other) for other in keys} for labels in sound_labels}
        twins = {labels: wider_twins(op, labels, entry) for labels in sound_labels}
        for place, (labels, geometry) in enumerate(own):
            if labels not in like or (curve := curves[entry].get((labels, geometry))) is None:
                continue
            gaps = {other: _log_gap(curve, curves[other].get((each, geometry))) for other, each in like[labels].items()}
            own_gaps = (_log_gap(curve, curves[entry].get((twin, geometry))) for twin in twins[labels])
            if sound := _sound_table(entry, gaps, any(gap >= math.log(SLOWER_THAN_BF16) for gap in own_gaps)):
                found[entry].setdefault(sound.name, []).append(place)
    return found
