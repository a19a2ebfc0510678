"""GuideLLM's reports, from release 0.2 on.

Its `inter_token_latency_ms` is opcost's TPOT. Its `time_per_output_token_ms` counts the first token too.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from opcost.files.results.load_test import PERCENTILES, Load, LoadTest, measurements
from opcost.files.results.record import Record, flatten
from opcost.files.rows import NumberedRow
from opcost.files.sheet import header_key

TOOL = "GuideLLM"
# opcost's name, GuideLLM's, and milliseconds per unit.
_LATENCIES = (
    ("ttft", "time_to_first_token_ms", 1),
    ("tpot", "inter_token_latency_ms", 1),
    ("request_latency", "request_latency", 1000),
)
# From 0.4 on, a CSV column is headed by a group, a field and a statistic.
_METRIC_BY_HEADING = {
    "time_to_first_token_successful_ms": "time_to_first_token_ms",
    "inter_token_latency_successful_ms": "inter_token_latency_ms",
    "request_latency_successful_sec": "request_latency",
    "server_throughput_successful_requests_sec": "requests_per_second",
    "token_metrics_successful_input_tokens": "prompt_token_count",
    "token_metrics_successful_output_tokens": "output_token_count",
    "token_throughput_successful_output_tokens_sec": "output_tokens_per_second",
}
# Where a CSV cell's list of percentiles holds these.
_LIST_POSITIONS = {"p90": 7, "p95": 8, "p99": 9}
_JSON_CELLS = {"args": "args_", "worker": "worker_", "run_info_backend": "config_backend_"}
_STATUSES = ("successful", "errored", "incomplete")


def report_records(report: Mapping[object, object], path: Path) -> list[Record]:
    """One record for each benchmark of a JSON or YAML report. Empty for any other document."""
    benchmarks = next((value for key, value in report.items() if header_key(key) == "benchmarks"), None)
    if not isinstance(benchmarks, list):
        return []
    values = [flatten(benchmark) if isinstance(benchmark, Mapping) else {} for benchmark in benchmarks]
    return [Record(TOOL, path, number, each) for number, each in enumerate(values or [{}], start=1)]


def _json_cell(cell: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return None


def _metric_and_statistic(heading: str) -> tuple[str, str] | None:
    parts = re.fullmatch(r"(.+?)_(mean|median|std_dev|percentiles|min_0_1_.*)", heading)
    if parts is None:
        return None
    if parts[1].startswith("successful_"):
        return parts[1].removeprefix("successful_"), parts[2]
    return (_METRIC_BY_HEADING[parts[1]], parts[2]) if parts[1] in _METRIC_BY_HEADING else None


def _as_in_json(cells: Mapping[str, str]) -> dict[str, object]:
    values: dict[str, object] = {"strategy": cells.get("benchmark_strategy", cells.get("name"))}
    for status in _STATUSES:
        values[f"request_totals_{status}"] = cells.get(f"request_counts_{status}", cells.get(f"{status}_requests"))
    for heading, prefix in _JSON_CELLS.items():
        if isinstance(content := _json_cell(cells.get(heading, "")), dict):
            values |= flatten(content, prefix)
    for heading, cell in cells.items():
        if (names := _metric_and_statistic(heading)) is None:
            continue
        prefix = f"metrics_{names[0]}_successful"
        if names[1] in ("mean", "median", "std_dev"):
            values[f"{prefix}_{names[1]}"] = cell
        elif isinstance(points := _json_cell(cell), list) and len(points) > max(_LIST_POSITIONS.values()):
            values |= {f"{prefix}_percentiles_{name}": points[place] for name, place in _LIST_POSITIONS.items()}
    return values


def table_records(rows: Sequence[NumberedRow], path: Path) -> list[Record]:
    """One record for each row of a CSV report. Empty for any other table."""
    rows = [(number, cells) for number, cells in rows if any(cells) and header_key(cells[0]) != "total"]
    for position, (_, row) in enumerate(rows):
        keys = {header_key(cell) for cell in row}
        if {"run_info", "request_counts"} <= keys:
            depth = 3
        elif "successful_requests" in keys and any(key.startswith("successful_request_latency") for key in keys):
            depth = 1
        else:
            continue
        header_rows = [cells for _, cells in rows[position : position + depth]]
        headings = [header_key(" ".join(parts)) for parts in zip(*header_rows, strict=False)]
        body = [(number, cells) for number, cells in rows[position + depth :] if cells not in header_rows]
        return [
            Record(TOOL, path, number, _as_in_json(dict(zip(headings, cells, strict=False))))
            for number, cells in body
            if sum(map(bool, cells)) > 1
        ] or [Record(TOOL, path, 1, {})]
    return []


def _load(record: Record, metrics: Record) -> Load:
    """A CSV report gives the strategy as `poisson@4.00`, or in some releases by its name alone."""
    strategy = record.below("args_strategy_")
    if not strategy.values:
        strategy = record.below("config_strategy_")
    if not strategy.values:
        kind, _, level = (record.text("strategy") or "").partition("@")
        level_key = {"concurrent": "streams", "throughput": "max_concurrency"}.get(kind.lower(), "rate")
        strategy = Record(TOOL, record.path, record.row, {"type": kind, level_key: level})
    cap = strategy.limit("max_concurrency", whole=True)
    cap = None if cap == math.inf else cap
    match (strategy.text("type") or "").lower():
        case "synchronous":
            return Load(request_rate=math.inf, concurrency=1)
        case "concurrent":
            streams = strategy.number("streams") or metrics.number("request_concurrency_successful_mean")
            return Load(request_rate=math.inf, concurrency=streams) if streams else Load()
        case "throughput":
            return Load(request_rate=math.inf, concurrency=cap)
        case "constant" | "poisson" as arrivals:
            rate = strategy.number("rate") or metrics.require("its request rate", "requests_per_second_successful_mean")
            return Load(request_rate=rate, burstiness=math.inf if arrivals == "constant" else 1, concurrency=cap)
        case _:
            return Load()


def _latencies(metrics: Record) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    for ours, theirs, ms_per_unit in _LATENCIES:
        summary = metrics.below(f"{theirs}_successful_")
        found[f"{ours}_ms"] = ms_per_unit * (summary.number("mean") or 0)
        for percentile in PERCENTILES:
            key = "median" if percentile == "p50" else f"percentiles_{percentile}"
            found[f"{ours}_{percentile}_ms"] = ms_per_unit * (summary.number(key) or 0)
    return found


def read_result(record: Record) -> LoadTest:
    completed, failed, unfinished = (
        record.number(f"request_totals_{status}", f"metrics_request_totals_{status}", whole=True)
        for status in _STATUSES
    )
    if completed == 0:
        return LoadTest(record=record, completed=0)
    metrics = record.below("metrics_")
    input_len = metrics.require("the mean prompt_token_count", "prompt_token_count_successful_mean")
    output_len = metrics.require("the mean output_token_count", "output_token_count_successful_mean")
    found = _latencies(metrics) | {"output_tokens_per_s": metrics.number("output_tokens_per_second_successful_mean")}
    return LoadTest(
        record=record,
        model=record.text("worker_backend_model", "config_backend_model"),
        load=_load(record, metrics),
        completed=completed,
        failed=failed or 0,
        unfinished=unfinished or 0,
        requests_per_s=metrics.number("requests_per_second_successful_mean"),
        input_len=input_len,
        output_len=output_len,
        input_len_std=metrics.number("prompt_token_count_successful_std_dev"),
        output_len_std=metrics.number("output_token_count_successful_std_dev"),
        measured=measurements(record, output_len, found),
    )
