"""Fit each op's pooled base to the fitted tables of all GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from threadpoolctl import threadpool_limits

from opcost.features.engine_names import ENGINES, NO_ENGINE
from opcost.features.ops import OPS
from opcost.features.ops.declaration import Floats, Ints, Op, Shape
from opcost.hardware.catalogue import current_spec
from opcost.hardware.gpus import Gpu
from opcost.hardware.platforms import CUDA
from opcost.models.bank import OpBank
from opcost.models.base import term_names
from opcost.models.catalog import Entry, labels_of
from opcost.models.donors import family_weights
from opcost.models.export import Export
from opcost.models.probes import measured_ms, shared_numbers
from opcost.models.table_model import TableModel
from opcost.models.transfer import (
    ARITHMETIC,
    BANDWIDTH,
    FIXED,
    SECTION,
    PooledBase,
    Setting,
    Traits,
    is_weight_only,
    setting_of,
)
from opcost.progress import progress

_MIN_GPUS = 4
# (geometries, steps along each size)
_ONE_SIZE_PROBES = (28, 7)
_TWO_SIZE_PROBES = (14, 4)
_SPARSE_PROBES = (5, 5)
_MAX_GEOMETRY_OCTAVES = 1.0
# What physics expects before any table is seen, and how hard a fit is pulled to it. With a dozen GPUs in half as many
# families, one left-out family can take all the evidence for a trait with it.
_EXPECTED_EFFECTS = Traits(power_demand=0.6, not_hbm=0.0, inline_ecc=0.12, clock=-1.0)
_EFFECT_PULLS = Traits(power_demand=6.0, not_hbm=3.0, inline_ecc=6.0, clock=15.0)
_TERM_PULL = 0.5
# Neighbouring probes repeat each other, so all of them together count as this many.
_ROWS_OF_EVIDENCE = 3000
# Differences between GPUs are what the base is for. An error that all of them share counts this much.
_SHARED_ERROR_WEIGHT = 0.3
_ROBUST_SCALE = 0.25


@dataclass(frozen=True)
class _Observed:
    """Rows of one table with one set of labels."""

    gpu: str
    is_weight_only: bool
    setting: Setting
    log_ms: Floats
    question: Ints  # equal where only the GPU differs
    weight: float


def with_transfer(export: Export) -> Export:
    """Store a pooled base for each op that enough GPUs measured. Collectives follow the links alone and need none."""
    bank = OpBank(export)
    ops = [op for op in OPS.values() if not op.is_collective]
    bases = [fit_pooled_base(op, bank) for op in progress(ops, len(ops), "Comparing GPUs")]
    section = {base.op.name: base.to_section() for base in bases if base}
    return export.with_sections(**{SECTION: section}) if section else export


def leaving_out(export: Export, op_name: str, gpu_name: str) -> Export:
    """One op's predictor as if that GPU had never been measured: without its tables, and with transfer refitted."""
    entries = tuple(entry for entry in export.entries if entry.op == op_name and entry.gpu != gpu_name)
    contents = {entry.sha256: export.read(entry) for entry in entries}
    others = replace(export, entries=entries, contents=contents, sections={}, folder=None)
    base = fit_pooled_base(OPS[op_name], OpBank(others))
    return others.with_sections(**{SECTION: {op_name: base.to_section()}}) if base else others


def fit_pooled_base(op: Op, bank: OpBank) -> PooledBase | None:
    """Choose term weights and trait effects so that what the base leaves unexplained is the same on every GPU."""
    tables = _teaching_tables(op, bank)
    gpus = {entry.gpu: current_spec(bank.export.gpus[entry.gpu]) for entry in tables}
    if len(gpus) < _MIN_GPUS:
        return None
    op = op.with_terms(term_names(op, next(iter(gpus.values()))))
    numbers = _probes(op, tables)
    observed = _observe(op, tables, gpus, numbers)
    if not observed:
        return None
    entry = next(iter(tables))
    limits = _term_limits(op, labels_of(op, entry.labels[0]) | numbers, gpus[entry.gpu])
    unfitted = PooledBase(op=op, parameters=np.zeros(len(limits) + 1), limits=limits, effects=_EXPECTED_EFFECTS)
    base = _fit(unfitted, observed, with_effects=True)
    weight_only = [part for part in observed if part.is_weight_only]
    if len({part.gpu for part in weight_only}) < _MIN_GPUS:
        return base
    return replace(base, weight_only_parameters=_fit(base, weight_only, with_effects=False).parameters)


