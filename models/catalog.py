"""What an export says about each table, and which tables suit a question best."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from opcost.features.engines import NO_ENGINE, version_position
from opcost.features.gpus import Gpu
from opcost.features.ops.declaration import Op
from opcost.models.coverage import label_distance

_OTHER_ENGINE = 0.4
_ANY_ENGINE = 0.01
_OTHER_GPU = 0.05
_OTHER_GENERATION = 0.6
_ADA = 89
_BLEND_REACH = 0.35
_MAX_BLENDED = 3


@dataclass(frozen=True, slots=True)
class Source:
    """The hardware and software that a question is about. Blank means none in particular."""

    gpu: Gpu
    engine: str = NO_ENGINE
    version: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    op: str
    gpu: str
    engine: str
    version: str
    kind: str  # "table", or "adaptation" of the layers below
    labels: tuple[str, ...]  # each measured combination, comma-joined in the op's order
    rows: int
    holdout: dict[str, float] = field(default_factory=dict)
    layer: int = 0  # each `fit --base` adds one
    sha256: str = ""


@dataclass(frozen=True)
class StoredTable:
    entry: Entry
    gpu: Gpu
    content: bytes


@dataclass(frozen=True)
class Lane:
    """Tables of one GPU and engine, best first, and how foreign they are to a question (0: not at all)."""

    entries: list[Entry]
    distance: float

    @property
    def is_foreign(self) -> bool:
        return self.distance > _ANY_ENGINE


def _architecture(gpu: Gpu) -> float:
    """Compute capabilities of one decade share their kernels, except that Ada is no Ampere."""
    return _ADA if gpu.sm_version == _ADA else gpu.sm_version // 10


def gpu_distance(op: Op, wanted: Gpu, measured: Gpu) -> float:
    if op.is_collective:
        ratios = [wanted.intra_node_gb_s / measured.intra_node_gb_s] * 2
    else:
        ratios = [wanted.mem_bw_gb_s / measured.mem_bw_gb_s, wanted.bf16_tflops / measured.bf16_tflops]
    distance = sum(abs(math.log(ratio)) for ratio in ratios) / 3 + _OTHER_GPU * (wanted.name != measured.name)
    if _architecture(wanted) == _architecture(measured) and (wanted.sm_version or wanted.name == measured.name):
        return distance
    steps = abs(wanted.sm_version - measured.sm_version) / 10 if wanted.sm_version else 0
    return distance + _OTHER_GENERATION + 0.1 * min(steps, 4)


def is_other_version(wanted: str, measured: str) -> bool:
    """Blank matches any version. An unnumbered build matches only itself."""
    same_number = version_position(wanted) == version_position(measured) != math.inf
    return bool(wanted and measured and wanted != measured and not same_number)


def _engine_distance(wanted: str, measured: str) -> float:
    if measured in (wanted, NO_ENGINE):
        return 0.0
    return _ANY_ENGINE if wanted == NO_ENGINE else _OTHER_ENGINE


def choose_lanes(
    op: Op, source: Source, labels: Mapping[str, object], entries: Iterable[Entry], gpus: Mapping[str, Gpu]
) -> list[Lane]:
    """The lane that measured the question, or else the few nearest ones to blend."""
    label_costs: dict[str, float] = {}
    gpu_costs = {name: gpu_distance(op, source.gpu, gpu) for name, gpu in gpus.items()}
    ranked = []
    for entry in entries:
        if entry.kind == "adaptation" and entry.gpu != source.gpu.name:
            continue
        for joined in entry.labels:
            if joined not in label_costs:
                label_costs[joined] = label_distance(op, labels, dict(zip(op.labels, joined.split(","), strict=True)))
        distance = min(label_costs[joined] for joined in entry.labels)
        distance += gpu_costs[entry.gpu] + _engine_distance(source.engine, entry.engine)
        # Failing the exact version, the newest: older benchmarks often missed the kernels that engines really use.
        order = (
            distance,
            is_other_version(source.version, entry.version),
            -entry.layer,
            -version_position(entry.version),
        )
        ranked.append((order, entry))
    lanes: dict[tuple[str, str], Lane] = {}
    for (distance, *_), entry in sorted(ranked, key=lambda pair: pair[0]):
        lane = lanes.setdefault((entry.gpu, entry.engine), Lane([], distance))
        if distance == lane.distance:
            lane.entries.append(entry)
    nearest = list(lanes.values())[:_MAX_BLENDED]
    if not nearest or nearest[0].distance == 0:
        return nearest[:1]
    if not nearest[0].is_foreign:
        newest_layer = nearest[0].entries[0].layer
        return [lane for lane in nearest if not lane.is_foreign and lane.entries[0].layer == newest_layer]
    return [lane for lane in nearest if lane.distance < nearest[0].distance + _BLEND_REACH]
