"""Rank serving candidates under the user's limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from opcost.errors import DoesNotFitError
from opcost.estimate.context import Context
from opcost.estimate.forward.deployment import Deployment
from opcost.estimate.steady.estimate import deployment_inputs
from opcost.estimate.steady.ranges import RANGED_METRICS
from opcost.features.ops.declaration import Floats, Ints
from opcost.models.grid import distinct_rows
from opcost.models.ranges import Basis
from opcost.plan.candidates import NO_WORKER, Candidates, aggregated, disaggregated
from opcost.plan.commands import launch_command
from opcost.plan.frontier import pareto_rows
from opcost.plan.request import ServingRequest
from opcost.plan.result import Plan
from opcost.plan.space import deployments

_PER_REPLICA = ("output_tokens_per_s", "requests_per_s")
_LAYOUT = ("tp", "pp", "ep", "attention_dp")


def _candidates(context: Context, request: ServingRequest) -> tuple[list[Deployment], Candidates]:
    found, parts = deployments(context, request), []
    if request.mode != "disaggregated":
        parts.append(aggregated(context, request, found))
    separable = request.mode == "disaggregated" or (request.mode is None and not request.concurrency)
    if separable and request.output_len > 1 and (separate := disaggregated(context, request, found)):
        parts.append(separate)
    if not parts:
        raise DoesNotFitError(f"separate prefill and decode workers need more than {request.max_gpus} GPUs here.")
    return [deployment for deployment, _ in found], {
        name: np.concatenate([p[name] for p in parts]) for name in parts[0]
    }


def _shortfalls(request: ServingRequest, table: Candidates) -> dict[str, tuple[Floats, Floats]]:
    """For each limit: (how many times over it each candidate is, the candidate's own value)."""
    high, low = ("_high", "_low") if request.pessimistic else ("", "")
    shortfalls = {}
    for name, limit in (("ttft", request.max_ttft_ms), ("tpot", request.max_tpot_ms)):
        if limit:
            shortfalls[f"--max-{name}-ms {limit:g}"] = table[f"{name}_ms{high}"] / limit, table[f"{name}_ms{high}"]
    if request.request_rate:
        most = table[f"requests_per_s{low}"] * (request.max_gpus // table["replica_gpus"])
        shortfalls[f"--request-rate {request.request_rate:g}"] = request.request_rate / most, most
    return shortfalls


def _with_replicas(context: Context, request: ServingRequest, found: list[Deployment], table: Candidates) -> Candidates:
    replicas = request.max_gpus // table["replica_gpus"]
    if request.request_rate:
        each = table["requests_per_s_low" if request.pessimistic else "requests_per_s"]
        replicas = np.minimum(np.ceil(request.request_rate / each), replicas)
    table = table | {"replicas": replicas, "total_gpus": replicas * table["replica_gpus"]}
    if request.gpu_prices:
        prices = {context.gpu(gpu): price for gpu, price in zip(request.gpus, request.gpu_prices, strict=True)}
        price = np.array([prices[deployment.gpu] for deployment in found])[table["deployment"].astype(int)]
        table["cost_per_hour"] = price * table["total_gpus"]
        for end, opposite in (("", ""), ("_low", "_high"), ("_high", "_low")):
            table[f"cost_per_million_tokens{end}"] = 1e6 * price / (3600 * table[f"tokens_per_s_per_gpu{opposite}"])
    return table


def _ranked(request: ServingRequest, table: Candidates, rows: Ints) -> Ints:
    """Best first: the least spent if a rate is to be met, then the cheapest token, then the smallest replica."""
    keys = [table["replica_gpus"], table.get("cost_per_million_tokens", -table["tokens_per_s_per_gpu"])]
    if request.request_rate:
        keys.append(table.get("cost_per_hour", table["total_gpus"]))
    order = rows[np.lexsort([key[rows] for key in keys])]
    # One line per deployment, or the list would be the winner at five concurrencies.
    kind = distinct_rows([table["deployment"][order], np.sign(table["prefill_workers"][order])])[1]
    return np.asarray(order[np.sort(np.unique(kind, return_index=True)[1])])


def _option(found: list[Deployment], table: Candidates, row: int) -> dict[str, Any]:
    values = {name: float(column[row]) for name, column in table.items()}
    separate = values["prefill_deployment"] != NO_WORKER
    option = {"mode": "disaggregated" if separate else "aggregated"} | deployment_inputs(
        found[int(values["deployment"])]
    )
    option |= {name: int(values[name]) for name in ("replicas", "total_gpus", "concurrency")}
    if separate:
        prefill = found[int(values["prefill_deployment"])].layout
        option |= {
            name: int(values[name]) for name in ("decode_workers", "decode_batch", "prefill_workers", "prefill_batch")
        }
        option |= {f"prefill_{name}": getattr(prefill, name) for name in _LAYOUT}
    for name, value in values.items():
        if name.startswith((*RANGED_METRICS, "cost_")):
            option[name] = value * (values["replicas"] if name.startswith(_PER_REPLICA) else 1)
    return option | {"basis": Basis(int(values["basis"])).label}


def describe_layout(option: Mapping[str, Any]) -> str:
    def ways(prefix: str) -> str:
        sizes = {name.removeprefix("attention_"): option[prefix + name] for name in _LAYOUT}
        return " ".join(f"{name}{size}" for name, size in sizes.items() if size > 1 or name == "tp")

    if option["mode"] == "aggregated":
        return ways("")
    return f"{option['prefill_workers']}P {ways('prefill_')} + {option['decode_workers']}D {ways('')}"


def _nothing_qualifies(found: list[Deployment], table: Candidates, shortfalls: dict[str, Any]) -> DoesNotFitError:
    nearest = int(np.max([ratio for ratio, _ in shortfalls.values()], axis=0).argmin())
    alone = [limit for limit, (ratio, _) in shortfalls.items() if ratio.min() > 1]
    missed = [limit for limit, (ratio, _) in shortfalls.items() if ratio[nearest] > 1]
    if alone:
        cause = " and ".join(
            f"{limit} binds (the best is {shortfalls[limit][1][shortfalls[limit][0].argmin()]:,.1f})" for limit in alone
        )
    else:
        cause = f"each limit can be met alone, but together {' and '.join(missed)} binds"
    miss = _option(found, table, nearest)
    return DoesNotFitError(
        f"none of {len(table['ttft_ms']):,} configurations qualifies: {cause}. Nearest miss: {miss['engine']}"
        f" {describe_layout(miss)} on {miss['total_gpus']} x {miss['gpu']} at concurrency {miss['concurrency']}, with"
        f" TTFT {miss['ttft_ms']:,.0f} ms, TPOT {miss['tpot_ms']:,.1f} ms and {miss['requests_per_s']:,.1f} requests/s."
    )


def _launch(
    request: ServingRequest, found: list[Deployment], table: Candidates, row: int
) -> tuple[list[str], list[str]]:
    """Return the winner's commands and notes."""
    values = {name: int(column[row]) for name, column in table.items()}
    main = found[values["deployment"]]
    notes = list(main.notes)
    if main.formats.weights != main.architecture.quantization.weights:
        notes.append(f"give the command a checkpoint with {main.formats.weights} weights.")
    if main.layout.gpus > main.gpu.gpus_per_node:
        notes.append("a worker spans nodes: add the engine's multi-node flags.")
    if values["prefill_deployment"] == NO_WORKER:
        return [launch_command(main, request, values["concurrency"])], notes
    notes.append(
        "separate workers need the engine's router in front, and are predicted less well than aggregated ones."
    )
    prefill = launch_command(found[values["prefill_deployment"]], request, values["prefill_batch"], "prefill")
    return [prefill, launch_command(main, request, values["decode_batch"], "decode")], notes


def plan_serving(context: Context, request: ServingRequest) -> Plan:
    found, table = _candidates(context, request)
    table = _with_replicas(context, request, found, table)
    shortfalls = _shortfalls(request, table)
    worst = np.max([np.zeros(len(table["ttft_ms"])), *(ratio for ratio, _ in shortfalls.values())], axis=0)
    qualified = np.flatnonzero(worst <= 1)
    if not len(qualified):
        raise _nothing_qualifies(found, table, shortfalls)
    best = _ranked(request, table, qualified)[: request.top]
    commands, notes = _launch(request, found, table, best[0])
    # TPOT is the frontier's own axis, so only the TTFT limit narrows it.
    in_time = [ratio <= 1 for limit, (ratio, _) in shortfalls.items() if "ttft" in limit]
    shown = np.flatnonzero(in_time[0]) if in_time else np.arange(len(worst))
    frontier = shown[pareto_rows(table["tokens_per_s_per_user"][shown], table["tokens_per_s_per_gpu"][shown])]
    return Plan(
        inputs=asdict(request)
        | {"model": found[0].architecture.name, "gpus": [context.gpu(g).name for g in request.gpus]},
        best=tuple(_option(found, table, row) for row in best),
        frontier=tuple(_option(found, table, row) for row in frontier),
        searched=len(worst),
        qualified=len(qualified),
        commands=tuple(commands),
        notes=tuple(notes),
    )
