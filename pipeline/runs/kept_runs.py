"""The measured runs that an export keeps with each calibration, so that it can grow and be fitted again."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opcost.architectures.loading import config_at
from opcost.cases.kinds import KINDS
from opcost.context import Context
from opcost.engines import corrections
from opcost.errors import InputError
from opcost.models.export import KEPT_CONFIGS, KEPT_RUNS, Export, read_manifest
from opcost.models.export_writing import kept_record, run_keys
from opcost.spec.cases import EngineStepCase
from opcost.spec.fields import plain_values
from opcost.training.costs import CALIBRATIONS_SECTION
from opcost.training.estimate import resolve_training

SECTIONS = {
    "cache": corrections.CACHE_SECTION,
    "steps": corrections.STEP_SECTION,
    "serving": "serving_calibrations",
    "training": CALIBRATIONS_SECTION,
}
CALIBRATED_METRICS = {
    "cache": ("kv_cache_tokens", "cache_pool_gb"),
    "serving": ("tpot_ms", "ttft_ms"),
    "steps": ("step_ms", ""),
    "training": ("tokens_per_s", "peak_memory_gb"),
}
_CASES = {name: kind.case for name, kind in KINDS.items()} | {"engine step": EngineStepCase}
# These files can be large and can hold prompts, so an export only says where they are.
_FILE_SETTINGS = ("trace", "lengths")
_FROM_AN_ADAPTER = ("model", "lora_rank", "lora_targets")


@dataclass(frozen=True)
class MeasuredRun:
    place: str
    case: Any
    measured: tuple[float, float]  # in the order of CALIBRATED_METRICS; NaN where absent


def _stored(context: Context, purpose: str, run: MeasuredRun, configs: dict[str, Any]) -> dict[str, Any]:
    """A config file of the model is added to `configs`. The export holds the GPU's spec already."""
    settings = {
        name: value for name, value in plain_values(vars(run.case)).items() if value is not None and name != "slo"
    }
    if purpose == "training":
        settings |= {name: getattr(resolve_training(context, run.case)[0].case, name) for name in _FROM_AN_ADAPTER}
    model = str(settings["model"])
    if os.path.exists(model):  # noqa: PTH110 - Path.exists raises on an overlong name
        config = config_at(Path(model))
        model = "config " + hashlib.sha256(json.dumps(config[0], sort_keys=True).encode()).hexdigest()[:12]
        configs[model] = config
    settings |= {"model": model, "gpu": context.gpu(run.case.gpu).name}
    settings |= {name: str(Path(settings[name]).resolve()) for name in _FILE_SETTINGS if name in settings}
    figures = zip(CALIBRATED_METRICS[purpose], run.measured, strict=True)
    return {
        "place": run.place,
        "estimator": next(name for name, case in _CASES.items() if type(run.case) is case),
        "settings": settings,
        "measured": {name: value for name, value in figures if math.isfinite(value)},
    }


def _restored(purpose: str, stored: Mapping[str, Any]) -> MeasuredRun:
    settings = stored["settings"]
    for name in _FILE_SETTINGS:
        if name in settings and not Path(settings[name]).is_file():
            raise InputError(
                f"the calibration keeps the run of {stored['place']}, whose {name} {settings[name]} is gone."
                " Put it back, or start anew with --overwrite."
            )
    first, second = (stored["measured"].get(name, math.nan) for name in CALIBRATED_METRICS[purpose])
    return MeasuredRun(stored["place"], _CASES[stored["estimator"]](**settings), (first, second))


def runs_of_exports(context: Context, folders: Sequence[Path]) -> tuple[Context, dict[str, list[MeasuredRun]]]:
    """The runs that these exports keep, keyed as CALIBRATED_METRICS is, and a context with their models and GPUs."""
    export = context.export
    runs: dict[str, list[MeasuredRun]] = defaultdict(list)
    for folder in folders:
        other = read_manifest(folder)
        if KEPT_RUNS not in other.sections:
            raise InputError(f"{folder}: this export keeps no measured runs. Give the files that it was made from.")
        for purpose, section in SECTIONS.items():
            records = other.sections[KEPT_RUNS].get(section, {}).values()
            runs[purpose] += [_restored(purpose, run) for record in records for run in record["runs"]]
        configs = {**export.sections.get(KEPT_CONFIGS, {}), **other.sections[KEPT_CONFIGS]}
        export = replace(export.with_sections(**{KEPT_CONFIGS: configs}), gpus={**other.gpus, **export.gpus})
    return Context(export), runs


def kept_scopes(export: Export, purpose: str) -> list[str]:
    return list(export.sections.get(KEPT_RUNS, {}).get(SECTIONS[purpose], {}))


def with_entry(export: Export, section: str, scope: str, values: object) -> Export:
    """None removes the scope."""
    by_scope = {**export.sections.get(section, {}), scope: values}
    return export.with_sections(**{section: {name: each for name, each in by_scope.items() if each is not None}})


def _contradictions(kept: Sequence[Mapping[str, Any]], new: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    kept_settings = {key: run["settings"] for run in kept for key in run_keys(run)}
    for run in new:
        for old in (kept_settings[key] for key in run_keys(run) & kept_settings.keys()):
            if changed := [
                f"{name} {old[name]}" for name, value in run["settings"].items() if old.get(name, value) != value
            ]:
                yield f"{run['place']}: the calibration already has this run, with {' and '.join(changed)}."


def add_runs(
    context: Context, purpose: str, scope: str, runs: Sequence[MeasuredRun]
) -> tuple[Export, list[MeasuredRun], list[str]]:
    """The export that keeps these runs too, with their calibration set back to its start; its other runs; and doubts.

    A run that is given again replaces its earlier self.
    """
    export = context.export
    section = SECTIONS[purpose]
    configs = dict(export.sections.get(KEPT_CONFIGS, {}))
    new = [_stored(context, purpose, run, configs) for run in runs]
    record = kept_record(export, section, scope) or {"start": export.sections.get(section, {}).get(scope), "runs": []}
    new_keys = run_keys(*new)
    earlier = [run for run in record["runs"] if not run_keys(run) & new_keys]
    records = {**export.sections.get(KEPT_RUNS, {}).get(section, {}), scope: record | {"runs": earlier + new}}
    export = with_entry(export.with_sections(**{KEPT_CONFIGS: configs}), KEPT_RUNS, section, records)
    others = [_restored(purpose, run) for run in earlier]
    return with_entry(export, section, scope, record["start"]), others, list(_contradictions(record["runs"], new))
