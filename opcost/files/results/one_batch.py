"""SGLang's bench_one_batch, which times single steps with no scheduler: its JSON Lines, or what it prints."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from opcost.files.results.record import Record
from opcost.files.sheet import Sheet

TOOL = "SGLang's bench_one_batch"
_PRINTED = re.compile(
    r"Prefill\. latency: *(?P<prefill_latency>[\d.]+) s, throughput: *(?P<prefill_throughput>[\d.]+)"
    r"(?:(?!Prefill\.).)*?median latency: *(?P<median_decode_latency>[\d.]+) s, median throughput: *(?P<rate>[\d.]+)"
    r".{0,300}?Total\. latency: *(?P<total_latency>[\d.]+)",
    re.DOTALL,
)
# The median decode step sees half of the output too. Beyond this share of the prompt, it gets a row of its own.
_NEGLIGIBLE_GROWTH = 0.1


def is_result(keys: Collection[str]) -> bool:
    return {"batch_size", "input_len", "prefill_latency"} <= set(keys)


def _with_sizes(printed: Record) -> Record:
    """No size is printed, but each is a latency times its throughput."""
    prefill_s, prefill_rate, decode_s, decode_rate, total_s = (printed.require(key, key) for key in printed.values)
    batch = max(1, round(decode_s * decode_rate))
    sizes = {"batch_size": batch, "input_len": round(prefill_s * prefill_rate / batch)}
    return replace(printed, values={**printed.values, **sizes, "output_len": max(total_s - prefill_s, 0) // decode_s})


def console_records(text: str, path: Path) -> list[Record]:
    """Without the warm-up, which comes before the word Benchmark."""
    runs = _PRINTED.finditer(text, max(text.find("Benchmark ..."), 0))
    return [_with_sizes(Record(TOOL, path, text.count("\n", 0, run.start()) + 1, run.groupdict())) for run in runs]


def read_steps(records: Sequence[Record]) -> Sheet:
    """A table for `opcost estimate step`."""
    rows = []
    for record in (replace(record, tool=TOOL) for record in records):
        input_len = round(record.require("its input_len", "input_len", whole=True))
        step = {"engine": "sglang", "batch": round(record.require("its batch_size", "batch_size", whole=True))}
        prefill = {"measured_prefill_ms": 1000 * record.require("its prefill_latency", "prefill_latency")}
        decode = {"measured_decode_ms": 1000 * (record.number("median_decode_latency") or 0) or None}
        grown = round((record.number("output_len") or 0) / 2)
        if grown <= _NEGLIGIBLE_GROWTH * input_len:
            rows.append(step | {"input_len": input_len} | prefill | decode)
        else:
            rows += [step | {"input_len": input_len} | prefill, step | {"input_len": input_len + grown} | decode]
    return Sheet(str(records[0].path), pd.DataFrame(rows, index=range(1, len(rows) + 1), dtype=object))
