"""A user's measured engine steps, from a table or from vLLM's log."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opcost.cases.cells import build_cases, read_columns
from opcost.cases.columns import read_measurements, setting_headers
from opcost.cases.tables import report_skipped
from opcost.engines.resolve import deployment_key
from opcost.errors import InputError
from opcost.files.results.server import Server
from opcost.files.sheet import Sheet, header_key
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.spec.cases import EngineStepCase

# Of one deployment in one file. An export keeps each of them.
MAX_STEPS = 1500


def is_step_table(sheet: Sheet) -> bool:
    return bool({"prompts", "decoding"} & set(map(header_key, sheet.cells.columns)))


def with_kv_tokens(iterations: Sheet, server: Server | None, flags: Mapping[str, Any]) -> Sheet:
    """The log gives no lengths, but newer releases say how much of the KV cache is in use."""
    steps = iterations.cells
    cache_tokens = flags.get("kv_cache_tokens") or (server and server.kv_cache_tokens)
    if flags.get("input_len") and flags.get("output_len"):
        kv_tokens = steps.decoding * round(flags["input_len"] + flags["output_len"] / 2)
    elif cache_tokens and steps.cache_use_pct.notna().all():
        kv_tokens = (steps.cache_use_pct / 100 * cache_tokens - steps.prompt_tokens).round().clip(lower=steps.decoding)
    else:
        raise InputError(
            f"{iterations.origin}: the log does not say how long the sequences were. Give --input-len and --output-len,"
            " or if it has the KV cache's usage, --kv-cache-tokens."
        )
    is_decoding = steps.decoding > 0
    steps = steps.assign(decode_kv_tokens=kv_tokens * is_decoding, cached_tokens=kv_tokens * ~is_decoding)
    # A log names the model as the server knew it, often by a path.
    logged: dict[str, Any] = {
        name: value for name, value in (server.flags if server else {}).items() if name != "model" or name not in flags
    }
    return replace(iterations, cells=steps.assign(**logged | {"engine": "vllm"}))


def _thinned(runs: list[MeasuredRun]) -> list[MeasuredRun]:
    """Evenly within each kind of step, since those with prompts are few."""
    kept = []
    for has_prompts in (False, True):
        alike = [run for run in runs if bool(run.case.prompts) == has_prompts]
        kept += alike[:: math.ceil(2 * len(alike) / MAX_STEPS) or 1]
    return kept


def measured_steps(sheet: Sheet, flags: Mapping[str, Any], path: Path) -> list[MeasuredRun]:
    """The flags fill what the file lacks."""
    report_skipped(sheet)
    times_ms = read_measurements(sheet, ["step_ms"], ()).get("step_ms")
    if times_ms is None or np.isnan(times_ms).all():
        raise InputError(f"{path}: no step has a time. Expected the column measured_step_ms.")
    settings = EngineStepCase.FLAGS
    headers = setting_headers(sheet, settings)
    for name in ("model", "gpu"):
        if name not in headers and name not in flags:
            raise InputError(f"{path}: the file does not say which {name} was used; give --{name}.")
    defaults = {name: value for name, value in flags.items() if name in settings}
    cases = build_cases(EngineStepCase, read_columns(sheet, headers, settings, path.parent), defaults, len(times_ms))
    by_deployment = defaultdict(list)
    for row, case, step_ms in zip(sheet.cells.index, cases, times_ms.tolist(), strict=True):
        if isinstance(case, InputError):
            raise InputError(str(case) if str(path) in str(case) else f"{path}, row {row}: {case}")
        if not math.isnan(step_ms):
            by_deployment[deployment_key(case)].append(MeasuredRun(f"{path}, row {row}", case, (step_ms, math.nan)))
    return [run for runs in by_deployment.values() for run in _thinned(runs)]
