"""A tool's results as a table of cases with their measurements, for the closed form or for the simulator."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from opcost.architectures.loading import load_architecture
from opcost.errors import InputError
from opcost.files.gpu_specs import find_gpu
from opcost.files.results import engine_clients
from opcost.files.results.detect import Results
from opcost.files.results.load_test import Load, LoadTest
from opcost.files.results.record import UnusableFileError
from opcost.files.results.server import Server
from opcost.files.sheet import Sheet

# Requests that fail leave early, so the rest meet a lighter load than the file describes.
MAX_FAILED_SHARE = 0.1
_MAX_UNFINISHED_SHARE = 0.25
# When all requests come at once, about half of them are in flight on average. A closed loop keeps far fewer.
_BURST_IN_FLIGHT_SHARE = 0.35
# A chunk with several tokens makes the gap between chunks longer than the time per token.
_TOKENS_PER_CHUNK_LIMIT = 1.5
_STEADY_MEASUREMENTS = ("ttft_ms", "tpot_ms", "request_latency_ms")
_FORMATS_MEANT = {"fp8": ("fp8", "fp8_block"), "fp4": ("nvfp4", "mxfp4")}
_logger = logging.getLogger(__name__)

Cells = dict[str, object]


def _reason_to_skip(test: LoadTest, flags: Mapping[str, Any], simulated: bool, for_calibration: bool) -> str | None:
    if test.failed_share == 1:
        return "every request failed"
    if test.failed_share > MAX_FAILED_SHARE:
        counts = f"{test.failed:,.0f} of {test.failed + (test.completed or 0):,.0f}"
        return f"{test.failed_share:.0%} of the requests failed ({counts}), so the rest met another load"
    if test.server.disaggregated and not (simulated and {**flags, **test.server.flags}.get("prefill_workers")):
        return "the server was disaggregated; `simulate` and `calibrate` take --prefill-workers"
    if test.speculates and for_calibration:
        return "the server used speculative decoding, which would bend the costs of plain steps"
    if for_calibration and not test.measured.keys() & {"ttft_ms", "tpot_ms"}:
        return "it has no time to first token or per output token, so it serves only for --runs"
    if simulated:
        return None
    if test.speculates:
        return "the server used speculative decoding, which only `opcost simulate` can match"
    return None


def _warn_of_oddities(test: LoadTest) -> None:
    place = test.record.place
    if test.failed:
        _logger.warning("%s: %.0f of its requests failed, and are in none of its figures.", place, test.failed)
    if test.completed and test.unfinished > _MAX_UNFINISHED_SHARE * (test.completed + test.unfinished):
        _logger.warning(
            "%s: %.0f requests were cut off by the time limit, so its means favour short ones.", place, test.unfinished
        )
    tokens_per_chunk = test.measured.get("itl_ms", 0) / test.measured.get("tpot_ms", math.inf)
    if tokens_per_chunk > _TOKENS_PER_CHUNK_LIMIT and not test.speculates:
        _logger.warning(
            "%s: tokens arrived %.1f at a time. Unless the server has a stream interval, it used speculative decoding.",
            place,
            tokens_per_chunk,
        )


def _load(test: LoadTest, flags: Mapping[str, Any]) -> Load:
    """The file's load, else that of the flags, else the likeliest."""
    if test.load.request_rate is not None:
        return test.load
    if flags.get("concurrency") or flags.get("request_rate"):
        return Load(request_rate=flags.get("request_rate") or math.inf, concurrency=flags.get("concurrency"))
    in_flight = test.mean_in_flight
    if in_flight is None:
        raise test.record.lacks("its load; give --concurrency")
    may_burst = test.record.tool == engine_clients.TOOL and test.completed is not None
    if may_burst and in_flight > _BURST_IN_FLIGHT_SHARE * (test.completed or 0):
        load = Load(request_rate=math.inf)
        guess = "that all came at once"
    else:
        load = Load(request_rate=math.inf, concurrency=max(1, round(in_flight)))
        guess = f"a concurrency of {load.concurrency}"
    _logger.warning(
        "%s: the file does not say how requests were sent; its throughput suggests %s. If not, give the load as flags.",
        test.record.place,
        guess,
    )
    return load


