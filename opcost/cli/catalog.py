"""`opcost list` and `opcost inspect`."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from opcost.architectures.builtin import builtin_configs
from opcost.architectures.layers import Architecture, Layer
from opcost.architectures.loading import load_architecture
from opcost.cli import options as o
from opcost.context import open_context
from opcost.errors import unknown_name
from opcost.features.dtypes import DTYPES
from opcost.features.engine_names import engine_key
from opcost.features.ops import OPS
from opcost.hardware.catalogue import known_gpus
from opcost.models.catalog import Entry, labels_of
from opcost.report.page import Page, Table, number
from opcost.report.terminal import print_json, print_page
from opcost.spec.deployment import CACHE_FORMATS
from opcost.values import count

app = typer.Typer(no_args_is_help=True, help="List the known GPUs and models, and each table's accuracy.")
_DEFAULT_SEQ_LEN = 4096
_FAR_OUT_NOTE = (
    "Rows that are far out take that many times as long as in other versions and engines."
    " They, and the slow shapes, answer only when you name their engine and version."
)


def _show(as_json: bool, key: str, rows: list[dict[str, Any]], table: Table, notes: Sequence[str] = ()) -> None:
    if as_json:
        print_json({key: rows})
    else:
        print_page(Page("", [table], notes=list(notes)))


@app.command()
def gpus(predictor: o.PredictorFolder = None, as_json: o.Json = False) -> None:
    """GPUs by name. Those without tables are predicted from their data sheets."""
    export = open_context(predictor).export
    known = known_gpus(export.gpus.values())
    rows = [asdict(gpu) | {"tables": sum(e.gpu == name for e in export.entries)} for name, gpu in known.items()]
    columns = ("memory_gib", "mem_bw_gb_s", "bf16_tflops", "fp8_tflops", "fp4_tflops", "tables")
    cells = [[str(row["name"]), *(f"{row[name]:,.0f}" if row[name] else "-" for name in columns)] for row in rows]
    _show(as_json, "gpus", rows, Table("", ["GPU", "GiB", "GB/s", "bf16 TFLOP/s", "fp8", "fp4", "tables"], cells))


def _summary(architecture: Architecture) -> dict[str, Any]:
    return {
        "model": architecture.name,
        "family": architecture.family,
        "weights": architecture.quantization.weights,
        "parameters": architecture.parameters(),
        "active_parameters": architecture.parameters(active=True),
        "max_positions": architecture.max_positions,
    }


@app.command()
def models(as_json: o.Json = False) -> None:
    """Models that resolve by name without a network."""
    rows = [_summary(load_architecture(name)) for name in builtin_configs()]
    cells = [
        [
            row["model"],
            row["weights"],
            *(f"{row[key] / 1e9:,.1f}B" for key in ("parameters", "active_parameters")),
            f"{row['max_positions']:,}",
        ]
        for row in rows
    ]
    header = ["model", "weights", "parameters", "active", "context"]
    _show(as_json, "models", rows, Table("", header, cells, text_columns=2))


def coverage_rows(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    ordered = sorted(entries, key=lambda entry: (entry.gpu, entry.engine, entry.op, entry.version))
    return [
        {"gpu": e.gpu, "engine": e.engine, "version": e.version, "op": e.op, "rows": e.rows}
        | e.holdout
        | {"far_out": _far_out_by_dtype(e), "slow_geometries": sum(map(len, e.slow_geometries.values()))}
        for e in ordered
    ]


def _far_out_by_dtype(entry: Entry) -> dict[str, float]:
    op = OPS[entry.op]
    by_dtype: dict[str, list[float]] = defaultdict(list)
    for joined, factor in entry.far_out.items():
        by_dtype[labels_of(op, joined)[op.dtype_label] if op.dtype_label else joined].append(factor)
    return {dtype: statistics.median_high(factors) for dtype, factors in by_dtype.items()}


def coverage_table(rows: list[dict[str, Any]]) -> Table:
    headers = ["GPU", "engine", "op", "rows", "mean", "median"]
    cells = [
        [row["gpu"], f"{row['engine']} {row['version']}".strip() or "any", row["op"], f"{row['rows']:,}"]
        + [f"{row[key]:.1f}%" if key in row else "-" for key in ("mean_error_pct", "median_error_pct")]
        for row in rows
    ]
    if any(row["far_out"] for row in rows):
        headers.append("far out")
        for line, row in zip(cells, rows, strict=True):
            line.append(", ".join(f"{dtype} x{factor:.2g}" for dtype, factor in row["far_out"].items()))
    if any(row["slow_geometries"] for row in rows):
        headers.append("slow shapes")
        for line, row in zip(cells, rows, strict=True):
            line.append(str(row["slow_geometries"] or ""))
    return Table("Error with 20% of shapes hidden", headers, cells, text_columns=3)


@app.command()
def coverage(
    gpu: Annotated[str | None, o.option("Only this GPU.")] = None,
    engine: Annotated[str | None, o.option("Only this engine.")] = None,
    op: Annotated[str | None, o.option("Only this op.")] = None,
    predictor: o.PredictorFolder = None,
    as_json: o.Json = False,
) -> None:
    """Each table's hold-out error, by GPU, engine and op."""
    context = open_context(predictor)
    if op is not None and op not in OPS:
        raise unknown_name("op", op, OPS)
    wanted = {"gpu": gpu and context.gpu(gpu).name, "engine": engine and engine_key(engine), "op": op}
    rows = [row for row in coverage_rows(context.export.entries) if all(v in (None, row[k]) for k, v in wanted.items())]
    notes = [_FAR_OUT_NOTE] if any(row["far_out"] or row["slow_geometries"] for row in rows) else []
    _show(as_json, "coverage", rows, coverage_table(rows), notes)


