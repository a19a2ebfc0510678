"""InferenceX's aggregated results. Times are in seconds, and `tp` counts all of a worker's GPUs."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import replace

from opcost.files.results.load_test import Load, LoadTest, latencies_in_seconds, measurements
from opcost.files.results.record import Record
from opcost.files.results.server import Server

TOOL = "InferenceX"
_LATENCIES = {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "request_latency": "e2el"}
_ENGINES = {"trt": "trtllm", "sglang": "sglang", "vllm": "vllm"}
# Only the engines' own images are tagged with the engine's version.
_IMAGE_VERSION = re.compile(r"(?:vllm/vllm-openai|lmsysorg/sglang|tensorrt-llm/release):v?(\d+\.\d+\.\d+)")
# The harness draws each length evenly from this share of the stated one up to the whole.
_SHORTEST_SHARE = 0.8


def is_result(keys: Collection[str]) -> bool:
    return {"conc", "isl", "osl"} <= set(keys) and any(key.endswith("_tpot") for key in keys)


def _layout(worker: Record) -> dict[str, object]:
    gpus = math.ceil(worker.require("its tensor parallel size", "tp", whole=True))
    groups = gpus if worker.is_true("dp_attention") else 1
    counts = {"ep": worker.number("ep"), "pp": worker.number("pp"), "replicas": worker.number("num_workers")}
    return {"tp": gpus // groups, "attention_dp": groups} | {
        name: round(count) for name, count in counts.items() if count and count > 1
    }


def _server(record: Record) -> Server:
    framework = (record.text("framework") or "").lower()
    version = _IMAGE_VERSION.search(record.text("image") or "")
    prefill = record.below("prefill_")
    worker = next((each for each in (record.below("decode_"), prefill) if each.number("tp")), record)
    flags = {
        "gpu": (record.text("hw", "hardware") or "").partition("-")[0],  # as in `b200-trt`
        "engine": next((engine for name, engine in _ENGINES.items() if name in framework), framework),
        "engine_version": version and version[1],
        "weights": (record.text("precision") or "").lower(),
        "draft_method": record.text("spec_decoding"),
        **_layout(worker),
    }
    if record.is_true("disagg") and prefill.number("tp"):
        own = _layout(prefill)
        flags |= {f"prefill_{name}": own.get(name, 1) for name in ("tp", "attention_dp", "ep")}
        flags["prefill_workers"] = prefill.number("num_workers")
    return Server(
        flags={name: value for name, value in flags.items() if value},
        speculates=bool(flags["draft_method"]),
        disaggregated=record.is_true("disagg"),
    )


def read_result(record: Record) -> LoadTest:
    record = replace(record, values={**record.below("metrics_").values, **record.values})
    longest_input, longest_output = (record.require(f"its {key}", key, whole=True) for key in ("isl", "osl"))
    mean_share = (1 + _SHORTEST_SHARE) / 2
    std_share = (1 - _SHORTEST_SHARE) / math.sqrt(12)
    found = latencies_in_seconds(record, _LATENCIES, "{statistic}_{latency}")
    return LoadTest(
        record=record,
        model=record.text("model"),
        server=_server(record),
        load=Load(request_rate=math.inf, concurrency=record.require("its concurrency", "conc", whole=True)),
        input_len=mean_share * longest_input,
        output_len=mean_share * longest_output,
        input_len_std=std_share * longest_input,
        output_len_std=std_share * longest_output,
        measured=measurements(record, mean_share * longest_output, found),
    )