def _requests(test: LoadTest) -> int | None:
    return round(test.completed + test.unfinished) if test.completed else None


def _steady_cells(test: LoadTest, load: Load) -> Cells:
    clients = min(load.concurrency or math.inf, _requests(test) or math.inf)
    if load.request_rate != math.inf:
        clients = min(clients, test.mean_in_flight or math.inf)
    if clients == math.inf:
        raise test.record.lacks("its duration and number of requests")
    measured = {f"measured_{name}": test.measured.get(name) for name in _STEADY_MEASUREMENTS}
    measured["measured_requests_per_s"] = test.measured.get("requests_per_s")
    return {"concurrency": max(1, round(clients)), **measured}


def _speculation_cells(test: LoadTest) -> Cells:
    draft_tokens = round(test.draft_tokens) if test.draft_tokens else test.server.flags.get("draft_tokens")
    return {"draft_tokens": draft_tokens, "accepted_length": test.accepted_length}


def _simulated_cells(test: LoadTest, load: Load) -> Cells:
    is_closed_loop = load.request_rate == math.inf and load.concurrency
    return {
        "request_rate": None if is_closed_loop else load.request_rate,
        "burstiness": None if load.request_rate == math.inf else load.burstiness,
        "concurrency": max(1, round(load.concurrency)) if load.concurrency else None,
        "input_len_std": test.input_len_std,
        "output_len_std": test.output_len_std,
        "kv_cache_tokens": test.server.kv_cache_tokens,
        **_speculation_cells(test),
        **{f"measured_{name}": value for name, value in test.measured.items()},
    }


def _cache_cells(server: Server) -> Cells:
    return {"measured_kv_cache_tokens": server.kv_cache_tokens, "measured_cache_pool_gb": server.cache_pool_gb}


def _test_cells(test: LoadTest, load: Load, simulated: bool) -> Cells:
    return {
        "model": test.model,
        **test.server.flags,
        "requests": _requests(test),
        "input_len": max(1, round(test.input_len)),
        "output_len": max(1, round(test.output_len)),
        **(_simulated_cells(test, load) if simulated else _steady_cells(test, load) | _cache_cells(test.server)),
    }


def _with_lengths(test: LoadTest, flags: Mapping[str, Any]) -> LoadTest:
    """Where the file has only their sum, one flag gives both."""
    if test.input_len and test.output_len:
        return test
    input_len = flags.get("input_len") or test.total_len - flags.get("output_len", 0)
    if not 0 < input_len < test.total_len:
        raise test.record.lacks(
            f"how its {test.total_len:,.0f} tokens a request divide. Give an --input-len or --output-len below that"
        )
    return replace(test, input_len=input_len, output_len=test.total_len - input_len)


def _with_ranks_placed(server: Server, model: object) -> Server:
    """vLLM shards each expert over all data-parallel ranks, also without expert parallelism."""
    with suppress(InputError):  # the row's estimate reports the model
        if server.ranks_share_experts and load_architecture(str(model)).experts:
            flags = {"attention_dp" if name == "replicas" else name: value for name, value in server.flags.items()}
            return replace(server, flags=flags)
    return server


def _on_its_server(test: LoadTest, log: Server | None, flags: Mapping[str, Any]) -> LoadTest:
    """A run that does not report its own server ran on the logged one."""
    server = test.server
    if log is not None and not server.flags.keys() > {"engine"}:
        server = replace(log, flags={**log.flags, **server.flags})
    model = flags.get("model") or server.flags.get("model") or test.model
    return replace(test, server=_with_ranks_placed(server, model))


