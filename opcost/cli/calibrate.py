"""`opcost calibrate`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opcost.cli import options as o
from opcost.cli import traffic_options as traffic
from opcost.cli import training_options as t
from opcost.errors import InputError
from opcost.models.export import MANIFEST, is_export
from opcost.models.export_writing import check_destination, save_export
from opcost.predictor import open_context
from opcost.report.page import Page, Table
from opcost.report.terminal import print_json, print_page

if TYPE_CHECKING:
    from opcost.pipeline.runs.calibrate import Calibration

_logger = logging.getLogger(__name__)


def calibrate(
    files: Annotated[
        list[Path],
        typer.Argument(help="Results, start-up logs, tables of runs, exports, or folders."),
    ],
    out: o.OutFolder,
    model: Annotated[str | None, o.option("The model that ran.")] = None,
    gpu: o.Gpu = None,
    engine: Annotated[str | None, o.option("vllm, sglang or trtllm.")] = None,
    engine_version: o.EngineVersion = None,
    weights: o.Weights = None,
    kv_cache: o.KvCache = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    attention_dp: o.AttentionDp = None,
    concurrency: o.Concurrency = None,
    request_rate: Annotated[float | None, o.option("Requests sent per second, or inf for all at once.")] = None,
    burstiness: traffic.Burstiness = None,
    requests: Annotated[int | None, o.option("Requests in each run.")] = None,
    input_len: o.InputLen = None,
    output_len: o.OutputLen = None,
    token_budget: o.TokenBudget = None,
    chunked_prefill: o.ChunkedPrefill = None,
    max_seqs: o.MaxSeqs = None,
    memory_fraction: o.MemoryFraction = None,
    kv_cache_tokens: traffic.KvCacheTokens = None,
    prefix_len: traffic.PrefixLen = None,
    prefix_count: traffic.PrefixCount = None,
    prefix_cache: traffic.PrefixCache = None,
    replicas: traffic.Replicas = None,
    prefill_workers: traffic.PrefillWorkers = None,
    prefill_tp: traffic.PrefillTp = None,
    prefill_token_budget: traffic.PrefillTokenBudget = None,
    prefill_max_seqs: traffic.PrefillMaxSeqs = None,
    gpus: t.Gpus = None,
    precision: t.Precision = None,
    seq_len: t.SeqLen = None,
    micro_batch: t.MicroBatch = None,
    grad_accum: t.GradAccum = None,
    sharding: t.Sharding = None,
    recompute: t.Recompute = None,
    compile: t.Compile = None,
    stack: t.Stack = None,
    cp: t.Cp = None,
    virtual_stages: t.VirtualStages = None,
    lora_rank: t.LoraRank = None,
    lora_targets: t.LoraTargets = None,
    base_weights: t.BaseWeights = None,
    loss: t.Loss = None,
    fused_kernels: t.FusedKernels = None,
    optimizer: t.Optimizer = None,
    grad_dtype: t.GradDtype = None,
    predictor: Annotated[
        str | None,
        o.option("The export to start from.", "--out's, else the shipped one", "--predictor", "--base"),
    ] = None,
    overwrite: Annotated[
        bool,
        o.option("Replace the export in --out, even if its tables or calibrations are lost.", None, "--overwrite"),
    ] = False,
    force: Annotated[bool, o.option("Write it even if it fails its checks.", None, "--force")] = False,
    as_json: o.Json = False,
) -> None:
    """Adjust a predictor to measured runs and start-up logs. Flags supply what the files omit."""
    flags = o.given(locals())
    from opcost.pipeline.runs.calibrate import calibrate
    from opcost.pipeline.runs.calibration_runs import read_measured_runs
    from opcost.pipeline.runs.kept_runs import runs_of_exports

    check_destination(out)
    if predictor is None and not overwrite and (out / MANIFEST).exists():
        predictor = str(out)
    exports = [path for path in files if is_export(path)]
    context = open_context(predictor)
    check_destination(out, base=context.export, overwrite=overwrite)
    context, runs = runs_of_exports(context, exports)
    if others := [path for path in files if path not in exports]:
        for purpose, found in read_measured_runs(others, flags).items():
            runs[purpose] += found
    calibration = calibrate(context, runs)
    is_written = force or not calibration.doubts
    if is_written:
        save_export(calibration.export, out, overwrite=overwrite)
    for doubt in calibration.doubts:
        _logger.warning("%s", doubt)
    if as_json:
        print_json(_summary(calibration, out if is_written else None))
    else:
        print_page(_page(calibration, out if is_written else None))
    if not is_written:
        raise InputError("the calibration failed its checks, so nothing was written. To have it anyway, give --force.")


def _summary(calibration: "Calibration", out: Path | None) -> dict[str, object]:
    return {
        "out": out and str(out),
        "errors": [asdict(outcome) for outcome in calibration.outcomes],
        "caches": [asdict(cache) for cache in calibration.caches],
        "recommended": not calibration.doubts,
        "warnings": calibration.doubts,
    }


def _page(calibration: "Calibration", out: Path | None) -> Page:
    tables = []
    notes = []
    if calibration.caches:
        rows = [
            [each.scope, f"{each.estimated_tokens:,}", f"{each.logged_tokens:,}", f"{each.correction_gb:+.1f}"]
            for each in calibration.caches
        ]
        tables.append(Table("Tokens in the KV cache", ["for", "before", "as logged", "correction (GB)"], rows))
    if calibration.outcomes:
        rows = [
            [each.scope, each.metric, str(each.runs), _percent(each.before_pct), _percent(each.after_pct)]
            for each in calibration.outcomes
        ]
        header = ["for", "metric", "runs", "before", "after (leave-one-out)"]
        tables.append(Table("Mean error", header, rows, text_columns=2))
    if any(each.after_pct is None for each in calibration.outcomes):
        notes.append("one run cannot be left out; give at least three.")
    if out is None:
        return Page("This calibration is not to be relied on: see the warnings.", tables, notes=notes)
    if calibration.doubts:
        return Page(f"Wrote {out}, but do not rely on it: see the warnings.", tables, notes=notes)
    return Page(f"Wrote {out}. Use it with --predictor {out}", tables, notes=notes)


def _percent(error_pct: float | None) -> str:
    return "-" if error_pct is None else f"{error_pct:.1f}%"
