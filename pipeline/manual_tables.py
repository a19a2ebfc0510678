"""`python -m opcost.pipeline.manual_tables PAGE...`: fill the pages' marked tables from the shipped metrics."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opcost.models.export import SHIPPED, read_manifest

Metrics = Mapping[str, Any]
Rows = list[Sequence[str]]

_MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SETS = {
    "decode_steps": "Steps that only decode",
    "prompt_steps": "Steps with prompts",
    "closed_loops": "Closed loops that state their flags",
    "serving": "Closed loops that do not",
    "traffic": "Rates, bursts and replays",
}
_KINDS = {
    "all": "All whole runs",
    "dense": "Dense, measured GPU",
    "dense_at_a_rate": "Of those, at a rate that is kept up with",
    "experts": "MoE, measured GPU",
    "unmeasured_gpus": "Unmeasured GPU",
}
_OPS = {"gemm": "GEMM", "context_attention": "Prefill attention", "generation_attention": "Decode attention"}


def _cells(errors: Metrics, *names: str, digits: int = 1) -> list[str]:
    return [f"{errors[name]:.{digits}f}" if name in errors else "" for name in names]


def _side_by_side(each: Iterable[Metrics], name: str, digits: int = 1) -> str:
    return " / ".join(cell for errors in each for cell in _cells(errors, name, digits=digits) if cell)


def _headlines(metrics: Metrics) -> Rows:
    serving = metrics["serving"]
    unseen = serving["source_left_out"]
    rows: Rows = [["Error in percent", "Runs", "Mean", "Median", "In the 90% range"]]
    for label, errors, name in (
        ("An engine's decode step", unseen["decode_steps"], "tpot"),
        ("A step with prompts", unseen["prompt_steps"], "tpot"),
        ("Serving: time per output token", unseen["kinds"]["all"], "tpot"),
        ("Serving: time to first token", unseen["kinds"]["all"], "ttft"),
        ("Disaggregated serving: time per output token", serving["disaggregated"], "tpot"),
        ("Disaggregated serving: time to first token", serving["disaggregated"], "ttft"),
        ("Serving on AMD: time per output token", serving["rocm"]["family_left_out"]["amd"], "tpot"),
        ("Training: tokens per second", metrics["training"]["source_left_out"]["all"], "tokens_per_s"),
    ):
        error = _cells(errors, f"{name}_mean_pct", f"{name}_median_pct")
        rows.append([label, f"{errors['runs']:,}", *error, *_cells(errors, f"{name}_in_range_pct", digits=0)])
    return rows


def _serving(metrics: Metrics) -> Rows:
    columns = {"TPOT or step, mean": "tpot_mean_pct", "Median": "tpot_median_pct", "TTFT, median": "ttft_median_pct"}
    rows: Rows = [["Runs", "Count", *columns]]
    for name, label in _SETS.items():
        each = [metrics["serving"][split][name] for split in ("source_left_out", "family_left_out", "not_fitted")]
        rows.append([label, f"{each[0]['runs']:,}", *(_side_by_side(each, column) for column in columns.values())])
    return rows


def _reuse(metrics: Metrics) -> Rows:
    columns = {
        "Hit rate": "prefix_hit_rate",
        "Output tokens/s": "output_tokens_per_s",
        "TPOT": "tpot",
        "p90 TTFT": "ttft_p90",
    }
    rows: Rows = [["Mean / median error", "Runs", *columns]]
    for name, label in (("sessions", "Chat sessions, with and without offload"), ("routers", "Routers")):
        errors = metrics["serving"]["source_left_out"][name]
        cells = (
            " / ".join(filter(None, _cells(errors, f"{each}_mean_pct", f"{each}_median_pct")))
            for each in columns.values()
        )
        rows.append([label, str(errors["runs"]), *cells])
    return rows


def _with_coverage(errors: Metrics, name: str) -> str:
    if f"{name}_median_pct" not in errors:
        return ""
    return f"{errors[f'{name}_median_pct']:.1f} ({errors[f'{name}_in_range_pct']:.0f})"


def _sources(metrics: Metrics) -> Rows:
    rows: Rows = [["Source left out", "Runs", "TPOT or step", "p99 TPOT", "TTFT", "p99 TTFT"]]
    for source, errors in metrics["serving"]["by_source"].items():
        cells = (_with_coverage(errors, name) for name in ("tpot", "tpot_p99", "ttft", "ttft_p99"))
        if "tpot_median_pct" in errors:
            rows.append([source, f"{errors['runs']:,}", *cells])
    return rows


def _range(errors: Metrics, name: str) -> str:
    if f"{name}_width" not in errors:
        return ""
    figures = (errors[f"{name}_{figure}"] for figure in ("in_range_pct", "width", "interval_score"))
    return "{:.0f}, {:.2f}, {:.2f}".format(*figures)


def _ranges(metrics: Metrics) -> Rows:
    rows: Rows = [["Family left out", "Runs", "TPOT", "TTFT", "p99 TTFT"]]
    for name, label in _KINDS.items():
        errors = metrics["serving"]["family_left_out"]["kinds"][name]
        rows.append([label, f"{errors['runs']:,}", *(_range(errors, each) for each in ("tpot", "ttft", "ttft_p99"))])
    return rows


def _amd(metrics: Metrics) -> Rows:
    rows: Rows = [["Source", "Runs", "TPOT, mean / median", "Its range", "TTFT, median", "Its range"]]
    for source, errors in metrics["serving"]["rocm"]["by_source"].items():
        tpot = " / ".join(_cells(errors, "tpot_mean_pct", "tpot_median_pct"))
        ttft = (*_cells(errors, "ttft_median_pct"), _range(errors, "ttft"))
        rows.append([source, str(errors["runs"]), tpot, _range(errors, "tpot"), *ttft])
    return rows


def _training(metrics: Metrics) -> Rows:
    splits = [metrics["training"][split] for split in ("model_left_out", "source_left_out", "in_sample")]
    columns = [f"{name}_{figure}_pct" for name in ("tokens_per_s", "peak_memory_gb") for figure in ("mean", "in_range")]
    rows: Rows = [["Source", "Runs", "Tokens/s", "In range", "Peak memory", "In range"]]
    for source, errors in splits[0].items():
        cells = (_side_by_side((split[source] for split in splits), name, int("mean" in name)) for name in columns)
        rows.append([source, str(errors["runs"]), *cells])
    return rows


def _op_models(metrics: Metrics) -> Rows:
    splits = ("random", "offgrid", "shapes", "beyond")
    models = {"boosted": metrics["ops"]["split_error_pct"], **metrics["ops"]["baseline_error_pct"]}
    header = ["Model", *(f"`{split}`" for split in splits)]
    return [header, *([f"`{name}`", *_cells(errors, *splits)] for name, errors in models.items())]


def _left_out_gpus(metrics: Metrics) -> Rows:
    errors, in_range = (
        [metrics["ops"][f"{name}_gpu_{figure}_pct"] for name in ("left_out", "adapted")]
        for figure in ("error", "in_range")
    )
    rows: Rows = [["GPU", *_OPS.values(), "In range"]]
    for gpu in errors[0]:
        cells = (_side_by_side((each.get(gpu, {}) for each in errors), op) for op in _OPS)
        rows.append([f"`{gpu}`", *cells, _side_by_side(in_range, gpu, digits=0)])
    return rows


_TABLES: dict[str, Callable[[Metrics], Rows]] = {
    "headlines": _headlines,
    "serving": _serving,
    "sources": _sources,
    "reuse": _reuse,
    "ranges": _ranges,
    "amd": _amd,
    "training": _training,
    "op_models": _op_models,
    "left_out_gpus": _left_out_gpus,
}


def with_tables(page: str, metrics: Metrics) -> str:
    def filled(marked: re.Match[str]) -> str:
        header, *rows = _TABLES[marked[2]](metrics)
        lines = (f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))
        return f"{marked[1]}{''.join(lines)}{marked[3]}"

    return _MARKED.sub(filled, page)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        text = with_tables(path.read_text(encoding="utf-8"), read_manifest(SHIPPED).sections["errors"])
        path.write_text(text, encoding="utf-8")
