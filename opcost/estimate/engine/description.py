"""What every estimate of a deployment says about it: its settings, and what a reader must know of its tables."""

from __future__ import annotations

from opcost.estimate.engine.costs import engine_profile
from opcost.estimate.forward.calls import forward_calls
from opcost.estimate.forward.deployment import Deployment
from opcost.estimate.forward.substitutions import Lookup, lookup
from opcost.features.engines import release
from opcost.features.ops import OPS
from opcost.models.bank import OpBank
from opcost.models.catalog import Source, is_other_version


def deployment_inputs(deployment: Deployment) -> dict[str, str | int]:
    layout = deployment.layout
    return {
        "model": deployment.architecture.name,
        "gpu": deployment.gpu.name,
        "engine": deployment.source.engine,
        "engine_version": deployment.source.version,
        "weights": deployment.formats.weights,
        "kv_cache": deployment.formats.kv_cache,
        "tp": layout.tp,
        "pp": layout.pp,
        "ep": layout.ep,
        "attention_dp": layout.attention_dp,
    }


def _version_notes(bank: OpBank, source: Source, lookups: list[Lookup]) -> list[str]:
    used = set()
    for each in lookups:
        for lane in bank.lanes(OPS[each.call.op], each.source, dict(each.call.fixed)):
            entry = lane.entries[0]
            if entry.engine == source.engine and is_other_version(source.version, entry.version):
                used.add(entry.version)
    if not used:
        return []
    versions = " and ".join(sorted(used, key=release))
    return [f"where {source.engine} {source.version} has no table, kernel times come from version {versions}."]


def deployment_notes(bank: OpBank, deployment: Deployment) -> list[str]:
    """The deployment's own notes, then those on borrowed or doubtful tables, and on a calibration."""
    source = deployment.source
    lookups = [lookup(bank, source, call) for call in forward_calls(deployment)]
    notes = [*deployment.notes, *_version_notes(bank, source, lookups)]
    for each in lookups:
        if each.reason:
            notes.append(each.reason)
        notes += bank.notes(OPS[each.call.op], each.source, dict(each.call.fixed))
    if engine_profile(bank.export.sections, source).calibrated:
        notes.append(f"calibrated on your runs of {source.engine} on {deployment.gpu.name}.")
    return list(dict.fromkeys(notes))
