"""Estimates and plans as pages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from opcost.cli.page import Chart, Page, Point, Table, number
from opcost.estimate.results import Estimate, Part, ServingEstimate, StepEstimate
from opcost.plan.result import Plan

_METRIC_LABELS = {
    "prefill_ms": "prefill (ms)",
    "decode_ms": "decode step (ms)",
    "ttft_ms": "TTFT (ms)",
    "tpot_ms": "TPOT (ms)",
    "request_latency_ms": "request latency (ms)",
    "output_tokens_per_s": "output tokens/s",
    "tokens_per_s_per_user": "tokens/s per user",
    "tokens_per_s_per_gpu": "tokens/s per GPU",
    "requests_per_s": "requests/s",
    "step_ms": "step (ms)",
    "tokens_per_s": "tokens/s",
    "mfu": "MFU",
    "peak_memory_gb": "peak memory (GB)",
    "days": "days",
    "gpu_hours": "GPU-hours",
    "cost_per_million_tokens": "price per 1M tokens",
}
_PHASE_ORDER = ("prefill", "decode", "forward", "recompute", "backward", "step")
_MINOR_SHARE = 0.005
_FRONTIER_ROWS = 8


def _settings(inputs: Mapping[str, Any]) -> str:
    hidden = ("model", "gpu", "top")
    shown = {name: value for name, value in inputs.items() if value and name not in hidden}
    shown = {name: value for name, value in shown.items() if value != 1 or name not in ("pp", "ep", "attention_dp")}
    words = {
        name: ",".join(map(str, v)) if isinstance(v, list) else f"{v:g}" if isinstance(v, float) else v
        for name, v in shown.items()
    }
    return ", ".join(name if value is True else f"{name} {value}" for name, value in words.items())


def _time_table(title: str, parts: Sequence[Part]) -> Table:
    merged: dict[tuple[str, ...], float] = defaultdict(float)
    total_ms = sum(part.ms for part in parts)
    for part in parts:
        minor = part.ms < _MINOR_SHARE * total_ms
        merged[("", "other", "", "") if minor else (part.phase, part.name, part.op, part.basis)] += part.ms
    ordered = sorted(merged.items(), key=lambda item: ((*_PHASE_ORDER, "").index(item[0][0]), -item[1]))
    rows = [
        [f"{phase} {name}".strip(), op.replace("analytic", ""), basis, number(ms)]
        for (phase, name, op, basis), ms in ordered
    ]
    return Table(
        title, ["part", "op", "basis", "ms"], rows, text_columns=3, shares=[ms / total_ms for _, ms in ordered]
    )


def detail_tables(estimate: Estimate) -> list[Table]:
    """The headline figures with their ranges, then where the time and the memory go."""
    figures = [
        [_METRIC_LABELS[name], number(getattr(estimate, name)), f"{number(bounds.low)} to {number(bounds.high)}"]
        for name, bounds in estimate.ranges.items()
    ]
    tables = [Table("", [f"basis: {estimate.basis}", "estimate", "90% range"], figures)]
    if isinstance(estimate, StepEstimate):
        for phase in ("prefill", "decode"):
            tables.append(
                _time_table(f"{phase.capitalize()} time", [p for p in estimate.breakdown if p.phase == phase])
            )
    else:
        title = "Engine time during one request" if isinstance(estimate, ServingEstimate) else "Step time"
        tables.append(_time_table(title, estimate.breakdown))
    room = f" (room for {estimate.max_sequences:,} sequences)" if isinstance(estimate, ServingEstimate) else ""
    memory = [[name, f"{size:,.1f}"] for name, size in estimate.memory_gb.items()]
    shares = [size / sum(estimate.memory_gb.values()) for size in estimate.memory_gb.values()]
    return [*tables, Table(f"Memory per GPU{room}", ["part", "GB"], memory, shares=shares)]


def estimate_page(estimate: Estimate) -> Page:
    inputs = estimate.inputs
    return Page(
        f"{inputs['model']} on {inputs['gpu']}", detail_tables(estimate), _settings(inputs), notes=estimate.notes
    )


def _label(option: Mapping[str, Any]) -> str:
    from opcost.plan.serving import describe_layout

    if "mode" in option:
        return f"{option['replicas']} x {describe_layout(option)}"
    return f"tp{option['tp']} pp{option['pp']} sharding {option['sharding']}, recompute {option['recompute']}"


def _serving_table(title: str, options: Sequence[Mapping[str, Any]], several_gpus: bool) -> Table:
    figures = {
        "TTFT ms": "ttft_ms",
        "TPOT ms": "tpot_ms",
        "tok/s/user": "tokens_per_s_per_user",
        "tok/s/GPU": "tokens_per_s_per_gpu",
    }
    if "cost_per_hour" in options[0]:
        figures["price/1M tok"] = "cost_per_million_tokens"
    rows = [
        [
            f"{option['gpu']} " * several_gpus + option["engine"],
            _label(option),
            str(option["total_gpus"]),
            str(option["concurrency"]),
        ]
        + [number(option[name]) for name in figures.values()]
        for option in options
    ]
    return Table(title, ["engine", "replicas x layout", "GPUs", "clients", *figures], rows, text_columns=2)


def _training_table(title: str, options: Sequence[Mapping[str, Any]]) -> Table:
    choices = {
        "sharding": "sharding",
        "recompute": "recompute",
        "tp": "tp",
        "pp": "pp",
        "micro": "micro_batch",
        "accum": "grad_accum",
    }
    figures = {"tokens/s": "tokens_per_s", "MFU": "mfu", "peak GB": "peak_memory_gb"} | (
        {"days": "days"} if "days" in options[0] else {}
    )
    rows = [
        [str(option[name]) for name in choices.values()] + [number(option[name]) for name in figures.values()]
        for option in options
    ]
    return Table(title, [*choices, *figures], rows, text_columns=2)


def _chart(plan: Plan, x: str, y: str) -> Chart:
    def point(option: Mapping[str, Any]) -> Point:
        serving = "mode" in option
        series = (
            f"{option['gpu']} {option['engine']} {option['mode']}" if serving else f"recompute {option['recompute']}"
        )
        load = f"{option['concurrency']} clients" if serving else f"micro-batch {option['micro_batch']}"
        return Point(option[x], option[y], option[f"{y}_low"], option[f"{y}_high"], f"{_label(option)}, {load}", series)

    points = [point(option) for option in plan.frontier]
    return Chart("Frontier, with 90% ranges", _METRIC_LABELS[x], _METRIC_LABELS[y], points, point(plan.best[0]))


def plan_page(plan: Plan, winner_details: Sequence[Table] = ()) -> Page:
    winner, last = plan.best[0], len(plan.frontier) - 1
    thinned = [
        plan.frontier[row]
        for row in sorted({round(step * last / (_FRONTIER_ROWS - 1)) for step in range(_FRONTIER_ROWS)})
    ]
    title = f"Best of {plan.searched:,} configurations ({plan.qualified:,} qualify)"
    blocks: list[Table | Chart]
    if "mode" in winner:
        gpus, several = plan.inputs["gpus"], len(plan.inputs["gpus"]) > 1
        blocks = [
            _serving_table(title, plan.best, several),
            _chart(plan, "tokens_per_s_per_user", "tokens_per_s_per_gpu"),
        ]
        blocks.append(_serving_table("Frontier: speed per user against throughput per GPU", thinned, several))
    else:
        gpus = [plan.inputs["gpu"]]
        blocks = [_training_table(title, plan.best), _chart(plan, "peak_memory_gb", "tokens_per_s")]
        blocks.append(_training_table("Frontier: memory against speed", thinned))
    ranges = [
        [label, number(winner[name]), f"{number(winner[f'{name}_low'])} to {number(winner[f'{name}_high'])}"]
        for name, label in _METRIC_LABELS.items()
        if f"{name}_low" in winner
    ]
    blocks += [Table("The winner", [f"basis: {winner['basis']}", "estimate", "90% range"], ranges), *winner_details]
    settings = _settings({name: value for name, value in plan.inputs.items() if name != "gpus" or "mode" not in winner})
    return Page(f"{plan.inputs['model']} on {', '.join(gpus)}", blocks, settings, plan.commands, plan.notes)
