"""One simulation, from its case to its result."""

from __future__ import annotations

import math
from dataclasses import fields
from pathlib import Path
from typing import Any

from opcost.estimate.context import Context
from opcost.estimate.engine.costs import EngineCosts
from opcost.estimate.engine.description import deployment_inputs, deployment_notes
from opcost.estimate.engine.memory import GB, weight_bytes
from opcost.estimate.results import Part
from opcost.simulate.case import SimulationCase
from opcost.simulate.log import Log
from opcost.simulate.metrics import duration_s, request_times
from opcost.simulate.profile import simulator_profile
from opcost.simulate.ranges import result_ranges, step_doubt, step_sensitivity
from opcost.simulate.result import Simulation
from opcost.simulate.saturation import judge
from opcost.simulate.scenario import Scenario, prepare
from opcost.simulate.slo import parse_slo

_MADE_UP_LENGTHS = ("input_len", "input_len_std", "output_len", "output_len_std")
_FEW_FOR_A_TAIL = 200
_LATENCIES_TO_SETTLE = 10


def _inputs(scenario: Scenario) -> dict[str, Any]:
    """Every flag with its default filled in, in a form that JSON can hold."""
    case = scenario.case
    rules = scenario.engine.rules
    inputs: dict[str, Any] = dict(deployment_inputs(scenario.engine.deployment))
    inputs |= {field.name: getattr(case, field.name) for field in fields(case) if field.name not in inputs}
    inputs |= {
        "requests": len(scenario.traffic) + sum(scenario.refusals.values()),
        "prefix_cache": rules.prefix_cache,
        "token_budget": rules.token_budget,
        "max_seqs": rules.max_seqs,
        "memory_fraction": rules.memory_fraction,
        "slo": list(case.slo),
    }
    if case.trace or case.lengths:
        inputs |= dict.fromkeys(_MADE_UP_LENGTHS)
    if not (case.trace or case.concurrency or case.request_rate):
        inputs["request_rate"] = math.inf
    return {
        name: str(value) if isinstance(value, Path) or value == math.inf else value for name, value in inputs.items()
    }


def _notes(context: Context, scenario: Scenario, log: Log, *, saturated: bool) -> tuple[str, ...]:
    case = scenario.case
    traffic = scenario.traffic
    notes = [*deployment_notes(context.bank, scenario.engine.deployment), *traffic.notes]
    for cause, count in scenario.refusals.items():
        notes.append(f"{count:,} of the requests are refused, and in no figure. They are {cause}.")
    if log.preemptions:
        notes.append(f"the cache ran out, and requests were preempted {log.preemptions:,} times.")
    if case.prefix_len and not scenario.engine.rules.prefix_cache:
        notes.append("the prefix cache is off, so the shared prefixes are computed every time.")
    if traffic.output_len.max() == 1:
        notes.append("no request has a second output token, so TPOT and ITL are given as 0.")
    if len(traffic) < _FEW_FOR_A_TAIL:
        notes.append(f"percentiles of only {len(traffic):,} requests are rough.")
    latency_ms = (sum(log.finished_ms) - sum(log.sent_ms)) / len(traffic)
    if case.request_rate and not saturated and 0 < traffic.arrival_ms[-1] < _LATENCIES_TO_SETTLE * latency_ms:
        notes.append(
            "the load lasts only a few requests' time, so its ramp flatters the results. For a load that goes on,"
            f" give --requests {_LATENCIES_TO_SETTLE * 2 * round(case.request_rate * latency_ms / 1000 + 1):d}."
        )
    if case.draft_method:
        notes.append("under speculation a step emits several tokens at once, so ITL is above TPOT.")
    return tuple(notes)


def _memory_gb(scenario: Scenario, log: Log) -> dict[str, float]:
    """A replica's fullest GPU, with the cache at its fullest."""
    deployment = scenario.engine.deployment
    weights_gb = weight_bytes(deployment) / GB
    pool_gb = scenario.engine.limits.cache.pool_bytes / GB
    used_gb = pool_gb * max(sample.cache_use for sample in log.samples)
    reserve_gb = max(deployment.gpu.memory_bytes / GB - weights_gb - pool_gb, 0.0)
    return {"weights": weights_gb, "kv_cache": used_gb, "reserve": reserve_gb, "free": pool_gb - used_gb}


def simulate(context: Context, case: SimulationCase, *, costs: EngineCosts | None = None) -> Simulation:
    """Send each request through the engine's scheduler, with the op models pricing every step."""
    scenario = prepare(context, case, costs)
    log = scenario.run()
    results = scenario.measure(log)
    doubt = step_doubt(context, scenario, log)
    shifts = step_sensitivity(scenario, log, doubt)
    verdict = judge(scenario, log)
    profile = simulator_profile(context.export.sections)
    ranges = result_ranges(results, shifts, doubt, profile, saturated=verdict.saturated)
    traffic = scenario.traffic
    hit_rate = log.hit_tokens / float(traffic.input_len.sum())
    limited = results | {"completed": len(traffic), "preemptions": log.preemptions, "prefix_hit_rate": hit_rate}
    falls_behind = verdict.saturated and traffic.rate_per_s < math.inf
    meets_slo = all(limit.is_met(limited[limit.metric]) for limit in parse_slo(case.slo))
    cost_per_hour = case.gpu_price and case.gpu_price * scenario.total_gpus
    spent_ms = {"prefill": ("steps with prompts", log.prefill_ms), "decode": ("steps without", log.decode_ms)}
    return Simulation(
        inputs=_inputs(scenario),
        basis=doubt.basis.label,
        ranges=ranges,
        breakdown=tuple(
            Part(phase=phase, name=name, op="", ms=ms / len(traffic), basis=doubt.basis.label)
            for phase, (name, ms) in spent_ms.items()
        ),
        memory_gb=_memory_gb(scenario, log),
        notes=_notes(context, scenario, log, saturated=verdict.saturated),
        **results,
        completed=len(traffic),
        refused=sum(scenario.refusals.values()),
        preemptions=log.preemptions,
        prefix_hit_rate=hit_rate,
        saturated=verdict.saturated,
        meets_limits=meets_slo and not falls_behind and not scenario.refusals,
        verdict=verdict.text,
        duration_s=duration_s(log),
        total_gpus=scenario.total_gpus,
        kv_cache_tokens=scenario.engine.kv_cache_tokens,
        cost_per_hour=cost_per_hour,
        cost_per_million_tokens=cost_per_hour and cost_per_hour / 3600 / results["output_tokens_per_s"] * 1e6,
        timeline=tuple(log.samples),
        request_times=request_times(log, traffic),
    )
