"""What every estimate of a deployment says about it: its settings, and what a reader must know of its tables."""

from __future__ import annotations

from functools import lru_cache

from opcost.engines.placement import Placement
from opcost.features.engine_names import release
from opcost.features.ops import OPS
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime, is_other_version
from opcost.serving.forward.calls import forward_calls
from opcost.serving.forward.narrow_formats import narrow_format_notes
from opcost.serving.forward.substitutions import Lookup, lookup
from opcost.serving.step.costs import ROCM_GROUPS, cost_group, engine_profile


def _version_notes(bank: OpBank, runtime: Runtime, lookups: list[Lookup]) -> list[str]:
    used = set()
    for each in lookups:
        for lane in bank.lanes(OPS[each.call.op], each.runtime, dict(each.call.fixed)):
            entry = lane.entries[0]
            if entry.engine == runtime.engine and is_other_version(runtime.version, entry.version):
                used.add(entry.version)
    if not used:
        return []
    versions = " and ".join(sorted(used, key=release))
    return [f"where {runtime.engine} {runtime.version} has no table, kernel times come from version {versions}."]


@lru_cache(maxsize=64)
def _table_notes(bank: OpBank, placement: Placement) -> tuple[str, ...]:
    runtime = placement.runtime
    calls = forward_calls(placement)
    lookups = [lookup(bank, runtime, call) for call in calls]
    notes = _version_notes(bank, runtime, lookups)
    for each in lookups:
        if each.reason:
            notes.append(each.reason)
        notes += bank.notes(OPS[each.call.op], each.runtime, dict(each.call.fixed))
    return (*dict.fromkeys(notes), *narrow_format_notes(bank, runtime, calls))


def deployment_notes(bank: OpBank, placement: Placement) -> list[str]:
    """The deployment's own notes, then those on borrowed, doubtful or slow kernels, and on a calibration."""
    notes = [*placement.notes, *_table_notes(bank, placement)]
    if engine_profile(bank.export, placement.runtime).calibrated:
        notes.append(f"calibrated on your runs of {placement.runtime.engine} on {placement.gpu.name}.")
    elif cost_group(bank.export, placement.runtime) in ROCM_GROUPS & bank.export.sections.get("engines", {}).keys():
        notes.append(
            "no table times attention on AMD's GPUs: it is borrowed, and fitted to whole runs with AITER's kernels."
            " The engine's release matters much here, so calibrate on your own."
        )
    return notes
