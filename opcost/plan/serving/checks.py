"""The load test that would check a plan, and the calibration that follows it."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opcost.context import Context
from opcost.engines.launching import FRONT_PORT, CommandFlags, flag_words
from opcost.plan.result import WorkerGroup
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow
from opcost.serving.simulate.parts import part_of
from opcost.serving.simulate.scenario import prepare
from opcost.serving.simulate.settling import SETTLED_LATENCIES
from opcost.spec.cases import SimulationCase
from opcost.spec.fields import as_options
from opcost.spec.limits import latency_of
from opcost.spec.workload import DEFAULT_REQUESTS, MAX_REQUESTS, RECORDED_FLAGS, REQUESTS_PER_CLIENT

_RESULT_FILE = "check.json"
_WIDEST_RANGE_RATIO = 0.99
# The closed form takes outputs to vary in length. Equal ones would keep the clients in lock step.
_STEADY_OUTPUT_RATIO = 0.1
_SHOWN_METRICS = ("ttft_ms", "tpot_ms")


@dataclass(frozen=True, kw_only=True)
class Check:
    """The load test, then the calibration on its result; and the latencies that the test should report."""

    commands: tuple[str, ...]
    expects: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class _TestTraffic:
    """What the client is to send. It draws lengths evenly, within these shares of their means."""

    shared_len: int
    prefix_count: int
    own_len: int
    own_ratio: float
    output_len: int
    output_ratio: float
    request_rate: float | None
    burstiness: float | None
    concurrency: int | None
    requests: int

    def client_flags(self) -> CommandFlags:
        dataset: CommandFlags = {
            "--dataset-name": "prefix_repetition",
            "--prefix-repetition-prefix-len": self.shared_len,
            "--prefix-repetition-suffix-len": self.own_len,
            "--prefix-repetition-num-prefixes": self.prefix_count,
            "--prefix-repetition-output-len": self.output_len,
        }
        if self.prefix_count == 1:
            ratios = {"input": self.own_ratio, "output": self.output_ratio}
            dataset = {
                "--dataset-name": "random",
                "--random-prefix-len": self.shared_len,
                "--random-input-len": self.own_len,
                "--random-output-len": self.output_len,
                "--random-range-ratio": any(ratios.values()) and json.dumps(ratios, separators=(",", ":")),
            }
        return {
            **dataset,
            "--request-rate": self.request_rate and f"{self.request_rate:g}",
            "--burstiness": self.burstiness,
            "--max-concurrency": self.concurrency,
            "--num-prompts": self.requests,
        }

    def simulation_flags(self) -> dict[str, Any]:
        return {
            "trace": None,
            "lengths": None,
            "speed_up": 1.0,
            "prefix_len": self.shared_len,
            "prefix_count": self.prefix_count,
            "input_len": self.shared_len + self.own_len,
            "input_len_std": self.own_len * self.own_ratio / math.sqrt(3),
            "output_len": self.output_len,
            "output_len_std": self.output_len * self.output_ratio / math.sqrt(3),
            "request_rate": self.request_rate,
            "concurrency": self.concurrency,
            "requests": self.requests,
        }


def _range_ratio(mean: float, std: float) -> float:
    """This range has the same spread, as far as it can."""
    return round(min(math.sqrt(3) * std / mean, _WIDEST_RANGE_RATIO), 2)


def _test_traffic(request: ServingRequest, demand: Demand, row: PlanRow) -> _TestTraffic:
    """One replica takes its share alone. Disaggregated workers are tested together, through their router."""
    copies = row.replicas.count if row.prefill else 1
    clients = copies * row.in_flight // row.replicas.count
    rate = row.results.get("peak_request_rate", row.results.get("request_rate"))
    is_capped = not rate or bool(request.concurrencies)
    if row.prefill and not row.simulated:  # the closed form has prompts arrive one by one there
        rate = row.results["requests_per_s"]
    requests = max(DEFAULT_REQUESTS, SETTLED_LATENCIES * clients) if rate else REQUESTS_PER_CLIENT * clients
    shared_len = round(demand.shared_len)
    prefix_count = min((shared_len and request.base.prefix_count) or 1, MAX_REQUESTS)
    own_len = max(round(demand.input_len) - shared_len, 1)
    output_len = max(round(demand.output_len), 1)
    output_ratio = _range_ratio(output_len, demand.output_len_std) if row.simulated else _STEADY_OUTPUT_RATIO
    return _TestTraffic(
        shared_len=shared_len,
        prefix_count=prefix_count,
        own_len=own_len,
        own_ratio=_range_ratio(own_len, demand.input_len_std) if prefix_count == 1 else 0.0,
        output_len=output_len,
        output_ratio=output_ratio if prefix_count == 1 and output_len > 1 else 0.0,
        request_rate=rate and float(f"{rate * copies / row.replicas.count:.4g}"),
        burstiness=request.pinned("burstiness"),
        concurrency=clients if is_capped else None,
        requests=min(max(requests, prefix_count), MAX_REQUESTS),
    )


def _tested_fleet(winner: PlanRow) -> dict[str, Any]:
    return winner.flags if winner.prefill else winner.flags | {"replicas": 1}


def _expected(context: Context, request: ServingRequest, traffic: _TestTraffic, winner: PlanRow) -> dict[str, float]:
    """The test's own traffic, simulated, with ranges as wide as the winner's. A large fleet needs only a part."""
    row = results = winner.results
    if winner.has_flags:
        whole = request.case(**_tested_fleet(winner), **traffic.simulation_flags())
        part = part_of(whole, 1)
        scenario = prepare(context, replace(part, requests=max(traffic.requests * part.replicas // whole.replicas, 1)))
        results = scenario.measure(scenario.run())
    limited = (limit.metric for limit in request.limits if latency_of(limit.metric))
    return {
        name + end: results[name] * row[name + end] / row[name]
        for name in dict.fromkeys((*_SHOWN_METRICS, *limited))
        for end in ("", "_low", "_high")
        if row[name]
    }


def _calibration(traffic: _TestTraffic, winner: PlanRow) -> str:
    """The flags are what the client's file does not record."""
    tested = SimulationCase(**_tested_fleet(winner), **traffic.simulation_flags())
    flags = {name: value for name, value in tested.given(always=["engine"]).items() if name not in RECORDED_FLAGS}
    return f"opcost calibrate {_RESULT_FILE} {as_options(flags)} --out calibrated"


def plan_check(
    context: Context, request: ServingRequest, demand: Demand, winner: PlanRow, workers: Sequence[WorkerGroup]
) -> Check:
    traffic = _test_traffic(request, demand, winner)
    address = workers[0].addresses[0] if len(workers) == 1 else f"localhost:{FRONT_PORT}"
    bench = {
        "--model": winner.replicas.deployment.placement.architecture.repository,
        "--base-url": f"http://{address}",
        **traffic.client_flags(),
        "--ignore-eos": True,
        "--percentile-metrics": "ttft,tpot,itl,e2el",
        "--metric-percentiles": "50,90,95,99",
        "--save-result": True,
        "--save-detailed": True,
        "--result-filename": _RESULT_FILE,
    }
    commands = [f"vllm bench serve {flag_words(bench)}"]
    if winner.has_flags and not request.base.draft_method:  # no calibration covers speculation
        commands.append(_calibration(traffic, winner))
    return Check(commands=tuple(commands), expects=_expected(context, request, traffic, winner))
