"""inference-perf's report of a stage. Times are in seconds. Its normalized time per token holds the TTFT."""

from __future__ import annotations

import math
from collections.abc import Collection

from opcost.files.results.load_test import Load, LoadTest, latencies_in_seconds
from opcost.files.results.record import Record

TOOL = "inference-perf"
_LATENCIES = {"ttft": "time_to_first_token", "tpot": "time_per_output_token", "request_latency": "request_latency"}


def is_result(keys: Collection[str]) -> bool:
    return "load_summary_count" in keys


def _load(summary: Record) -> Load:
    if concurrency := summary.number("concurrency", whole=True):
        return Load(request_rate=math.inf, concurrency=concurrency)
    return Load(request_rate=summary.number("requested_rate") or None)


def read_result(record: Record) -> LoadTest:
    successes = record.below("successes_")
    failed = record.number("failures_count", whole=True) or 0
    completed = successes.number("count", whole=True)
    if completed is None:
        completed = max(record.require("the number of requests", "load_summary_count", whole=True) - failed, 0)
    if completed == 0:
        return LoadTest(record=record, completed=0)
    successes.require("the mean request latency", "latency_request_latency_mean")
    requests_per_s = successes.require("its throughput in requests", "throughput_requests_per_sec")
    tokens_per_s = successes.require("its throughput in output tokens", "throughput_output_tokens_per_sec")
    found = latencies_in_seconds(successes, _LATENCIES, "latency_{latency}_{statistic}")
    return LoadTest(
        record=record,
        load=_load(record.below("load_summary_")),
        completed=completed,
        failed=failed,
        requests_per_s=requests_per_s,
        input_len=successes.require("the mean prompt length", "prompt_len_mean", "prompt_tokens_mean"),
        output_len=tokens_per_s / requests_per_s,
        measured=found | {"output_tokens_per_s": tokens_per_s},
    )
