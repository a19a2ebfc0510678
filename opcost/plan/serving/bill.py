"""What the winner costs in a month, and what an API would charge instead."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opcost.money import HOURS_PER_MONTH, against_api
from opcost.plan.result import Row
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.options import Findings
from opcost.plan.serving.request import ServingRequest
from opcost.serving.workloads.summary import TrafficSummary, summarise_traffic


def api_cost_per_request(request: ServingRequest, demand: Demand) -> float:
    """The API is taken to find all repeated text in its cache."""
    usual: TrafficSummary = summarise_traffic(demand.trace) if demand.trace else demand
    output_len = 0 if demand.is_pooled else usual.output_len
    return request.api.api_cost_per_request(usual.input_len + demand.image_tokens, usual.shared_len, output_len)


def by_hour(findings: Findings) -> list[Row]:
    winner = findings.ranked[0].row
    rows: list[Row] = []
    for period, size in findings.sizes_by_period:
        pools = [replace(winner.replicas, count=size.replicas)]
        row = {"hour": period.hour, "duration_h": period.duration_h, "request_rate": period.request_rate}
        row["replicas"] = size.replicas
        if winner.prefill:
            pools.append(replace(winner.prefill, count=size.prefill_workers))
            row["prefill_workers"] = size.prefill_workers
        row["total_gpus"] = sum(pool.total_gpus for pool in pools)
        if winner.replicas.gpu_price:
            row["cost_per_hour"] = sum(pool.total_gpus * (pool.gpu_price or 0) for pool in pools)
        rows.append(row)
    return rows


def _mean(hours: list[Row], name: str) -> float:
    return float(sum(row[name] * row["duration_h"] for row in hours) / sum(row["duration_h"] for row in hours))


def winners_bill(request: ServingRequest, findings: Findings) -> dict[str, Any]:
    winner = findings.ranked[0].row.flat
    hours = by_hour(findings)
    bill: dict[str, Any] = {}
    if request.has_prices:
        unscaled = HOURS_PER_MONTH * winner["cost_per_hour"]
        bill = {"cost_per_month": unscaled}
        if hours:
            scaled = HOURS_PER_MONTH * _mean(hours, "cost_per_hour")
            bill = {"cost_per_month": scaled, "cost_per_month_without_scaling": unscaled}
    if request.api.api_price:
        per_request = api_cost_per_request(request, findings.demand)
        rate_per_s = request.base.request_rate or winner["requests_per_s"]
        most_per_s = (1 + findings.headroom) * winner.get("peak_request_rate", rate_per_s)
        bill |= against_api(per_request, rate_per_s, winner.get("cost_per_hour"), most_per_s)
        mean_per_s = _mean(hours, "request_rate") if hours else rate_per_s
        bill["api_cost_per_month"] = HOURS_PER_MONTH * 3600 * mean_per_s * per_request
    return bill
