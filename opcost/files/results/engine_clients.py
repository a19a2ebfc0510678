"""The results of `vllm bench serve` and of SGLang's client. Both define TTFT and TPOT as opcost does."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection
from dataclasses import replace

from opcost.files.results.load_test import PERCENTILES, Load, LoadTest, measurements
from opcost.files.results.record import Record
from opcost.files.results.server import Server, read_server

TOOL = "vLLM's or SGLang's benchmark client"
# opcost's name for a latency, and the clients'.
_LATENCIES = {"ttft": ("ttft",), "tpot": ("tpot",), "itl": ("itl",), "request_latency": ("e2el", "e2e_latency")}


def is_result(keys: Collection[str]) -> bool:
    if "total_output_tokens" in keys or "total_input_tokens" in keys:
        return True
    # A table of cases may name its measurements as these clients do.
    has_lengths = any(key in keys for key in ("input_len", "isl", "concurrency", "trace"))
    return not has_lengths and ("mean_tpot_ms" in keys or "completed" in keys)


def _latencies(record: Record) -> dict[str, float | None]:
    found = {}
    for ours, theirs in _LATENCIES.items():
        found[f"{ours}_ms"] = record.number(*(f"mean_{name}_ms" for name in theirs))
        for percentile in PERCENTILES:
            statistic = "median" if percentile == "p50" else percentile
            found[f"{ours}_{percentile}_ms"] = record.number(*(f"{statistic}_{name}_ms" for name in theirs))
    return found


def _length_std(record: Record, side: str) -> float | None:
    lengths = record.values.get(f"{side}_lens")
    if isinstance(lengths, list):
        counts = [length for length in lengths if isinstance(length, int) and 0 < length < 2**31]
        return statistics.pstdev(counts) if counts else None
    # SGLang draws evenly from ratio x length up to the length.
    ratio = record.number("random_range_ratio")
    longest = record.number(f"random_{side}_len", whole=True)
    if ratio is None or longest is None or not str(record.text("dataset_name")).startswith("random"):
        return None
    return longest * max(1 - ratio, 0) / math.sqrt(12)


def _load(record: Record) -> Load:
    if record.text("ramp_up_strategy") is not None or record.text("request_rate") == "trace":
        raise record.lacks("a single request rate: its load ramped up or followed a trace")
    concurrency = record.limit("max_concurrency", whole=True)
    rate = record.limit("request_rate")
    return Load(
        request_rate=math.inf if rate is None and concurrency else rate,
        burstiness=record.limit("burstiness"),
        concurrency=None if concurrency == math.inf else concurrency,
    )


def _server(record: Record) -> Server:
    """Only SGLang reports its own settings. `backend` names the client's protocol, so it never gives the engine."""
    reported = record.below("server_info_")
    if reported.values:
        return read_server(reported, "sglang")
    # What a user added with `--metadata`, or as columns beside collected results.
    server = read_server(record, None)
    added = {name: record.text(name) for name in ("gpu", "engine", "engine_version") if record.text(name)}
    return replace(server, flags={**server.flags, **added})


def read_result(record: Record) -> LoadTest:
    if record.number("completed", whole=True) == 0:
        return LoadTest(record=record, completed=0)
    completed = record.require("the number of completed requests", "completed", whole=True)
    input_tokens = record.require("the total of input tokens", "total_input_tokens", whole=True)
    output_tokens = record.require("the total of generated tokens", "total_output_tokens", whole=True)
    failed = record.number("failed", whole=True)
    if failed is None:
        failed = max((record.number("num_prompts", whole=True) or 0) - completed, 0)
    duration_s = record.number("duration")
    drafts = record.number("spec_decode_num_drafts", whole=True)
    drafted_tokens = record.number("spec_decode_draft_tokens", whole=True)
    found = _latencies(record) | {"output_tokens_per_s": record.number("output_throughput")}
    return LoadTest(
        record=record,
        model=record.text("model_id", "model"),
        server=_server(record),
        load=_load(record),
        completed=completed,
        failed=failed,
        requests_per_s=completed / duration_s if duration_s else record.number("request_throughput"),
        input_len=input_tokens / completed,
        output_len=output_tokens / completed,
        input_len_std=_length_std(record, "input"),
        output_len_std=_length_std(record, "output"),
        measured=measurements(record, output_tokens / completed, found),
        accepted_length=record.number("spec_decode_acceptance_length", "accept_length") or None,
        draft_tokens=drafted_tokens / drafts if drafts and drafted_tokens else None,
    )
