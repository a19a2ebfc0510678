"""One simulation, from its case to its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opcost.context import Context
from opcost.engines.memory import GB, weight_bytes
from opcost.engines.prefill_workers import layout_flags
from opcost.money import HOURS_PER_MONTH, against_api, mean_price, split_costs, token_costs
from opcost.progress import progress
from opcost.results import Part, range_ends, ranges_in, without_ends, without_output
from opcost.serving.simulate.bill import token_shares
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.metrics import named_request_times
from opcost.serving.simulate.notes import ends_early, run_notes
from opcost.serving.simulate.ongoing import prepare_ongoing
from opcost.serving.simulate.ranges import result_ranges, session_ranges, step_doubt, step_sensitivity, within_offered
from opcost.serving.simulate.result import Simulation
from opcost.serving.simulate.saturation import capacity_per_s
from opcost.serving.simulate.scenario import Scenario, prepare
from opcost.serving.simulate.settling import Run, run_once, settle
from opcost.serving.workloads.summary import summarise_traffic
from opcost.spec.cases import SimulationCase
from opcost.spec.fields import plain_values
from opcost.spec.limits import RATE_METRICS

_MADE_UP_LENGTHS = ("input_len", "input_len_std", "output_len", "output_len_std")


def _inputs(run: Run) -> dict[str, Any]:
    """Every flag with its default filled in, in a form that JSON can hold."""
    case = run.case
    scenario = run.scenario
    inputs = vars(case) | scenario.engine.deployment.inputs
    inputs["requests"] = len(scenario.traffic) + sum(scenario.refusals.values())
    inputs["token_budget"] = scenario.engine.limits.token_budget
    if scenario.prefiller:
        inputs |= layout_flags(scenario.prefiller.placement.layout, scenario.engine.placement.layout)
        inputs["prefill_gpu"] = case.prefill_gpu and scenario.prefiller.placement.gpu.name
        inputs["prefill_token_budget"] = scenario.prefiller.rules.token_budget
        inputs["prefill_max_seqs"] = scenario.prefiller.rules.max_seqs
    if case.trace or case.lengths:
        inputs |= dict.fromkeys(_MADE_UP_LENGTHS)
    if not (case.trace or case.concurrency or case.request_rate):
        inputs["request_rate"] = math.inf
    if scenario.traffic.is_pooled:
        inputs["output_len"] = 0
    return plain_values(inputs)


def _sustained(run: Run, results: dict[str, float]) -> dict[str, float]:
    """A run's rates count its ramp and its drain. A load that goes on is served as it comes, up to the capacity."""
    served_per_s = min(run.copies * run.scenario.traffic.rate_per_s, run.verdict.capacity_per_s or math.inf)
    factor = served_per_s / results["requests_per_s"]
    rates = {metric: factor * results[metric] for metric in RATE_METRICS}
    rates["tokens_per_s_per_gpu"] = rates["output_tokens_per_s"] / _total_gpus(run)
    if run.queue_grows and any(limit.counts_waiting for limit in run.case.limits):
        rates["goodput_per_s"] = 0.0
    return results | rates


def _prefill_gpus(run: Run) -> int:
    prefiller = run.scenario.prefiller
    return run.case.prefill_workers * prefiller.placement.layout.gpus if prefiller else 0


def _total_gpus(run: Run) -> int:
    return run.case.replicas * run.scenario.engine.placement.layout.gpus + _prefill_gpus(run)


def _memory_gb(scenario: Scenario, log: Log) -> dict[str, float]:
    """A replica's fullest GPU, with the cache at its fullest."""
    placement = scenario.engine.placement
    weights_gb = weight_bytes(placement) / GB
    pool_gb = scenario.engine.limits.cache.pool_bytes / GB
    used_gb = pool_gb * max(sample.cache_use for sample in log.samples)
    reserve_gb = max(placement.gpu.memory_bytes / GB - weights_gb - pool_gb, 0.0)
    return {"weights": weights_gb, "kv_cache": used_gb, "reserve": reserve_gb, "free": pool_gb - used_gb}


def _against_api(run: Run, requests_per_s: float, cost_per_hour: float | None) -> dict[str, float | None]:
    """Sessions have no capacity short of saturation, so theirs is not held against the break-even rate."""
    traffic = run.log.traffic
    usual = summarise_traffic(traffic)
    per_request = run.case.api_cost_per_request(
        usual.input_len, usual.shared_len, 0 if traffic.is_pooled else usual.output_len
    )
    needs_probe = cost_per_hour and not traffic.turns
    most_per_s = run.verdict.capacity_per_s or (run.copies * capacity_per_s(run.scenario) if needs_probe else math.inf)
    return against_api(per_request, requests_per_s, cost_per_hour, max(most_per_s, requests_per_s))


