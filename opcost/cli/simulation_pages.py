"""A simulation, or a load curve of several, as a page."""

from __future__ import annotations

from collections.abc import Sequence

from opcost.cli.page import Page, Table, number
from opcost.simulate.result import Simulation
from opcost.simulate.slo import PERCENTILES, parse_slo

_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "request_latency": "request latency"}
_RATES = {
    "requests_per_s": "requests/s",
    "output_tokens_per_s": "output tokens/s",
    "tokens_per_s_per_gpu": "output tokens/s per GPU",
    "goodput_per_s": "requests/s within the limits",
}
_CURVE_METRICS = ("ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms", "output_tokens_per_s")


def _range(result: Simulation, metric: str) -> str:
    bounds = result.ranges.get(metric)
    return f"{number(bounds.low)} to {number(bounds.high)}" if bounds else ""


def _title(result: Simulation) -> str:
    return f"{result.inputs['model']} on {result.total_gpus} x {result.inputs['gpu']}"


def simulation_page(result: Simulation) -> Page:
    statistics = {"mean": "", **{f"p{each}": f"_p{each}" for each in PERCENTILES}}
    latencies = [
        [f"{label} {name}", number(getattr(result, f"{latency}{mark}_ms")), _range(result, f"{latency}{mark}_ms")]
        for latency, label in _LATENCIES.items()
        for name, mark in statistics.items()
    ]
    totals = [[label, number(getattr(result, name)), _range(result, name)] for name, label in _RATES.items()]
    totals += [
        ["completed", f"{result.completed:,}", ""],
        ["preemptions", f"{result.preemptions:,}", ""],
        ["prefix hit rate", f"{result.prefix_hit_rate:.0%}", ""],
    ]
    limits = [
        [
            str(limit),
            number(getattr(result, limit.metric)),
            "yes" if limit.is_met(getattr(result, limit.metric)) else "NO",
        ]
        for limit in parse_slo(result.inputs["slo"])
    ]
    tables = [
        Table("Latency", [f"basis: {result.basis}", "ms", "90% range"], latencies),
        Table("Throughput", ["", "estimate", "90% range"], totals),
        *([Table("Limits", ["limit", "estimate", "met"], limits)] if limits else []),
    ]
    return Page(_title(result), tables, result.verdict, notes=result.notes)


def load_curve_page(results: Sequence[Simulation], load: str) -> Page:
    """`load` is the input that differs between the results."""
    rows = [
        [str(result.inputs[load]), *(number(getattr(result, name)) for name in _CURVE_METRICS), str(result.saturated)]
        for result in results
    ]
    notes = list(dict.fromkeys(note for result in results for note in result.notes))
    return Page(_title(results[0]), [Table("", [load, *_CURVE_METRICS, "saturated"], rows, 0)], notes=notes)
