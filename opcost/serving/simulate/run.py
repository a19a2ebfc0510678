"""One simulation, from its case to its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opcost.context import Context
from opcost.engines.memory import GB, weight_bytes
from opcost.engines.whole_prompts import raised_budget_note
from opcost.money import token_costs
from opcost.progress import progress
from opcost.results import Part, range_ends, ranges_in
from opcost.serving.description import deployment_notes
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.metrics import request_times
from opcost.serving.simulate.ranges import result_ranges, step_doubt, step_sensitivity, within_offered
from opcost.serving.simulate.result import Simulation
from opcost.serving.simulate.saturation import capacity_per_s
from opcost.serving.simulate.scenario import Scenario, prepare
from opcost.serving.simulate.settling import Run, run_once, settle
from opcost.spec.cases import SimulationCase
from opcost.spec.fields import plain_values
from opcost.spec.limits import RATE_METRICS

_MADE_UP_LENGTHS = ("input_len", "input_len_std", "output_len", "output_len_std")
_FEW_FOR_A_TAIL = 200


def _inputs(run: Run) -> dict[str, Any]:
    """Every flag with its default filled in, in a form that JSON can hold."""
    case = run.case
    scenario = run.scenario
    inputs = vars(case) | scenario.engine.deployment.inputs
    inputs["requests"] = len(scenario.traffic) + sum(scenario.refusals.values())
    inputs["token_budget"] = scenario.engine.limits.token_budget
    if scenario.prefiller:
        inputs["prefill_token_budget"] = scenario.prefiller.rules.token_budget
        inputs["prefill_max_seqs"] = scenario.prefiller.rules.max_seqs
    if case.trace or case.lengths:
        inputs |= dict.fromkeys(_MADE_UP_LENGTHS)
    if not (case.trace or case.concurrency or case.request_rate):
        inputs["request_rate"] = math.inf
    return plain_values(inputs)


def _length_notes(run: Run) -> Iterator[str]:
    case = run.case
    traffic = run.scenario.traffic
    if len(traffic) < _FEW_FOR_A_TAIL:
        yield f"percentiles of only {len(traffic):,} requests are rough."
    if _ends_early(run):
        yield "so short a run has lower latencies than a load that goes on. For those, leave out --requests."
    if run.copies > 1:
        simulated = run.scenario.case.replicas
        yield f"the run covers {simulated} of the {case.replicas:,} replicas, with that share of the load."
    if _queue_grows(run):
        yield (
            "TTFT and request latency have no steady value. Where figures are given for them, they are those of the"
            f" load's first {traffic.arrival_ms[-1] / 1000:,.0f} s."
        )
    for limit in run.rising:
        yield f"{limit} counts as broken: after {len(traffic):,} requests that latency is still rising towards it."
    for limit in run.undecided:
        yield f"{limit} is too close to call: after {len(traffic):,} requests, a longer run could judge otherwise."


def _notes(context: Context, run: Run) -> tuple[str, ...]:
    case = run.case
    scenario = run.scenario
    engine = scenario.engine
    notes = [*deployment_notes(context.bank, engine.placement), *scenario.traffic.notes]
    for cause, count in scenario.refusals.items():
        notes.append(f"{count:,} of the requests are refused, and in no figure. They are {cause}.")
    if engine.limits.token_budget > engine.rules.token_budget:
        notes.append(raised_budget_note(engine.placement, engine.rules.token_budget, engine.limits.token_budget))
    pool_bytes = engine.limits.cache.pool_bytes
    notes += engine.deployment.engine.start_notes(engine.placement, engine.rules, engine.kv_cache_tokens, pool_bytes)
    if run.log.preemptions:
        notes.append(f"the KV cache ran out, and requests were preempted {run.log.preemptions:,} times.")
    if case.prefix_len and not engine.rules.prefix_cache:
        notes.append("the prefix cache is off, so the shared prefixes are computed every time.")
    if scenario.traffic.output_len.max() == 1:
        notes.append("no request has a second output token, so TPOT and ITL are given as 0.")
    if case.draft_method:
        notes.append("under speculation a step emits several tokens at once, so ITL is above TPOT.")
    return (*notes, *_length_notes(run))


def _ends_early(run: Run) -> bool:
    """A run of a given length may end before its load has built up."""
    is_paced = bool(run.case.request_rate) and run.scenario.traffic.rate_per_s < math.inf
    return is_paced and not run.verdict.saturated and len(run.scenario.traffic) < run.settled_requests / 2


def _queue_grows(run: Run) -> bool:
    """Behind a cap on the requests in flight, the wait is in the client and on no request's clock."""
    return run.case.is_sustained and run.verdict.saturated and not run.case.concurrency


