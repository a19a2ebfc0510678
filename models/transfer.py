"""How an op's time changes from one GPU to another, learned from all measured GPUs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.declaration import Floats, Ints, Op, Shape
from opcost.features.ops.revisions import op_at
from opcost.hardware.gpus import Gpu
from opcost.models.base import TermMatrix, evaluate_base, term_matrix
from opcost.models.export import newer_release

SECTION = "transfer"
# What limits a term: nothing that the data sheet gives, the memory's bandwidth, or the arithmetic units.
FIXED, BANDWIDTH, ARITHMETIC = range(3)
# A usual GPU: traits are relative to it, and it stands in for figures that a spec leaves out.
_USUAL_MHZ = 2000
_USUAL_GB_S = 2000
_USUAL_TFLOPS = 650
_USUAL_POWER_DEMAND = 0.7
# Below the first, a GPU holds its boost clock. The second is the most that a real card asks.
_POWER_DEMANDS = (0.5, 1.7)
_SLOWEST_HBM_GB_S = 1900
# Work this small, as a share of L2, waits on latencies that the clock sets, and not on the peaks.
_SMALL_SHARE_OF_L2 = 0.2
_RAMP_MS = 0.003
_RAMP_BYTES = 2**24


class Traits(NamedTuple):
    """What sets the share of its peaks that a GPU attains. Also the type of their effects on log time."""

    power_demand: float
    not_hbm: float
    inline_ecc: float
    clock: float


def has_hbm(gpu: Gpu) -> bool:
    return gpu.memory_type.startswith("hbm") if gpu.memory_type else gpu.mem_bw_gb_s >= _SLOWEST_HBM_GB_S


def traits_of(gpu: Gpu) -> Traits:
    clock_mhz = gpu.clock_mhz or _USUAL_MHZ
    demand = _USUAL_POWER_DEMAND
    if gpu.power_w:
        # Power goes to arithmetic and to the SMs that feed it, and wider tensor cores spend less on each FLOP.
        demand = math.sqrt(gpu.bf16_tflops * gpu.sm_count * clock_mhz / 1000) / gpu.power_w
    return Traits(
        power_demand=math.log(float(np.clip(demand, *_POWER_DEMANDS)) / _USUAL_POWER_DEMAND),
        not_hbm=float(not has_hbm(gpu)),
        inline_ecc=float(gpu.inline_ecc),
        clock=math.log(clock_mhz / _USUAL_MHZ),
    )


def is_weight_only(op: Op, labels: Mapping[str, object]) -> bool:
    dtype = DTYPES[str(labels[op.dtype_label]) if op.dtype_label else "bf16"]
    return dtype.pipe == "bf16" and dtype.weight_bytes < dtype.activation_bytes


@dataclass(frozen=True)
class Setting:
    """Rows on GPUs, as the pooled base reads them. Arrays have one row for each."""

    terms: TermMatrix
    traits: Floats  # (rows, traits)
    smallness: Floats  # from 0 for work that fills the GPU to 1
    log_peaks: Floats  # (rows, 2): bandwidth and arithmetic, relative to a usual GPU


def setting_of(op: Op, shape: Shape, gpu: Gpu) -> Setting:
    terms = term_matrix(op, shape, gpu, "terms")
    rows = len(terms.values)
    bytes_moved = op.work(shape).bytes_moved
    # Streaming takes a fixed time to reach full speed and to drain, which a slow memory hides and a fast one shows.
    ramp_ms = _RAMP_MS * bytes_moved / (bytes_moved + _RAMP_BYTES)
    terms = TermMatrix(np.column_stack([ramp_ms, terms.values]), terms.compute_start + 1, terms.memory_start + 1)
    smallness = 1 / (1 + (bytes_moved / (_SMALL_SHARE_OF_L2 * gpu.l2_bytes)) ** 2)
    log_peaks = np.log([gpu.mem_bw_gb_s / _USUAL_GB_S, gpu.bf16_tflops / _USUAL_TFLOPS])
    return Setting(terms, np.tile(traits_of(gpu), (rows, 1)), smallness, np.tile(log_peaks, (rows, 1)))


@dataclass(frozen=True, kw_only=True, eq=False)
class PooledBase:
    """One physical base for every GPU.

    Its terms come from the data sheet, and the share of each peak that a GPU attains follows from its traits. A
    donor's time is carried over by the ratio of this base on the two GPUs: what the kernel does stays, and what the
    donor's hardware does cancels.
    """

    op: Op
    parameters: Floats  # as those of a table's base
    limits: Ints  # of each term: FIXED, BANDWIDTH or ARITHMETIC
    effects: Traits
    # Kernels that widen their weights use far smaller tiles, so they get parameters of their own where tables allow.
    weight_only_parameters: Floats | None = None

    def log_ms(self, shape: Shape, gpu: Gpu) -> Floats:
        base = self
        if self.weight_only_parameters is not None and is_weight_only(self.op, shape):
            base = replace(self, parameters=self.weight_only_parameters)
        return base.log_ms_in(setting_of(self.op, shape, gpu))

    def log_ms_in(self, setting: Setting) -> Floats:
        power_demand, not_hbm, inline_ecc, clock = (setting.traits * self.effects).T
        large = 1 - setting.smallness
        # For small work, undo the data sheet's peak and follow the clock.
        small = setting.smallness[:, None] * (setting.log_peaks + clock[:, None])
        log_factors = np.empty((len(large), 3))
        log_factors[:, FIXED] = clock
        log_factors[:, BANDWIDTH] = large * (not_hbm + inline_ecc) + small[:, 0]
        log_factors[:, ARITHMETIC] = large * power_demand + small[:, 1]
        scaled = replace(setting.terms, values=setting.terms.values * np.exp(log_factors)[:, self.limits])
        return np.log(evaluate_base(scaled, self.parameters)["base_ms"])

    def to_section(self) -> dict[str, object]:
        weight_only = self.weight_only_parameters
        return {
            "revision": self.op.revision,
            "terms": list(self.op.stored_terms or ()),
            "parameters": np.round(self.parameters, 3).tolist(),
            "weight_only_parameters": None if weight_only is None else np.round(weight_only, 3).tolist(),
            "limits": self.limits.tolist(),
            "effects": {name: round(float(effect), 3) for name, effect in self.effects._asdict().items()},
        }


def pooled_base_from(op_name: str, stored: Mapping[str, Any], origin: str) -> PooledBase:
    op = op_at(op_name, stored["revision"])
    if op is None:
        raise newer_release(origin, f"its {op_name} transfer has revision {stored['revision']} of that op's formulas")
    weight_only = stored.get("weight_only_parameters")
    return PooledBase(
        op=op.with_terms(stored["terms"]),
        parameters=np.array(stored["parameters"], dtype=float),
        limits=np.array(stored["limits"], dtype=np.int64),
        effects=Traits(**stored["effects"]),
        weight_only_parameters=np.array(weight_only, dtype=float) if weight_only else None,
    )
