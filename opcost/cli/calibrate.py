"""`opcost calibrate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from opcost.cli import options as o
from opcost.cli import training_options as t
from opcost.cli.page import Page, Table
from opcost.cli.terminal import print_json, print_page
from opcost.models.export import write_export
from opcost.models.export_writing import check_destination
from opcost.predictor import open_context


def calibrate(
    files: Annotated[list[Path], typer.Argument(help="Benchmark results, tables of runs, or folders of them.")],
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
    input_len: o.InputLen = None,
    output_len: o.OutputLen = None,
    token_budget: o.TokenBudget = None,
    max_seqs: o.MaxSeqs = None,
    memory_fraction: o.MemoryFraction = None,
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
        str | None, o.option("The export to start from.", "the shipped one", "--predictor", "--base")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Adjust a predictor to measured serving or training runs. Flags supply what the files omit."""
    flags = o.given(locals())
    from opcost.pipeline.runs.calibrate import calibrate
    from opcost.pipeline.runs.calibration_runs import read_measured_runs

    check_destination(out)
    export, outcomes = calibrate(open_context(predictor), read_measured_runs(files, flags))
    write_export(export, out)
    if as_json:
        print_json({"out": str(out), "errors": [asdict(outcome) for outcome in outcomes]})
        return
    rows = [
        [
            each.scope,
            each.metric,
            str(each.runs),
            f"{each.before_pct:.1f}%",
            "-" if each.after_pct is None else f"{each.after_pct:.1f}%",
        ]
        for each in outcomes
    ]
    table = Table("Mean error", ["for", "metric", "runs", "before", "after (leave-one-out)"], rows, text_columns=2)
    notes = (
        ["one run cannot be left out; give at least three."] if any(each.after_pct is None for each in outcomes) else []
    )
    print_page(Page(f"Wrote {out}. Use it with --predictor {out}", [table], notes=notes))