def _describe(layer: Layer) -> list[str]:
    return [block.describe() if block else "none" for block in (layer.mixer, layer.feed_forward)]


def inspect_model(
    model: Annotated[str, typer.Argument(help="A built-in name, a config.json or its folder, or a Hugging Face id.")],
    seq_len: Annotated[
        int | None, o.option("Tokens in the sequence whose KV cache is sized.", _DEFAULT_SEQ_LEN)
    ] = None,
    kv_cache: Annotated[str | None, o.option("bf16 or fp8.", "the checkpoint's, else bf16")] = None,
    as_json: o.Json = False,
) -> None:
    """A model's parameters, layers and cache size per sequence."""
    architecture = load_architecture(model)
    tokens = min(_DEFAULT_SEQ_LEN, architecture.max_positions) if seq_len is None else seq_len
    count().parse("seq_len", tokens)
    dtype = CACHE_FORMATS.parse("kv_cache", kv_cache or architecture.quantization.kv_cache or "bf16")
    cache_bytes = int(architecture.cache_bytes(tokens, DTYPES[dtype].weight_bytes))
    notes = list(architecture.assumptions)
    if tokens > architecture.max_positions:
        notes.append(f"seq_len {tokens:,} is beyond the model's limit of {architecture.max_positions:,}.")
    summary = _summary(architecture)
    layers = [[*_describe(layer), str(times)] for layer, times in architecture.layers]
    if as_json:
        described = [{"attention": mixer, "feed_forward": block, "count": int(times)} for mixer, block, times in layers]
        sized = {"seq_len": tokens, "kv_cache": dtype, "kv_cache_bytes": cache_bytes}
        print_json(summary | sized | {"layers": described, "notes": notes})
        return
    facts = [
        ["parameters", f"{summary['parameters']:,}"],
        ["active per token", f"{summary['active_parameters']:,}"],
        [f"{dtype} KV cache of {tokens:,} tokens", f"{number(cache_bytes / 2**30)} GiB"],
        ["context limit", f"{architecture.max_positions:,}"],
        ["checkpoint weights", summary["weights"]],
    ]
    tables = [Table("", ["", ""], facts), Table("", ["attention", "feed-forward", "layers"], layers, text_columns=2)]
    print_page(Page(f"{architecture.name} ({architecture.family})", tables, notes=notes))
