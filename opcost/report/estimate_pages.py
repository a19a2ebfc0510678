"""An estimate as a page: its answer, its figures with their ranges, and where the time and the memory go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from opcost.report.labels import basis_label, is_unused, metric_label, part_label, settings_text
from opcost.report.page import Page, Table, figure, figure_range, number
from opcost.results import Estimate, Part, ServingEstimate, StepEstimate, flat_result
from opcost.training.result import TrainingEstimate

_PHASE_ORDER = ("prefill", "decode", "forward", "scoring", "recompute", "backward", "step", "")
_MINOR_SHARE = 0.005


def figures_table(title: str, figures: Mapping[str, Any], names: Sequence[str] = ()) -> Table:
    """Of a flat result: the named figures, or else all that have a range, and the cost of an hour."""
    names = names or [name.removesuffix("_low") for name in figures if name.endswith("_low")]
    names = [name for name in names if not is_unused(name, figures)]
    shown = [*names, "cost_per_hour"] if figures.get("cost_per_hour") else names
    rows = [[metric_label(name), figure(name, figures[name]), figure_range(name, figures)] for name in shown]
    return Table(title, [basis_label(figures["basis"]), "estimate", "90% range"], rows)


def time_table(title: str, parts: Sequence[Part]) -> Table:
    total_ms = sum(part.ms for part in parts)
    has_phases = len({part.phase for part in parts}) > 1
    merged: dict[tuple[str, str, str, str], float] = defaultdict(float)
    for part in parts:
        if part.ms < _MINOR_SHARE * total_ms:
            merged["", "other", "", ""] += part.ms
        else:
            label = part_label(part.name, part.phase if has_phases else "")
            merged[part.phase, label, part.op.replace("analytic", ""), part.basis] += part.ms
    ordered = sorted(merged.items(), key=lambda item: (_PHASE_ORDER.index(item[0][0]), -item[1]))
    rows = [[label, op, basis, number(ms)] for (_, label, op, basis), ms in ordered]
    shares = [ms / total_ms for _, ms in ordered]
    return Table(title, ["part", "op table", "basis", "ms"], rows, text_columns=3, shares=shares)


def memory_table(title: str, memory_gb: Mapping[str, float], caption: str = "") -> Table:
    rows = [[part_label(name), f"{size:,.1f}"] for name, size in memory_gb.items()]
    shares = [size / sum(memory_gb.values()) for size in memory_gb.values()]
    return Table(title, ["part", "GB"], rows, shares=shares, caption=caption)


def breakdown_tables(estimate: Estimate) -> list[Table]:
    """Where the time goes, then the memory."""
    room = ""
    if isinstance(estimate, StepEstimate):
        times = [
            time_table(f"{phase.capitalize()} time", [part for part in estimate.breakdown if part.phase == phase])
            for phase in dict.fromkeys(part.phase for part in estimate.breakdown)
        ]
    elif isinstance(estimate, ServingEstimate):
        times = [time_table("Engine time during one request", estimate.breakdown)]
        if estimate.kv_cache_tokens:
            room = (
                f"The KV cache has {estimate.cache_pool_gb:,.1f} GB a GPU, or {estimate.kv_cache_tokens:,} tokens:"
                f" room for {estimate.max_sequences:,} sequences."
            )
    else:
        times = [time_table("Step time", estimate.breakdown)]
    return [*times, memory_table("Memory per GPU", estimate.memory_gb, room)]


def training_time(figures: Mapping[str, Any]) -> str:
    """Of the whole run, or without its length, of a billion tokens."""
    tokens = figures["tokens"] or 1e9
    hours = tokens / figures["tokens_per_s"] / 3600
    duration = f"{number(hours / 24)} days" if hours >= 48 else f"{number(hours)} hours"
    cost = f" and cost {figure('cost', hours * figures['cost_per_hour'])}" if "cost_per_hour" in figures else ""
    return f"{f'{tokens:,.0f}' if figures['tokens'] else 'a billion'} tokens take {duration}{cost}"


def _fit(estimate: Estimate) -> str:
    if not isinstance(estimate, ServingEstimate):
        return ""
    room = f", with room for {estimate.max_sequences:,} of these requests at once" * bool(estimate.kv_cache_tokens)
    return f"It fits{room}. "


def _answer(estimate: Estimate) -> str:
    if isinstance(estimate, StepEstimate) and not estimate.decode_ms:
        return f"The batch takes {number(estimate.prefill_ms)} ms."
    if isinstance(estimate, ServingEstimate) and estimate.input_tokens_per_s:
        return (
            f"At concurrency {estimate.inputs['concurrency']:,} a request takes {number(estimate.request_latency_ms)}"
            f" ms, for {number(estimate.requests_per_s)} requests/s and {number(estimate.input_tokens_per_s)} input"
            " tokens/s in all."
        )
    if isinstance(estimate, StepEstimate):
        return (
            f"The batch is prefilled in {number(estimate.prefill_ms)} ms, and its next token takes"
            f" {number(estimate.decode_ms)} ms."
        )
    if isinstance(estimate, ServingEstimate):
        return (
            f"At concurrency {estimate.inputs['concurrency']:,} the first token takes {number(estimate.ttft_ms)} ms"
            f" and each later one {number(estimate.tpot_ms)} ms, for {number(estimate.output_tokens_per_s)} output"
            " tokens/s in all."
        )
    if isinstance(estimate, TrainingEstimate):
        figures = {**estimate.inputs, **flat_result(estimate)}
        verdict = "It fits, but tightly, so it may run out" if estimate.may_run_out else "It fits"
        if (estimate.unquantized_experts_gb or 0) > estimate.gpu_memory_gb:
            verdict = "It does not fit in transformers 5, which leaves the experts in bf16. It fits in transformers 4"
        return (
            f"{verdict}: each GPU needs {estimate.device_memory_gb:,.1f} of its {estimate.gpu_memory_gb:,.1f} GB."
            f" At {number(estimate.tokens_per_s)} tokens/s, {training_time(figures)}."
        )
    return ""


def estimate_page(estimate: Estimate) -> Page:
    inputs = estimate.inputs
    return Page(
        f"{inputs['model']} on {inputs['gpu']}",
        [figures_table("", flat_result(estimate)), *breakdown_tables(estimate)],
        settings_text(inputs),
        lead=_fit(estimate) + _answer(estimate),
        notes=estimate.notes,
    )