def summarise(context: Context, run: Run) -> Simulation:
    case = run.case
    scenario = run.scenario
    log = run.log
    verdict = run.verdict
    results = scenario.measure(log)
    if case.is_sustained:
        results = _sustained(run, results)
    doubt = step_doubt(context, scenario, log)
    shifts = step_sensitivity(scenario, log, doubt)
    ranges = result_ranges(results, shifts, doubt, scenario.profile, saturated=verdict.saturated)
    if case.is_sustained and not verdict.saturated:
        ranges = within_offered(ranges, results)
    figures: dict[str, Any] = {**results, **scenario.count(log), "queue_grows": run.queue_grows}
    figures["still_rising"] = tuple(limit.metric for limit in run.rising)
    if "live_sessions" in figures:
        figures["live_sessions"] *= run.copies
    ranges |= session_ranges(figures, ranges)
    if case.gpu_price:
        rates = figures | range_ends(ranges)
        price = mean_price(case.gpu_price, case.prefill_gpu_price, _prefill_gpus(run) / _total_gpus(run))
        costs = token_costs(price, _total_gpus(run), rates)
        costs |= split_costs(costs["cost_per_hour"], token_shares(scenario, log), rates)
        figures |= without_ends(costs) | {"cost_per_month": HOURS_PER_MONTH * costs["cost_per_hour"]}
        ranges |= ranges_in(costs)
    if case.api_price:
        figures |= _against_api(run, figures["requests_per_s"], figures.get("cost_per_hour"))
    meets_slo = not any(limit.is_broken_by(figures) for limit in case.limits)
    if scenario.traffic.is_pooled:
        reported = without_output(figures | range_ends(ranges))
        figures, ranges = without_ends(reported), ranges_in(reported)
    spent_ms = {"prefill": ("steps with prompts", log.prefill_ms), "decode": ("steps without", log.decode_ms)}
    return Simulation(
        inputs=_inputs(run),
        basis=doubt.basis.label,
        ranges=ranges,
        breakdown=tuple(
            Part(phase=phase, name=name, op="", ms=ms / len(log.traffic), basis=doubt.basis.label)
            for phase, (name, ms) in spent_ms.items()
        ),
        memory_gb=_memory_gb(scenario, log),
        notes=run_notes(context, run),
        **figures,
        saturated=verdict.saturated,
        capacity_per_s=None if scenario.traffic.turns else verdict.capacity_per_s,
        meets_limits=meets_slo and not verdict.falls_behind and not (scenario.refusals or scenario.outgrown.count),
        verdict=verdict.text + (" This run ends before that load has built up." if ends_early(run) else ""),
        total_gpus=_total_gpus(run),
        kv_cache_tokens=scenario.engine.kv_cache_tokens,
        image_tokens=scenario.engine.placement.image_tokens or None,
        timeline=tuple(log.samples),
        request_times=named_request_times(log),
    )


def run_case(context: Context, case: SimulationCase) -> Run:
    """Clients that go from one made-up session to the next are a load that goes on, as a rate is."""
    if case.is_sustained:
        return settle(context, case)
    return run_once((prepare_ongoing if case.has_sessions and not case.requests else prepare)(context, case))


def simulate(context: Context, case: SimulationCase) -> Simulation:
    """Send each request through the engine's scheduler, with the op models pricing every step."""
    return summarise(context, run_case(context, case))


def simulate_curve(context: Context, cases: Sequence[SimulationCase]) -> list[Simulation]:
    """One deployment at several loads. At least the heaviest paced one gives its capacity."""
    runs = (run_case(context, case) for case in progress(cases, len(cases), "Simulating loads"))
    heaviest = max(cases, key=lambda case: (case.request_rate != math.inf, case.request_rate or 0, case.speed_up))
    results = []
    for run in runs:
        result = summarise(context, run)
        traffic = run.scenario.traffic
        if run.case is heaviest and traffic.rate_per_s < math.inf and not (result.capacity_per_s or traffic.turns):
            result = replace(result, capacity_per_s=run.copies * capacity_per_s(run.scenario))
        results.append(result)
    return results
