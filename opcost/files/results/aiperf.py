"""The summaries of AIPerf and of GenAI-Perf, which it succeeds. Their `inter_token_latency` is opcost's TPOT."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opcost.errors import InputError
from opcost.files.results.load_test import PERCENTILES, Load, LoadTest, measurements
from opcost.files.results.record import Record, flatten
from opcost.files.rows import NumberedRow
from opcost.files.sheet import header_key

TOOL = "AIPerf or GenAI-Perf"
_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "request_latency": "request_latency",
}
_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}
_SIGNS = ("request_latency_avg", "time_to_first_token_avg", "error_request_count_avg")
_BURSTINESS = {"constant": math.inf, "poisson": 1.0}
# Both tools name the folder of a run after its load.
_FOLDER_LOAD = re.compile(r"-(concurrency|request_rate)(\d+(?:\.\d+)?)(?=-|$)")


def is_result(keys: Collection[str]) -> bool:
    return "aiperf_version" in keys or any(sign in keys or f"records_{sign}" in keys for sign in _SIGNS)


def table_records(rows: Sequence[NumberedRow], path: Path) -> list[Record]:
    """A CSV summary or its printed table, under the keys of the JSON one. Empty for any other table.

    It has a row per metric, in sections that each start with a header. A metric that comes again starts another run.
    """
    runs: list[tuple[int, dict[str, object]]] = []
    statistics: list[str] = []
    for number, cells in rows:
        label, *figures = cells or [""]
        if header_key(label) in ("metric", "statistic"):
            statistics = ["avg" if key == "value" else key for key in map(header_key, figures)]
        elif "metric" in map(header_key, figures):  # the section on the GPUs' telemetry
            statistics = []
        elif statistics[:1] == ["avg"] and label and any(figures):
            name, _, unit = label.partition("(")
            metric = header_key(name)
            if not runs or (f"{metric}_avg" in runs[-1][1] and metric in _LATENCIES.values()):
                runs.append((number, {}))
            if any(figures[len(statistics) :]):
                raise InputError(f"{path}, row {number}: more cells than its header; is a separator inside a value?")
            values = {f"{metric}_{key}": figure for key, figure in zip(statistics, figures, strict=False)}
            runs[-1][1].update(values | {f"{metric}_unit": unit.rstrip(") ")})
    return [Record(TOOL, path, number, values) for number, values in runs if is_result(values)]


def _latencies(record: Record) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    for ours, theirs in _LATENCIES.items():
        summary = record.below(f"{theirs}_")
        unit = header_key(summary.text("unit") or "ms")
        if unit not in _MS_PER_UNIT:
            raise InputError(f"{record.place}: {theirs} is in '{unit}', which is no unit of time.")
        found[f"{ours}_ms"] = _MS_PER_UNIT[unit] * (summary.number("avg") or 0)
        for percentile in PERCENTILES:
            found[f"{ours}_{percentile}_ms"] = _MS_PER_UNIT[unit] * (summary.number(percentile) or 0)
    return found


def _objects(config: Record, key: str) -> list[Record]:
    items = config.values.get(key)
    if not isinstance(items, list):
        return []
    return [replace(config, values=flatten(item)) for item in items if isinstance(item, Mapping)]


def _load_options(config: Record) -> Record:
    """Each generation of the tools keeps the load in another place."""
    phases = [phase for phase in _objects(config, "phases") if "warmup" not in (phase.text("kind"), phase.text("name"))]
    if len(phases) > 1:
        raise config.lacks(f"a single load: it mixes {len(phases)} phases")
    for options in (*phases, config.below("loadgen_"), config.below("perf_analyzer_stimulus_"), config):
        if options.values:
            return options
    return replace(config, values=dict(_FOLDER_LOAD.findall(config.path.absolute().parent.name)))


def _load(config: Record) -> Load:
    options = _load_options(config)
    concurrency = options.number("concurrency", whole=True) or None
    rate = options.number("rate", "request_rate")
    if not rate:
        return Load(request_rate=math.inf, concurrency=concurrency) if concurrency else Load()
    # GenAI-Perf spaces its requests evenly; AIPerf's default is Poisson.
    is_genai_perf = "genai" in config.path.name or bool(config.below("perf_analyzer_").values)
    pattern = options.text("type", "arrival_pattern", "request_rate_mode") or ("constant" if is_genai_perf else "")
    burstiness = options.number("smoothness", "arrival_smoothness") or _BURSTINESS.get(pattern.lower())
    return Load(request_rate=rate, burstiness=burstiness, concurrency=concurrency)


def _model(config: Record) -> str | None:
    models = _objects(config, "models_items")
    return models[0].text("name") if len(models) == 1 else config.text("endpoint_model_names", "model_names", "model")


def read_result(record: Record) -> LoadTest:
    record = replace(record, values={**record.below("records_").values, **record.values})
    completed = record.number("request_count_avg")
    failed = record.number("error_request_count_avg") or 0
    failed = max(failed, sum(error.number("count", whole=True) or 0 for error in _objects(record, "error_summary")))
    if completed == 0 or (failed and completed is None):
        return LoadTest(record=record, completed=0)
    input_len = record.require("the mean input sequence length", "input_sequence_length_avg", "num_input_token_avg")
    output_len = record.require("the mean output sequence length", "output_sequence_length_avg", "num_output_token_avg")
    tokens_per_s = record.number("output_token_throughput_avg")
    config = record.below("input_config_")
    return LoadTest(
        record=record,
        model=_model(config),
        load=_load(config),
        completed=completed,
        failed=failed,
        # Two decimals say little of a low request rate, so the token rate comes first.
        requests_per_s=tokens_per_s / output_len if tokens_per_s else record.number("request_throughput_avg"),
        input_len=input_len,
        output_len=output_len,
        input_len_std=record.number("input_sequence_length_std"),
        output_len_std=record.number("output_sequence_length_std"),
        measured=measurements(record, output_len, _latencies(record) | {"output_tokens_per_s": tokens_per_s}),
        accepted_length=record.number("spec_decode_acceptance_length_avg", "acceptance_length_avg") or None,
    )
