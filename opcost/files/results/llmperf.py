"""llmperf's summary. Its `inter_token_latency_s` is a request's whole time over its tokens, so it holds the TTFT."""

from __future__ import annotations

import math
from collections.abc import Collection

from opcost.files.results.load_test import PERCENTILES, Load, LoadTest, measurements
from opcost.files.results.record import Record

TOOL = "llmperf"
_LATENCIES = {"ttft": "ttft_s", "request_latency": "end_to_end_latency_s"}


def is_result(keys: Collection[str]) -> bool:
    return "results_ttft_s_mean" in keys or {"num_concurrent_requests", "mean_input_tokens"} <= set(keys)


def read_result(record: Record) -> LoadTest:
    results = record.below("results_")
    completed = results.number("num_completed_requests", whole=True)
    if completed == 0:
        return LoadTest(record=record, completed=0)
    input_len = results.require("results_number_input_tokens_mean", "number_input_tokens_mean")
    output_len = results.require("results_number_output_tokens_mean", "number_output_tokens_mean")
    found = {"output_tokens_per_s": results.number("mean_output_throughput_token_per_s")}
    for ours, theirs in _LATENCIES.items():
        found[f"{ours}_ms"] = 1000 * (results.number(f"{theirs}_mean") or 0)
        for percentile in PERCENTILES:
            found[f"{ours}_{percentile}_ms"] = 1000 * (results.number(f"{theirs}_quantiles_{percentile}") or 0)
    if not found["request_latency_ms"]:
        found["request_latency_ms"] = 1000 * output_len * (results.number("inter_token_latency_s_mean") or 0)
    clients = record.number("num_concurrent_requests", whole=True)
    return LoadTest(
        record=record,
        model=record.text("model"),
        load=Load(request_rate=math.inf, concurrency=clients) if clients else Load(),
        completed=completed,
        failed=results.number("number_errors", whole=True) or 0,
        requests_per_s=(results.number("num_completed_requests_per_min") or 0) / 60 or None,
        input_len=input_len,
        output_len=output_len,
        input_len_std=results.number("number_input_tokens_stddev"),
        output_len_std=results.number("number_output_tokens_stddev"),
        measured=measurements(record, output_len, found),
    )