def _tests_sheet(
    results: Results, path: Path, flags: Mapping[str, Any], simulated: bool, for_calibration: bool
) -> Sheet:
    rows = []
    numbers = []
    paced = False
    skipped = Counter[str]()
    for test in (_on_its_server(test, results.log, flags) for test in results.tests):
        if reason := _reason_to_skip(test, flags, simulated, for_calibration):
            skipped[reason] += 1
            continue
        _warn_of_oddities(test)
        load = _load(test, flags)
        paced |= load.request_rate != math.inf
        rows.append(_test_cells(_with_lengths(test, flags), load, simulated))
        numbers.append(test.record.row)
    if not rows:
        raise UnusableFileError(f"{results.tests[0].record.place}: no run can be used: {'; '.join(skipped)}.")
    if paced and not simulated:
        _logger.warning(
            "%s: a run at a fixed rate counts as its mean number of requests in flight. `opcost simulate --runs`"
            " replays the rate itself.",
            path,
        )
    return Sheet(str(path), pd.DataFrame(rows, index=numbers, dtype=object), skipped)


def _log_sheet(log: Server, path: Path) -> Sheet:
    if log.kv_cache_tokens is None and log.cache_pool_gb is None:
        raise UnusableFileError(
            f"{path}: this is a start-up log of {log.flags['engine']}, but it lacks the line with the KV cache's size."
        )
    if log.speculates:
        raise UnusableFileError(f"{path}: the server used speculative decoding, whose drafter takes memory too.")
    return Sheet(str(path), pd.DataFrame([{**log.flags, **_cache_cells(log)}], index=[1], dtype=object))


def _checkpoints_format(weights: str, model: object, gpu: object) -> str:
    """The engines call block-scaled checkpoints `fp8` too, and InferenceX calls every 4-bit float `fp4`."""
    if weights not in _FORMATS_MEANT:
        return weights
    with suppress(InputError):  # the row's estimate reports the model or the GPU
        if (stored := load_architecture(str(model)).quantization.weights) in _FORMATS_MEANT[weights]:
            return stored
        if weights == "fp4":
            return find_gpu(str(gpu)).platform.fp4_format
    return _FORMATS_MEANT[weights][0]


def _completed(sheet: Sheet, flags: Mapping[str, Any], settings: Collection[str], needed: Collection[str]) -> Sheet:
    """Keep the columns that this estimator reads, and see that the file or a flag gives each of `needed`."""
    kept = [name for name in sheet.cells if name in settings or str(name).startswith("measured_")]
    # A result file names the model as the server knew it, often by a path, and a sweep's GPU may be unknown to us.
    names = {name: str(flags[name]) for name in ("model", "gpu") if flags.get(name)}
    cells = sheet.cells[kept].dropna(axis="columns", how="all").assign(**names).infer_objects()
    for name in needed:
        if not flags.get(name) and (name not in cells or cells[name].isna().any()):
            why = " ('backend' is the client's protocol)" if name == "engine" else ""
            raise InputError(f"{sheet.origin}: the file does not say which {name} was used{why}; give --{name}.")
    if "weights" in cells:
        cells["weights"] = list(map(_checkpoints_format, cells["weights"], cells["model"], cells["gpu"]))
    return replace(sheet, cells=cells)


def results_sheet(
    results: Results, path: Path, flags: Mapping[str, Any], settings: Collection[str], *, for_calibration: bool = False
) -> Sheet:
    """One row per run, with those of `settings` that the file gives. They also tell which estimator asks."""
    if results.sweep is not None:
        if "micro_batch" not in settings:
            raise InputError(f"{path}: this is a training sweep; give it to `opcost estimate training`.")
        return _completed(results.sweep, flags, settings, ("model", "gpu", "precision"))
    if results.steps is not None:
        if "batch" not in settings:
            raise UnusableFileError(f"{path}: these are times of single steps; give them to `opcost estimate step`.")
        return _completed(results.steps, flags, settings, ("model", "gpu"))
    if "output_len" not in settings:
        raise InputError(f"{path}: this is a server's result or log; give it to `opcost estimate serving`.")
    if results.tests:
        sheet = _tests_sheet(results, path, flags, "request_rate" in settings, for_calibration)
    else:
        assert results.log is not None
        model = flags.get("model") or results.log.flags.get("model")
        sheet = _log_sheet(_with_ranks_placed(results.log, model), path)
    sheet = _completed(sheet, flags, settings, ("model", "gpu", "engine") if for_calibration else ("model", "gpu"))
    if not flags.get("engine") and "engine" not in sheet.cells:
        _logger.warning("%s: the file does not say which engine ran, so the default applies; see --engine.", path)
    return sheet
