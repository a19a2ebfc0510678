"""A simulation, or a load curve of several, as a page."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opcost.features.ops.declaration import Floats
from opcost.report.estimate_pages import memory_table
from opcost.report.labels import LATENCY_NAMES, basis_label, is_unused, metric_label, metric_name, settings_text
from opcost.report.load_curve import (
    Row,
    estimate_cells,
    hit_rate_charts,
    keeps_growing,
    limit_guide,
    load_charts,
    load_table,
    throughput_chart,
)
from opcost.report.money_blocks import api_sentence, api_tables
from opcost.report.page import (
    Block,
    Chart,
    Guide,
    Page,
    Point,
    Series,
    Table,
    merged_notes,
    number,
)
from opcost.report.reuse_tables import reuse_tables
from opcost.report.throughput_curves import load_curve_charts
from opcost.results import flat_result, range_ends
from opcost.serving.simulate.result import Simulation
from opcost.spec.limits import LATENCY_METRICS, Limit, latency_of, parse_slo

_LOAD_LABELS = {
    "request_rate": "requests/s offered",
    "concurrency": "requests in flight",
    "speed_up": "times the trace's pace",
}
_DRAWN_PERCENTILES = (*range(99), 99, 99.5, 99.9, 100)


def _title(result: Simulation) -> str:
    kinds = dict.fromkeys(filter(None, (result.inputs["prefill_gpu"], result.inputs["gpu"])))
    return f"{result.inputs['model']} on {result.total_gpus} x {' and '.join(kinds)}"


def _row(result: Simulation, metric: str, label: str) -> list[str]:
    return [label, *estimate_cells(vars(result) | range_ends(result.ranges), metric)]


def _latency_table(result: Simulation) -> Table:
    rows = [
        _row(result, metric, metric_name(metric)) for metric in LATENCY_METRICS if not is_unused(metric, vars(result))
    ]
    return Table("Latency", [basis_label(result.basis), "ms", "90% range"], rows)


def _totals_table(result: Simulation, limits: Sequence[Limit]) -> Table:
    counted = "input" if result.input_tokens_per_s else "output"
    metrics = ["requests_per_s", f"{counted}_tokens_per_s", "tokens_per_s_per_gpu"]
    if limits:
        metrics.append("goodput_per_s")
    metrics += ["completed", "refused", "preemptions"]
    rows = [_row(result, metric, metric_label(metric)) for metric in metrics]
    if result.cost_per_hour:
        rows += [_row(result, name, metric_label(name)) for name in ("cost_per_hour", "cost_per_month")]
        rows.append(_row(result, "cost_per_million_tokens", f"whole bill per million {counted} tokens"))
    return Table("Throughput, of the whole deployment", ["", "estimate", "90% range"], rows)


def _limits_table(result: Simulation, limits: Sequence[Limit]) -> Table:
    rows = []
    for limit in limits:
        label, value, bounds = _row(result, limit.metric, metric_label(limit.metric))
        verdict = "BROKEN" if limit.is_broken_by(vars(result)) else "met"
        rows.append([label, verdict, f"{limit.value:,.6g}", value, bounds])
    failing = [row[1] != "met" for row in rows]
    return Table("Limits", ["result", "verdict", "limit", "estimate", "90% range"], rows, 2, failing=failing)


def _distribution(latency: str, times_ms: Floats, limits: Sequence[Limit]) -> Chart:
    name = LATENCY_NAMES[latency]
    percentiles_ms = np.nanpercentile(times_ms, _DRAWN_PERCENTILES).tolist()
    points = [Point(ms, share) for ms, share in zip(percentiles_ms, _DRAWN_PERCENTILES, strict=True)]
    guides = [limit_guide(limit, "x") for limit in limits if latency_of(limit.metric) == latency]
    series = [Series("", points, has_dots=False)]
    return Chart(f"Distribution of {name}", f"{name} (ms)", "% of requests that are faster", series, guides)


def _charts(result: Simulation, limits: Sequence[Limit]) -> list[Chart]:
    charts = []
    for latency in ("ttft", "tpot", "request_latency"):
        times_ms = getattr(result.request_times, f"{latency}_ms")
        if not (np.isnan(times_ms).all() or keeps_growing(vars(result), f"{latency}_ms")):
            charts.append(_distribution(latency, times_ms, limits))
    samples = result.timeline
    queue = [
        Series("running", [Point(each.time_s, each.running) for each in samples], has_dots=False),
        Series("waiting", [Point(each.time_s, each.waiting) for each in samples], has_dots=False),
    ]
    cache = [Series("", [Point(each.time_s, 100 * each.cache_use) for each in samples], has_dots=False)]
    return [
        *charts,
        Chart("Queue over time", "seconds", "requests, on all workers", queue),
        Chart("KV cache over time", "seconds", "% of the KV cache in use", cache),
    ]


def _answer(result: Simulation, limits: Sequence[Limit]) -> str:
    sentences = [result.verdict]
    if result.refused:
        sentences.append(f"It refuses {result.refused:,} of the requests.")
    if result.outgrown_sessions:
        sentences.append("Some sessions outgrow the context.")
    broken = [metric_name(limit.metric) for limit in limits if limit.is_broken_by(vars(result))]
    if broken:
        sentences.append(f"It breaks the limit on {' and '.join(broken)}.")
    elif limits:
        sentences.append("Every limit is met." if result.meets_limits else "So it fails, whatever the latencies.")
    return " ".join(sentences) + api_sentence(flat_result(result))


def simulation_page(result: Simulation, cliff: Sequence[Row] = ()) -> Page:
    """`cliff` has the hit rates at other numbers of live sessions."""
    limits = parse_slo(result.inputs["slo"])
    blocks: list[Block] = [_limits_table(result, limits)] if limits else []
    row = flat_result(result)
    blocks += [
        _latency_table(result),
        _totals_table(result, limits),
        *api_tables(row),
        *reuse_tables(row),
        *hit_rate_charts(cliff, [Guide("x", result.live_sessions or 0, "this run", is_limit=False)]),
        *_charts(result, limits),
        memory_table(
            "Memory per GPU, at the KV cache's fullest",
            result.memory_gb,
            f"One replica's KV cache holds {result.kv_cache_tokens:,} tokens." if result.kv_cache_tokens else "",
        ),
    ]
    return Page(_title(result), blocks, settings_text(result.inputs), _answer(result, limits), result.notes)


def _curve_answer(loads: Sequence[float], holds: Sequence[bool], load_label: str, *, has_limits: bool) -> str:
    does = "meets the limits" if has_limits else "keeps up"
    if all(holds):
        return f"The deployment {does} at every load tried, up to {loads[-1]:g} {load_label}."
    first_failing = holds.index(False)
    if first_failing == 0:
        return f"The deployment fails already at {loads[0]:g} {load_label}, the lowest load tried."
    held = f"{'up to' if has_limits else 'with'} {loads[first_failing - 1]:g} {load_label}"
    return f"The deployment {does} {held}, and fails at {loads[first_failing]:g}."


def load_curve_page(results: Sequence[Simulation], load: str) -> Page:
    """`load` is the input that differs between the results."""
    limits = parse_slo(results[0].inputs["slo"])
    label = "sessions" if load == "concurrency" and results[0].live_sessions else _LOAD_LABELS[load]
    rows = [flat_result(result) | {"load": float(result.inputs[load])} for result in results]
    rows.sort(key=lambda row: row["load"])
    blocks: list[Block] = [load_table(rows, label, limits)]
    holds = [bool(row["meets_limits"] and (limits or not row["saturated"])) for row in rows]
    answer = _curve_answer([row["load"] for row in rows], holds, label, has_limits=bool(limits))
    guides = []
    if load != "concurrency" and (measured := [row for row in rows if "capacity_per_s" in row]):
        capacity = measured[-1]["capacity_per_s"]
        answer += f" It can serve about {number(capacity)} requests/s."
        if load == "request_rate":
            guides = [Guide("x", capacity, f"capacity: {number(capacity)}", is_limit=False)]
    if drawn := [row for row in rows if row["load"] < math.inf]:
        blocks += [*load_charts(drawn, label, limits, guides), throughput_chart(drawn, label, limits, guides)]
    blocks += [*load_curve_charts(rows, label), *hit_rate_charts(rows)]
    varying = (load, "requests") if len({each.inputs["requests"] for each in results}) > 1 else (load,)
    settings = settings_text({name: value for name, value in results[0].inputs.items() if name not in varying})
    notes = merged_notes([(f"{each.inputs[load]} {label}", each.notes) for each in results])
    return Page(_title(results[0]), blocks, settings, answer, notes)
