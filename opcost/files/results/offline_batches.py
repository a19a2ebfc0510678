"""Benchmarks that hand an engine all their requests at once, and time the whole: vLLM's and SGLang's."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from opcost.files.results.load_test import Load, LoadTest
from opcost.files.results.record import Record
from opcost.files.results.server import Server

TOOL = "`vllm bench throughput` or SGLang's bench_one_batch_server"
_PRINTED = re.compile(
    r"Throughput: (?P<requests_per_s>[\d.]+) requests/s, (?P<tokens_per_s>[\d.]+) total tokens/s"
    r"(?:.{0,300}?prompt tokens:\s+(?P<input_tokens>\d+).{0,300}?output tokens:\s+(?P<output_tokens>\d+))?",
    re.DOTALL,
)


def is_result(keys: Collection[str]) -> bool:
    return {"elapsed_time", "total_num_tokens"} <= set(keys) or {"batch_size", "last_ttft", "latency"} <= set(keys)


def _as_json(printed: Record) -> Record:
    inputs, outputs = (printed.require("the lines with its totals", f"{side}_tokens") for side in ("input", "output"))
    duration_s = (inputs + outputs) / printed.require("its throughput", "tokens_per_s")
    requests = max(1, round(duration_s * printed.require("its throughput", "requests_per_s")))
    lengths = {"input_len": inputs / requests, "output_len": outputs / requests}
    return replace(printed, values={"elapsed_time": duration_s, "num_requests": requests, **lengths})


def console_records(text: str, path: Path) -> list[Record]:
    """From the lines that `vllm bench throughput` prints."""
    lines = _PRINTED.finditer(text)
    return [_as_json(Record(TOOL, path, text.count("\n", 0, line.start()) + 1, line.groupdict())) for line in lines]


def read_result(record: Record) -> LoadTest:
    requests = record.require("its number of requests", "num_requests", "batch_size", whole=True)
    return LoadTest(
        record=record,
        server=Server(flags={"engine": "vllm" if "elapsed_time" in record.values else "sglang"}),
        load=Load(request_rate=math.inf),
        completed=requests,
        input_len=record.number("input_len") or 0,
        output_len=record.number("output_len") or 0,
        total_len=(record.number("total_num_tokens", whole=True) or 0) / requests,
        measured={"requests_per_s": requests / record.require("its duration", "elapsed_time", "latency")},
    )
