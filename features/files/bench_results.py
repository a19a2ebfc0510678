"""Result files of `vllm bench serve`, SGLang's `bench_serving`, and a training sweep, as rows of flags."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from opcost.errors import InputError
from opcost.features.files.sheet import Sheet
from opcost.features.files.text import MAX_TABLE_BYTES, decode, parse_json_values, read_bytes

_SERVER_FLAGS = {
    "model_path": "model",
    "version": "engine_version",
    "pp_size": "pp",
    "ep_size": "ep",
    "chunked_prefill_size": "token_budget",
    "max_running_requests": "max_seqs",
    "mem_fraction_static": "memory_fraction",
}
_QUANTIZATIONS = {"modelopt_fp4": "nvfp4", "modelopt_fp8": "fp8", "awq": "int4", "gptq": "int4", "w8a8_int8": "int8"}


def _number(record: Mapping[str, Any], key: str, place: str) -> float:
    value = record.get(key)
    if value is None:
        raise InputError(f"{place}: the key '{key}' is missing.")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number < math.inf or isinstance(value, bool):
        raise InputError(f"{place}, key '{key}': {value!r} is not a positive number.")
    return number


def _server_flags(info: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Only SGLang reports its own settings. `backend` names the client's protocol, so it never gives the engine."""
    if info.get("speculative_algorithm") or info.get("disaggregation_mode") not in (None, "null"):
        raise InputError(f"{place}: the server used speculative decoding or separate workers, which this cannot match.")
    flags = {flag: info[key] for key, flag in _SERVER_FLAGS.items() if info.get(key) not in (None, -1)}
    gpus, groups = (int(_number({key: 1, **info}, key, place)) for key in ("tp_size", "dp_size"))
    if groups > 1 and not info.get("enable_dp_attention"):
        raise InputError(f"{place}: the run covers {groups} replicas (dp_size); measure one.")
    flags |= {"engine": "sglang", "tp": gpus // groups, "attention_dp": groups}
    if str(info.get("kv_cache_dtype")).startswith("fp8"):
        flags["kv_cache"] = "fp8"
    return flags | {"weights": _QUANTIZATIONS.get(str(info.get("quantization")), info.get("quantization"))}


def _serving_row(record: Mapping[str, Any], place: str) -> dict[str, Any]:
    completed = _number(record, "completed", place)
    input_len, output_len = (_number(record, f"total_{kind}_tokens", place) / completed for kind in ("input", "output"))
    ttft_ms, tpot_ms = _number(record, "mean_ttft_ms", place), _number(record, "mean_tpot_ms", place)
    if str(record.get("request_rate", "inf")).lower() in ("inf", "infinity", "none"):
        limit = _number(record, "max_concurrency", place) if record.get("max_concurrency") else completed
        clients = min(limit, completed)
    else:
        # At a fixed request rate, Little's law gives the mean number in the system.
        clients = completed / _number(record, "duration", place) * (ttft_ms + (output_len - 1) * tpot_ms) / 1000
    info = record.get("server_info")
    return {
        "model": record.get("model_id"),
        **(_server_flags(info, place) if isinstance(info, dict) else {}),
        "concurrency": max(1, round(clients)),
        "input_len": max(1, round(input_len)),
        "output_len": max(1, round(output_len)),
        "measured_ttft_ms": ttft_ms,
        "measured_tpot_ms": tpot_ms,
    }


def _serving_sheet(records: list[tuple[int, Mapping[str, Any]]], path: Path) -> Sheet:
    rows, lines, skipped = [], [], Counter[str]()
    for line, record in records:
        if record.get("completed") == 0:
            skipped["run whose requests all failed"] += 1
        else:
            rows.append(_serving_row(record, f"{path}, row {line}"))
            lines.append(line)
    if not rows:
        raise InputError(
            f"{path}, row {records[0][0]}, key 'completed': every request failed, so nothing was measured."
        )
    return Sheet(str(path), pd.DataFrame(rows, index=lines), skipped)


def _sweep_sheet(sweep: Mapping[str, Any], path: Path) -> Sheet:
    rows, skipped = {}, Counter[str]()
    for number, result in enumerate(sweep["results"], start=1):
        place = f"{path}, result {number}"
        if not isinstance(result, dict):
            raise InputError(f"{place}: expected an object of keys and values.")
        if result.get("tok_s") is None and ("error" in result or "oom" in result):
            skipped["run that failed"] += 1
            continue
        rows[number] = {
            "gpu": sweep.get("gpu"),
            "micro_batch": _number(result, "mb", place),
            "seq_len": _number(result, "ctx", place),
            "compile": str(result.get("compile")).lower() not in ("none", "false", "eager", "off", "no", ""),
            "measured_tokens_per_s": _number(result, "tok_s", place),
            "measured_peak_memory_gb": _number(result, "peak_gb", place) if result.get("peak_gb") else None,
        }
    if not rows:
        raise InputError(f"{path}: the sweep holds no finished run.")
    return Sheet(str(path), pd.DataFrame.from_dict(rows, orient="index"), skipped)


def read_bench_results(path: Path) -> Sheet | None:
    """None for a file that is not one of these."""
    content = read_bytes(path, MAX_TABLE_BYTES)
    if content.startswith((b"PAR1", b"PK\x03\x04")) or not re.match(r"\s*(\[\s*)?\{", text := decode(content, path)):
        return None
    values = parse_json_values(text, path)
    records = [(line, item) for line, value in values for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(record, dict) for _, record in records):
        return None
    if len(records) == 1 and isinstance(records[0][1].get("results"), list):
        return _sweep_sheet(records[0][1], path)
    is_serving = any(key in records[0][1] for key in ("completed", "mean_tpot_ms", "total_output_tokens"))
    return _serving_sheet(records, path) if is_serving else None
