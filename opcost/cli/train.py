"""The commands that need the `train` extra."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from opcost.cli import options as o
from opcost.cli.page import Page, Table
from opcost.cli.terminal import print_json, print_page
from opcost.estimate.context import Context
from opcost.models.export import Export, check_destination, write_export
from opcost.predictor import open_context

OutFolder = Annotated[Path, o.option("The export folder to write.", metavar="DIR")]


def pipeline(
    overrides: Annotated[list[str] | None, typer.Argument(help="Hydra overrides, such as data=sample.")] = None,
    multirun: Annotated[
        bool, o.option("Run each value of overrides such as model=boosted,forest.", None, "--multirun", "-m")
    ] = False,
) -> None:
    """Run the stages of `dvc repro` from any folder: fetch, ingest, train, evaluate, export and track."""
    from opcost.pipeline.runner import run_pipeline

    for folder in run_pipeline(overrides or [], multirun=multirun):
        print(folder)


def fit(
    files: Annotated[list[Path], typer.Argument(help="Op tables, or folders of them.")],
    out: OutFolder,
    base: Annotated[str | None, o.option("An export to extend, or `default`.", metavar="DIR|default")] = None,
    gpu: o.Gpu = None,
    engine: o.TableEngine = None,
    engine_version: Annotated[str | None, o.option("The engine's version, if the table names none.")] = None,
    dtype: o.Dtype = None,
    op: o.Op = None,
    seed: Annotated[int, typer.Option(min=0, max=2**30, help="The same seed gives the same predictor.")] = 0,
    as_json: o.Json = False,
) -> None:
    """Learn a predictor from op tables: from these alone, or on top of --base."""
    from opcost.cli.catalog import coverage_rows, coverage_table
    from opcost.estimate.op_queries import table_defaults
    from opcost.pipeline.fit import fit_files

    check_destination(out)
    context = open_context(base) if base else Context(Export())
    defaults = table_defaults(context, gpu, engine=engine, engine_version=engine_version, dtype=dtype, op=op)
    export = fit_files(files, defaults, context.export if base else None, seed)
    write_export(export, out)
    rows = coverage_rows(export.entries[len(context.export.entries) :])
    if as_json:
        print_json({"out": str(out), "tables": rows})
    else:
        print_page(Page(f"Wrote {out}. Use it with --predictor {out}", [coverage_table(rows)]))


def calibrate(
    files: Annotated[list[Path], typer.Argument(help="Benchmark results, tables of runs, or folders of them.")],
    out: OutFolder,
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
    gpus: o.Gpus = None,
    precision: Annotated[str | None, o.option("amp, mixed, pure or fp8.")] = None,
    seq_len: o.SeqLen = None,
    micro_batch: o.MicroBatch = None,
    grad_accum: o.GradAccum = None,
    sharding: o.Sharding = None,
    recompute: o.Recompute = None,
    compile: o.Compile = None,
    predictor: Annotated[
        str | None, o.option("The export to start from.", "the shipped one", "--predictor", "--base")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Adjust a predictor to measured serving or training runs. Flags supply what the files omit."""
    flags = o.given(locals())
    from opcost.pipeline.calibrate import calibrate
    from opcost.pipeline.calibration_runs import read_measured_runs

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


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    tracking_uri: Annotated[str | None, o.option("The MLflow store.", "mlflow.db in this folder")] = None,
) -> None:
    """Open the MLflow UI on this project's runs."""
    from opcost.pipeline.store import serve_ui

    serve_ui(tracking_uri, port)