def _sustained(run: Run, results: dict[str, float]) -> dict[str, float]:
    """A run's rates count its ramp and its drain. A load that goes on is served as it comes, up to the capacity."""
    served_per_s = min(run.copies * run.scenario.traffic.rate_per_s, run.verdict.capacity_per_s or math.inf)
    factor = served_per_s / results["requests_per_s"]
    rates = {metric: factor * results[metric] for metric in RATE_METRICS}
    rates["tokens_per_s_per_gpu"] = rates["output_tokens_per_s"] / _total_gpus(run)
    if _queue_grows(run) and any(limit.counts_waiting for limit in run.case.limits):
        rates["goodput_per_s"] = 0.0
    return results | rates


def _total_gpus(run: Run) -> int:
    prefiller = run.scenario.prefiller
    prefill_gpus = run.case.prefill_workers * prefiller.placement.layout.gpus if prefiller else 0
    return run.case.replicas * run.scenario.engine.placement.layout.gpus + prefill_gpus


def _memory_gb(scenario: Scenario, log: Log) -> dict[str, float]:
    """A replica's fullest GPU, with the cache at its fullest."""
    placement = scenario.engine.placement
    weights_gb = weight_bytes(placement) / GB
    pool_gb = scenario.engine.limits.cache.pool_bytes / GB
    used_gb = pool_gb * max(sample.cache_use for sample in log.samples)
    reserve_gb = max(placement.gpu.memory_bytes / GB - weights_gb - pool_gb, 0.0)
    return {"weights": weights_gb, "kv_cache": used_gb, "reserve": reserve_gb, "free": pool_gb - used_gb}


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
    figures: dict[str, Any] = {**results, **scenario.count(log), "queue_grows": _queue_grows(run)}
    figures["still_rising"] = tuple(limit.metric for limit in run.rising)
    meets_slo = not any(limit.is_broken_by(figures) for limit in case.limits)
    if case.gpu_price:
        costs = token_costs(case.gpu_price, _total_gpus(run), results | range_ends(ranges))
        figures |= {name: costs[name] for name in ("cost_per_hour", "cost_per_million_tokens")}
        ranges |= ranges_in(costs)
    spent_ms = {"prefill": ("steps with prompts", log.prefill_ms), "decode": ("steps without", log.decode_ms)}
    return Simulation(
        inputs=_inputs(run),
        basis=doubt.basis.label,
        ranges=ranges,
        breakdown=tuple(
            Part(phase=phase, name=name, op="", ms=ms / len(scenario.traffic), basis=doubt.basis.label)
            for phase, (name, ms) in spent_ms.items()
        ),
        memory_gb=_memory_gb(scenario, log),
        notes=_notes(context, run),
        **figures,
        saturated=verdict.saturated,
        capacity_per_s=verdict.capacity_per_s,
        meets_limits=meets_slo and not verdict.falls_behind and not scenario.refusals,
        verdict=verdict.text + (" This run ends before that load has built up." if _ends_early(run) else ""),
        total_gpus=_total_gpus(run),
        kv_cache_tokens=scenario.engine.kv_cache_tokens,
        timeline=tuple(log.samples),
        request_times=request_times(log, scenario.traffic),
    )


def run_case(context: Context, case: SimulationCase) -> Run:
    return settle(context, case) if case.is_sustained else run_once(prepare(context, case))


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
        if run.case is heaviest and run.scenario.traffic.rate_per_s < math.inf and not result.capacity_per_s:
            result = replace(result, capacity_per_s=run.copies * capacity_per_s(run.scenario))
        results.append(result)
    return results
