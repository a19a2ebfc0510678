"""The load test that would check a plan, and the calibration that follows it."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from opcost.estimate.engine.launching import FRONT_PORT, Flags, flag_words
from opcost.plan.demand import Demand
from opcost.plan.options import Option
from opcost.plan.request import LAYOUT_NAMES, ServingRequest
from opcost.plan.result import Worker
from opcost.simulate.case import DEFAULT_REQUESTS, REQUESTS_PER_CLIENT

_RESULT_FILE = "check.json"
_WIDEST_RANGE_RATIO = 0.99


def _range_ratio(mean: float, std: float) -> float:
    """The client draws evenly around the mean. This range has the same spread, as far as it can."""
    return round(min(math.sqrt(3) * std / mean, _WIDEST_RANGE_RATIO), 2)


def _dataset(request: ServingRequest, demand: Demand) -> Flags:
    shared_len = round(demand.shared_len)
    own_len = max(round(demand.input_len) - shared_len, 1)
    output_len = max(round(demand.output_len), 1)
    if shared_len and (request.prefix_count or 1) > 1:
        return {
            "--dataset-name": "prefix_repetition",
            "--prefix-repetition-prefix-len": shared_len,
            "--prefix-repetition-suffix-len": own_len,
            "--prefix-repetition-num-prefixes": request.prefix_count,
            "--prefix-repetition-output-len": output_len,
        }
    ratios = {
        "input": _range_ratio(own_len, demand.input_len_std),
        "output": _range_ratio(output_len, demand.output_len_std),
    }
    return {
        "--dataset-name": "random",
        "--random-prefix-len": shared_len,
        "--random-input-len": own_len,
        "--random-output-len": output_len,
        "--random-range-ratio": any(ratios.values()) and json.dumps(ratios, separators=(",", ":")),
    }


def _load(request: ServingRequest, winner: Option) -> Flags:
    """One replica takes its share alone. Separate workers are tested together, through their router."""
    row = winner.row
    copies = row["replicas"] if row["mode"] == "disaggregated" else 1
    clients = copies * row["concurrency"]
    if "request_rate" not in row:
        return {"--max-concurrency": clients, "--num-prompts": REQUESTS_PER_CLIENT * clients}
    return {
        "--request-rate": f"{row['request_rate'] * copies / row['replicas']:.4g}",
        "--burstiness": request.burstiness,
        "--max-concurrency": bool(request.concurrencies) and clients,
        "--num-prompts": max(DEFAULT_REQUESTS, REQUESTS_PER_CLIENT * clients),
    }


def _can_calibrate(request: ServingRequest, winner: Option) -> bool:
    """No calibration covers speculation, nor prefill workers of a layout that `--prefill-tp` cannot describe."""
    prefill = winner.pools[0].settings.deployment.layout
    is_described = prefill.gpus == prefill.tp or prefill == winner.pools[-1].settings.deployment.layout
    return is_described and not request.draft_method


def _calibration(request: ServingRequest, demand: Demand, winner: Option, gpu: str) -> Flags:
    """What the client's file does not record."""
    row = winner.row
    flags: dict[str, object] = {"model": request.model, "gpu": gpu}
    flags |= {name: row[name] for name in ("engine", "engine_version", "weights", "kv_cache")}
    flags |= {name: row[name] for name in LAYOUT_NAMES if row[name] > 1}
    flags |= {name: row[name] for name in ("token_budget", "max_seqs")}
    flags |= {name: getattr(request, name) for name in ("memory_fraction", "kv_cache_tokens", "prefix_count")}
    flags["prefix_len"] = round(demand.shared_len)
    flags["no_prefix_cache"] = request.prefix_cache is False
    if row["mode"] == "disaggregated":
        prefill, decode = winner.pools
        has_own_layout = prefill.settings.deployment.layout != decode.settings.deployment.layout
        flags |= {"replicas": decode.count, "prefill_workers": prefill.count}
        flags["prefill_tp"] = has_own_layout and prefill.settings.deployment.layout.gpus
    return {f"--{name.replace('_', '-')}": value for name, value in flags.items()} | {"--out": "calibrated"}


def check_commands(
    request: ServingRequest, demand: Demand, winner: Option, workers: Sequence[Worker], gpu: str
) -> tuple[str, ...]:
    """`gpu` is the winner's, as the user named it."""
    address = workers[0].addresses[0] if len(workers) == 1 else f"localhost:{FRONT_PORT}"
    bench = {
        "--model": winner.pools[0].settings.deployment.architecture.repository,
        "--base-url": f"http://{address}",
        **_dataset(request, demand),
        **_load(request, winner),
        "--ignore-eos": True,
        "--percentile-metrics": "ttft,tpot,itl,e2el",
        "--metric-percentiles": "50,90,95,99",
        "--save-result": True,
        "--save-detailed": True,
        "--result-filename": _RESULT_FILE,
    }
    commands = [f"vllm bench serve {flag_words(bench)}"]
    if _can_calibrate(request, winner):
        commands.append(f"opcost calibrate {_RESULT_FILE} {flag_words(_calibration(request, demand, winner, gpu))}")
    return tuple(commands)
