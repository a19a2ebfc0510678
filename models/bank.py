"""Answer for any op on any GPU: from its own table, from the nearest ones, or from the data sheet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opcost.features.gpus import Gpu, current_spec
from opcost.features.ops.declaration import Floats, Op, Shape
from opcost.models.adaptation import Adaptation
from opcost.models.catalog import (
    Entry,
    Lane,
    Source,
    choose_lanes,
    is_other_version,
    nearest_labels,
    rank_lanes,
)
from opcost.models.export import Export
from opcost.models.ranges import Basis, Latency
from opcost.models.serialization import model_from_bytes
from opcost.models.table_model import TableModel

# Half-widths in log latency, added in quadrature to a table's own.
_OTHER_VERSION_WIDTH = 0.10
_TRANSFER_WIDTH = 0.08
_TRANSFER_WIDTH_PER_DISTANCE = 0.45
_ANALYTIC_WIDTH = 0.7
_BLEND_SOFTNESS = 0.2
_NORMAL_90 = 1.645
_MUCH_NEARER_OCTAVES = 0.5


class OpBank:
    """Loads each table's model on first use."""

    def __init__(self, export: Export) -> None:
        self.export = export
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for entry in export.entries:
            self._entries[entry.op].append(entry)
        self._gpus = {name: current_spec(gpu) for name, gpu in export.gpus.items()}
        self._models: dict[str, TableModel | Adaptation] = {}
        self._lanes: dict[tuple[object, ...], list[Lane]] = {}

    def predict(self, op: Op, source: Source, shape: Shape, below_layer: float = np.inf) -> Latency:
        """Predict rows that share their labels."""
        lanes = self.lanes(op, source, shape, below_layer)
        if not lanes:
            latency_ms = op.terms(shape, source.gpu).estimate_ms()
            rows = len(latency_ms)
            return Latency(latency_ms, np.full(rows, _ANALYTIC_WIDTH), np.full(rows, Basis.ANALYTIC))
        answers = [self._from_lane(lane, source, shape) for lane in lanes]
        if len(lanes) == 1 and not lanes[0].is_foreign:
            return answers[0]
        return _blend(lanes, answers)

    def lanes(self, op: Op, source: Source, shape: Shape, below_layer: float = np.inf) -> list[Lane]:
        key = (op.name, source, below_layer, *(shape[name] for name in op.labels))
        if key not in self._lanes:
            entries = [entry for entry in self._entries[op.name] if entry.layer < below_layer]
            self._lanes[key] = choose_lanes(rank_lanes(op, source, shape, entries, self._gpus))
        return self._lanes[key]

    def notes(self, op: Op, source: Source, labels: Mapping[str, object]) -> list[str]:
        """What a reader must know about the answer for rows with these labels."""
        notes = []
        lanes = self.lanes(op, source, labels)
        for entry in (lane.entries[0] for lane in lanes):
            if factor := _far_out_factor(op, labels, entry):
                dtype = f"{labels[op.dtype_label]} " if op.dtype_label else ""
                gap = f"{factor:.1f} times slower" if factor > 1 else f"{1 / factor:.1f} times faster"
                notes.append(
                    f"The {dtype}rows of the table '{entry.name}' are {gap} than those of other versions and engines."
                    " Either that version has such a kernel or its benchmark went wrong, so the range is wide."
                    " Name no engine version for an answer without them."
                )
        donors = {self._gpus[lane.entries[0].gpu].vendor for lane in lanes}
        if source.gpu.is_other_vendor and source.gpu.vendor not in donors:
            notes.append(
                f"Kernel times for {source.gpu.name} come from another vendor's GPUs, so the range is wide."
                " `opcost collect` measures your own."
            )
        return notes

    def model(self, entry: Entry) -> TableModel | Adaptation:
        if entry.sha256 not in self._models:
            self._models[entry.sha256] = model_from_bytes(self.export.read(entry), entry, self.export)
        return self._models[entry.sha256]

    def _from_lane(self, lane: Lane, source: Source, shape: Shape) -> Latency:
        """Versions are never averaged. Without an exact one, a later choice serves shapes that only it measured."""
        best = lane.entries[0]
        answer = self._from_entry(best, source, shape)
        if len(lane.entries) == 1 or (source.version == best.version != "") or best.kind == "adaptation":
            return answer
        octaves = self._geometry_octaves(best, shape)
        for entry in lane.entries[1:]:
            if octaves.max() <= _MUCH_NEARER_OCTAVES:
                break
            other_octaves = self._geometry_octaves(entry, shape)
            nearer = other_octaves < octaves - _MUCH_NEARER_OCTAVES
            if nearer.any():
                other = vars(self._from_entry(entry, source, shape))
                answer = Latency(*(np.where(nearer, other[name], values) for name, values in vars(answer).items()))
                octaves = np.where(nearer, other_octaves, octaves)
        return answer

    def _geometry_octaves(self, entry: Entry, shape: Shape) -> Floats:
        model = self.model(entry)
        if isinstance(model, Adaptation):
            return np.full(len(shape[model.op.sizes[0]]), np.inf)
        return model.coverage.locate(shape)[1]

    def _spec_for(self, entry: Entry, asked: Gpu) -> Gpu:
        """A model's weights go with the figures that it was fitted to, whatever the catalogue has corrected since."""
        return self.export.gpus[entry.gpu] if asked == self._gpus[entry.gpu] else asked

    def _from_entry(self, entry: Entry, source: Source, shape: Shape) -> Latency:
        model = self.model(entry)
        if isinstance(model, Adaptation):
            prior = self.predict(model.op, Source(source.gpu, entry.engine, entry.version), shape, entry.layer)
            answer = model.predict(shape, self._spec_for(entry, source.gpu), prior)
        else:
            answer = model.predict(shape, self._spec_for(entry, source.gpu))
        if factor := _far_out_factor(model.op, shape, entry):
            answer = replace(answer, log_width=np.hypot(answer.log_width, np.log(factor)))
        if not is_other_version(source.version, entry.version):
            return answer
        wider = np.hypot(answer.log_width, _OTHER_VERSION_WIDTH)
        return replace(answer, log_width=wider, basis=np.maximum(answer.basis, Basis.TRANSFERRED))


def _far_out_factor(op: Op, labels: Mapping[str, object], entry: Entry) -> float | None:
    return entry.far_out.get(nearest_labels(op, labels, entry)[1]) if entry.far_out else None


def _blend(lanes: list[Lane], answers: list[Latency]) -> Latency:
    """A geometric mean. The range grows with the lanes' distance and with their disagreement."""
    weights = np.exp([(lanes[0].distance - lane.distance) / _BLEND_SOFTNESS for lane in lanes])
    weights /= weights.sum()
    log_ms = np.log([answer.ms for answer in answers])
    centre = weights @ log_ms
    variance = weights @ (np.square([answer.log_width for answer in answers]) + (_NORMAL_90 * (log_ms - centre)) ** 2)
    basis = np.min([answer.basis for answer in answers], axis=0)
    if lanes[0].is_foreign:
        variance += (_TRANSFER_WIDTH + _TRANSFER_WIDTH_PER_DISTANCE * min(lanes[0].distance, 2)) ** 2
        basis = np.maximum(basis, Basis.TRANSFERRED)
    return Latency(np.exp(centre), np.sqrt(variance), basis)
