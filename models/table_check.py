"""Find tables that contradict their neighbours."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opcost.features.ops import OPS
from opcost.features.ops.declaration import Floats, Op
from opcost.models.bank import OpBank
from opcost.models.catalog import Entry, labels_of
from opcost.models.export import Export
from opcost.models.geometry_check import AGREE, SLOWER_THAN_BF16, SLOWER_THAN_MOST, slow_geometries, wider_twins
from opcost.models.probes import measured_ms, shared_numbers
from opcost.models.table_model import TableModel
from opcost.progress import progress

_GEOMETRIES = 40
_STEPS = 5
_MIN_SHARED_SHAPES = 5
# A benchmark is more easily too slow (a fallback kernel, host time) than too fast, so that takes more evidence.
_FASTER_THAN_MOST = 4.0
_SLOWER_THAN_ONE = 2.0


@dataclass(frozen=True, eq=False)
class _Slice:
    """The rows of one table that share their labels."""

    entry: Entry
    labels: str
    latency_ms: Floats  # on shapes common to the GPU's tables; NaN where not measured


def with_table_check(export: Export) -> Export:
    """Fill each entry's `far_out` and `slow_geometries`.

    Tables of one op and GPU time the same work, so they are compared on shapes that both measured: with other
    versions and engines in the same dtype, and with their own bf16 rows. It takes two witnesses to flag one.
    """
    bank = OpBank(export)
    neighbours: dict[tuple[str, str], list[tuple[Entry, TableModel]]] = defaultdict(list)
    for entry in export.entries:
        model = bank.model(entry)
        if isinstance(model, TableModel):
            neighbours[entry.op, entry.gpu].append((entry, model))
    checked: dict[str, Entry] = {}
    for (op_name, _), tables in progress(list(neighbours.items()), len(neighbours), "Comparing tables"):
        op = OPS[op_name]
        far_out: dict[Entry, dict[str, float]] = defaultdict(dict)
        for part, factor in _far_out(op, _slices(op, tables)).items():
            far_out[part.entry][part.labels] = round(factor, 2)
        marked = [(replace(entry, far_out=far_out[entry]), model) for entry, model in tables]
        slow = slow_geometries(op, marked)
        checked |= {entry.name: replace(entry, slow_geometries=slow[entry]) for entry, _ in marked}
    return replace(export, entries=tuple(checked.get(entry.name, entry) for entry in export.entries))


def _slices(op: Op, tables: Sequence[tuple[Entry, TableModel]]) -> list[_Slice]:
    numbers = shared_numbers(op, [model for _, model in tables], _GEOMETRIES, _STEPS)
    return [
        _Slice(entry, labels, measured_ms(model, labels_of(op, labels), numbers))
        for entry, model in tables
        for labels in entry.labels
    ]


def _ratios(part: _Slice, others: Sequence[_Slice]) -> Floats:
    """How many times slower `part` is than each of the others that shares enough shapes with it."""
    medians = []
    for other in others:
        ratios = part.latency_ms / other.latency_ms
        if np.isfinite(ratios).sum() >= _MIN_SHARED_SHAPES:
            medians.append(np.nanmedian(ratios))
    return np.array(medians)


def _outvoted(ratios: Floats, threshold: float) -> float | None:
    """The ratio to the neighbours, if several that agree with each other outnumber those on the slice's side."""
    far = ratios[ratios >= threshold]
    if len(far) < 2:
        return None
    middle = float(np.median(far))
    agreeing = np.sum(np.abs(np.log(far / middle)) <= np.log(AGREE) / 2)
    return middle if agreeing > 1 + np.sum(ratios < AGREE) else None


def _too_slow(to_neighbours: Floats, to_bf16: Floats) -> float | None:
    if len(to_bf16) and to_bf16[0] >= SLOWER_THAN_BF16:
        faster = to_neighbours[to_neighbours >= _SLOWER_THAN_ONE]
        if len(faster):
            return float(np.median(faster))
    return _outvoted(to_neighbours, SLOWER_THAN_MOST)


def _far_out(op: Op, slices: Sequence[_Slice]) -> dict[_Slice, float]:
    def neighbours(part: _Slice) -> list[_Slice]:
        return [other for other in slices if other.labels == part.labels and other is not part]

    found = {}
    for part in slices:
        twins = [
            each
            for each in wider_twins(op, part.labels, part.entry)
            if labels_of(op, each)[str(op.dtype_label)] == "bf16"
        ]
        to_bf16 = _ratios(part, [other for other in slices if other.entry is part.entry and other.labels in twins])
        if factor := _too_slow(_ratios(part, neighbours(part)), to_bf16):
            found[part] = factor
    too_slow = set(found)
    for part in slices:
        sound = [other for other in neighbours(part) if other not in too_slow]
        if part not in too_slow and (factor := _outvoted(1 / _ratios(part, sound), _FASTER_THAN_MOST)):
            found[part] = 1 / factor
    # Rows that differ only in routing ran the same kernel, whether or not a neighbour measured that routing.
    for part, factor in list(found.items()):
        for other in slices:
            if other.entry is part.entry and _kernel_labels(op, other) == _kernel_labels(op, part):
                found.setdefault(other, factor)
    return found


def _kernel_labels(op: Op, part: _Slice) -> dict[str, str]:
    return {name: value for name, value in labels_of(op, part.labels).items() if name != "distribution"}