def _fit(prior: PooledBase, observed: Sequence[_Observed], *, with_effects: bool) -> PooledBase:
    setting = _stack([part.setting for part in observed])
    log_ms = np.concatenate([part.log_ms for part in observed])
    weight = np.concatenate([np.full(len(part.log_ms), part.weight) for part in observed])
    weight *= _ROWS_OF_EVIDENCE / weight.sum()
    question = np.unique(np.concatenate([part.question for part in observed]), return_inverse=True)[1]
    terms = len(prior.parameters)
    free = terms + len(prior.effects) if with_effects else terms
    expected = np.concatenate([prior.parameters, prior.effects])[:free]
    pull = np.concatenate([np.full(terms, _TERM_PULL), _EFFECT_PULLS])[:free]

    def base_with(values: Floats) -> PooledBase:
        return replace(
            prior, parameters=values[:terms], effects=Traits(*values[terms:]) if with_effects else prior.effects
        )

    def residuals(values: Floats) -> Floats:
        error = base_with(values).log_ms_in(setting) - log_ms
        shared = np.bincount(question, weight * error) / np.bincount(question, weight)
        error -= (1 - _SHARED_ERROR_WEIGHT) * shared[question]
        softened = error / (1 + (error / _ROBUST_SCALE) ** 2) ** 0.25
        return np.concatenate([np.sqrt(weight) * softened, pull * (values - expected)])

    with threadpool_limits(1):
        return base_with(least_squares(residuals, expected + 0.01, method="lm", ftol=1e-3).x)


def _teaching_tables(op: Op, bank: OpBank) -> dict[Entry, TableModel]:
    """The largest table of each GPU and engine. Other vendors' kernels would pass for traits of their hardware."""
    entries = [entry for entry in bank.export.entries if entry.op == op.name and entry.kind == "table"]
    largest = {(entry.gpu, entry.engine): entry for entry in sorted(entries, key=lambda entry: entry.rows)}
    models = {entry: bank.model(entry) for entry in largest.values() if bank.export.gpus[entry.gpu].platform is CUDA}
    return {entry: model for entry, model in models.items() if isinstance(model, TableModel)}


def _probes(op: Op, tables: dict[Entry, TableModel]) -> dict[str, Floats]:
    """Shapes that most tables have, and some of each sparse table's own, or its GPU would have no say."""
    geometries, steps = _ONE_SIZE_PROBES if len(op.sizes) == 1 else _TWO_SIZE_PROBES
    sets = [shared_numbers(op, list(tables.values()), geometries, steps)]
    sets += [shared_numbers(op, [model], *_SPARSE_PROBES) for entry, model in tables.items() if entry.is_sparse]
    return {name: np.concatenate([numbers[name] for numbers in sets]) for name in op.numbers}


def _observe(
    op: Op, tables: dict[Entry, TableModel], gpus: dict[str, Gpu], numbers: dict[str, Floats]
) -> list[_Observed]:
    weights = family_weights(op, gpus)
    questions: dict[tuple[str, str], int] = {}
    observed = []
    for entry, model in tables.items():
        # A dense table is sure between its geometries, if the op is smooth there.
        reach = _MAX_GEOMETRY_OCTAVES if op.smooth_geometry and not entry.is_sparse else 0
        for joined in entry.labels:
            labels = labels_of(op, joined)
            if joined in entry.far_out or not _is_usual(op, labels):
                continue
            latency_ms = measured_ms(model, labels, numbers, reach)
            rows = np.flatnonzero(np.isfinite(latency_ms))
            if not len(rows):
                continue
            shape = labels | {name: values[rows] for name, values in numbers.items()}
            setting = setting_of(op, shape, gpus[entry.gpu])
            log_ms = np.log(latency_ms[rows])
            widens = is_weight_only(op, labels)
            for engine in ENGINES if entry.engine == NO_ENGINE else [entry.engine]:
                first = len(latency_ms) * questions.setdefault((engine, joined), len(questions))
                observed.append(_Observed(entry.gpu, widens, setting, log_ms, first + rows, weights[entry.gpu]))
    return observed


def _is_usual(op: Op, labels: dict[str, str]) -> bool:
    """Eager rows time the host, and other routings only repeat the default one."""
    return all(labels[name] == op.labels[name] for name in ("launch", "distribution") if name in labels)


def _stack(settings: Sequence[Setting]) -> Setting:
    return Setting(
        replace(settings[0].terms, values=np.vstack([each.terms.values for each in settings])),
        np.vstack([each.traits for each in settings]),
        np.concatenate([each.smallness for each in settings]),
        np.vstack([each.log_peaks for each in settings]),
    )


def _term_limits(op: Op, shape: Shape, gpu: Gpu) -> Ints:
    """Find what limits each term by doubling the GPU's peaks in turn."""

    terms_ms = setting_of(op, shape, gpu).terms.values.sum(axis=0)

    def shrinks_on(faster: Gpu) -> NDArray[np.bool_]:
        return np.asarray(setting_of(op, shape, faster).terms.values.sum(axis=0) < 0.75 * terms_ms)

    rates = {name: 2 * getattr(gpu, name) for name in ("bf16_tflops", "fp8_tflops", "fp4_tflops", "int8_tops")}
    by_arithmetic = shrinks_on(replace(gpu, **rates))
    by_bandwidth = shrinks_on(replace(gpu, mem_bw_gb_s=2 * gpu.mem_bw_gb_s))
    return np.where(by_arithmetic, ARITHMETIC, np.where(by_bandwidth, BANDWIDTH, FIXED))
