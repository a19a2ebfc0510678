"""Each part's time, tabulated once per deployment and then read for any number of cases at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from opcost.engines.placement import Placement
from opcost.engines.step_correction import StepCorrection
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Floats, Ints
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime
from opcost.models.ranges import Latency
from opcost.serving.forward.call import PARTS, Axis, Call
from opcost.serving.forward.calls import forward_calls
from opcost.serving.forward.pricing import bound_ms, price, total
from opcost.serving.forward.small_kernels import Uncovered, uncovered_work
from opcost.serving.forward.traits import traits_of

MS, WIDTH, BASIS, BOUND = range(4)
_CACHED_CURVES = 2048
_ABSENT_MS = 1e-9


def _half_octaves(highest: int) -> Floats:
    return np.unique(np.ceil(np.outer(2.0 ** np.arange(highest.bit_length()), [1, 1.5]).ravel()))[:-1]


def _token_lattice() -> Floats:
    """Both sides of every tile step that GEMM tables measure, and the points between that other ops measure."""
    tiles = np.concatenate([np.arange(16, 128, 16), np.arange(128, 256, 32), np.arange(256, 4353, 256)])
    between = np.concatenate([np.arange(1, 17), [20, 28, 40, 56, 288, 320, 448, 640, 5120, 7168]])
    return np.unique(np.concatenate([tiles, tiles + 1, between, _half_octaves(2**16)]))


_TOKENS = _token_lattice()
_LATTICES: dict[Axis, tuple[Floats, Floats]] = {
    "tokens": (_TOKENS, np.ones(1)),
    "sequences": (_TOKENS[_TOKENS <= 4096], np.ones(1)),
    "prefill": (_half_octaves(128), _half_octaves(2**18)),
    "decode": (_half_octaves(2048), _half_octaves(2**18)[6:]),
}
_LOG_LATTICES = {axis: (np.log(first), np.log(second)) for axis, (first, second) in _LATTICES.items()}


def lattice(axis: Axis) -> tuple[Floats, Floats]:
    """The sizes at which an axis is tabulated."""
    return _LATTICES[axis]


@dataclass(frozen=True)
class Curves:
    """`tables[part]` has shape (4, lattice points): log ms, log width, basis, and the log of the data sheet's bound."""

    tables: dict[str, Floats]
    uncovered: Uncovered
    traits: dict[str, float]
    correction: StepCorrection | None


@dataclass(frozen=True)
class _Tabulated:
    latency: Latency
    bound_ms: Floats


class CurveCache:
    """Deployments that share a geometry, such as the same layout on another pipeline depth, share its curve."""

    def __init__(self, bank: OpBank, size: int = _CACHED_CURVES) -> None:
        self._bank = bank
        self._tabulated = lru_cache(size)(self._tabulate)
        self.curves = lru_cache(size)(self._curves)

    def _tabulate(self, runtime: Runtime, call: Call) -> _Tabulated:
        sizes, lengths = _LATTICES[PARTS[call.part]]
        is_recurrent = "seq_len" in dict(call.fixed) or len(OPS[call.op].sizes) == 1
        if call.part == "image_encoder" or (call.part == "decode_attention" and is_recurrent):  # at any length alike
            latency = price(self._bank, runtime, call, sizes)
            rows = np.repeat(np.arange(len(sizes)), len(lengths))
            repeated = Latency(latency.ms[rows], latency.log_width[rows], latency.basis[rows])
            return _Tabulated(repeated, bound_ms(runtime, call, sizes)[rows])
        first = np.repeat(sizes, len(lengths))
        second = np.tile(lengths, len(sizes))
        return _Tabulated(price(self._bank, runtime, call, first, second), bound_ms(runtime, call, first, second))

    def _table(self, runtime: Runtime, axis: Axis, calls: list[Call]) -> Floats:
        sizes, lengths = _LATTICES[axis]
        table = np.zeros((4, len(sizes) * len(lengths)))
        if not calls:
            table[[MS, BOUND]] = np.log(_ABSENT_MS)
            return table
        tabulated = [self._tabulated(runtime, replace(call, name="", count=1)) for call in calls]
        counts = [call.count for call in calls]
        summed = total([each.latency for each in tabulated], counts)
        table[MS] = np.log(summed.ms)
        table[WIDTH] = summed.log_width
        table[BASIS] = summed.basis
        table[BOUND] = np.log(np.dot(counts, [each.bound_ms for each in tabulated]) + _ABSENT_MS)
        return table

    def _curves(self, placement: Placement) -> Curves:
        calls = forward_calls(placement)
        tables = {
            part: self._table(placement.runtime, axis, [call for call in calls if call.part == part])
            for part, axis in PARTS.items()
        }
        traits = traits_of(self._bank, placement)
        return Curves(tables, uncovered_work(placement, calls), traits, placement.step_correction)


def _segment(log_lattice: Floats, values: Floats) -> tuple[Ints, Floats]:
    """Past the last point, the last segment continues."""
    logs = np.log(np.maximum(values, 1))
    below = np.clip(np.searchsorted(log_lattice, logs, "right") - 1, 0, len(log_lattice) - 2)
    return below, np.maximum(logs - log_lattice[below], 0) / (log_lattice[below + 1] - log_lattice[below])


class CurveStack:
    """The curves of many cases: case i reads `curves[index[i]]`."""

    def __init__(self, curves: Sequence[Curves], index: Ints) -> None:
        self._tables = {part: np.concatenate([each.tables[part] for each in curves], axis=1) for part in PARTS}
        self._index = index
        self.uncovered = Uncovered(*np.array([list(vars(each.uncovered).values()) for each in curves])[index].T)
        self.traits = {name: np.array([each.traits[name] for each in curves])[index] for name in curves[0].traits}
        self.corrections = {
            case: each.correction
            for number, each in enumerate(curves)
            if each.correction
            for case in np.flatnonzero(index == number).tolist()
        }

    def read(self, axis: Axis, first: Floats, second: Floats | None = None, field: int = MS) -> dict[str, Floats]:
        """Interpolate every part of an axis on log scales. For a width or basis, take the nearest point."""
        log_first, log_second = _LOG_LATTICES[axis]
        stride = len(log_second)
        row, down = _segment(log_first, first)
        column, right = (0 * row, 0 * down) if second is None else _segment(log_second, second)
        corner: Ints = (self._index * len(log_first) + row) * stride + column
        tables = {part: self._tables[part][field] for part, its_axis in PARTS.items() if its_axis == axis}
        if field in (WIDTH, BASIS):
            return {part: table[corner + stride * (down > 0.5) + (right > 0.5)] for part, table in tables.items()}

        def along_first(table: Floats, start: Ints) -> Floats:
            return table[start] + down * (table[start + stride] - table[start])

        if second is None:
            return {part: np.exp(along_first(table, corner)) for part, table in tables.items()}
        return {
            part: np.exp((1 - right) * along_first(table, corner) + right * along_first(table, corner + 1))
            for part, table in tables.items()
        }
