"""How sure a simulation is."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opcost.context import Context
from opcost.doubt import Evidence, log_range
from opcost.models.ranges import Basis
from opcost.results import Range
from opcost.serving.forward.curves import CurveStack
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.metrics import duration_s, request_times
from opcost.serving.simulate.scenario import Scenario
from opcost.serving.step.costs import EngineProfile
from opcost.serving.step.sureness import Steps, bound_ms, sureness
from opcost.serving.step.time import StepLoad, step_parts
from opcost.serving.workloads.traffic import heaviest_rows
from opcost.spec.limits import RATE_METRICS, latency_of

# The runs with faster and slower steps replay only the start of long traffic, or the slowest stretch of a trace:
# (at least, as a share of all).
_SHORT_REPLAY = (400, 0.005)
_LONG_REPLAY = (3000, 0.15)
_REPLAYED_PER_RUNNING = 6
# When a latency moves this many times as far as the step times, a queue is building, and that takes time to show.
_QUEUEING_GAIN = 2.5
# Up to this, slower steps only grow the batch.
_USUAL_GAIN = 1.5
# About here, one process can no longer take a replica's requests.
_FRONT_END_REQUESTS_PER_S = 100
# How far each statistic lies from the mean toward the 99th percentile, for the error that is left.
_TAIL_WEIGHTS = {"_p90_": 0.4, "_p95_": 0.6, "_p99_": 1.0}
# A stall lasts about this long, however short TTFT is.
_STALL_MS = 100.0
_TTFT_BY_TURN = ("ttft_first_turn_ms", "ttft_later_turns_ms")

# How far a result falls and rises, in logs.
LogRange = tuple[float, float]


@dataclass(frozen=True)
class StepDoubt:
    """The 90% range of the step times, as factors, and what they rest on."""

    faster: float
    slower: float
    basis: Basis
    evidence: dict[str, float]
    # By latency, the least that the data sheet allows.
    floors_ms: dict[str, float]


def step_doubt(context: Context, scenario: Scenario, log: Log) -> StepDoubt:
    """At a typical step of each kind."""
    traffic = log.traffic
    engine = scenario.engine
    worker = scenario.cluster.worker
    schedulers = scenario.cluster.replicas * worker.dp_ranks * worker.micro_batches
    decoding = np.array([max(log.mean_running / schedulers, 1.0)])
    prompt_len = np.array([traffic.input_len.mean()])
    context_len = prompt_len + traffic.output_len.mean() / 2
    prompt_tokens = np.minimum(prompt_len, engine.rules.token_budget)
    mixed = StepLoad(decoding=decoding, context_len=context_len, prompt_tokens=prompt_tokens, prompt_len=prompt_len)
    decode = StepLoad(decoding=decoding, context_len=context_len)
    stack = CurveStack([context.curve_cache.curves(engine.placement)], np.zeros(1, dtype=np.int64))
    kinds = []
    for load, spent_ms in ((mixed, log.prefill_ms), (decode, log.decode_ms)):
        parts = step_parts(stack, load, scenario.profile.costs, engine.rules)
        kinds.append(Steps(count=np.asarray(spent_ms / sum(parts.values())), load=load, parts=parts))
    sure = sureness(stack, kinds)
    evidence = {reason: float(amounts[0]) for reason, amounts in sure.evidence.items()}
    evidence["disaggregated"] = float(bool(scenario.case.prefill_workers))
    requests_per_s = len(traffic) / duration_s(log) / scenario.cluster.replicas
    evidence["front_end"] = min(requests_per_s / _FRONT_END_REQUESTS_PER_S, 2)
    below, above = log_range(scenario.profile.widths["step"], evidence)
    at_peak = max(float(bound_ms(stack, steps.load)[0] / steps.step_ms[0]) for steps in kinds)
    faster = min(max(math.exp(-below), at_peak), 1.0)
    return StepDoubt(faster, math.exp(above), Basis(int(sure.basis[0])), evidence, _floors_ms(stack, scenario, log))


def _floors_ms(stack: CurveStack, scenario: Scenario, log: Log) -> dict[str, float]:
    """A typical request, alone on an engine that runs at the GPU's peak."""
    lengths = log.traffic.input_len
    prompt_len = np.array([min(lengths.mean(), np.median(lengths))])
    alone = StepLoad(decoding=np.ones(1), context_len=prompt_len)
    step_ms = float(bound_ms(stack, alone)[0])
    floors_ms = {"itl": step_ms, "tpot": step_ms / scenario.engine.limits.accepted_length}
    if not scenario.prefiller or scenario.prefiller.placement is scenario.engine.placement:
        new_lens = lengths - np.asarray(log.cached_tokens)
        new = np.array([max(min(new_lens.mean(), np.median(new_lens)), 1)])
        prefill = StepLoad(decoding=np.zeros(1), context_len=new, prompt_tokens=new, prompt_len=new)
        floors_ms["ttft"] = float(bound_ms(stack, prefill)[0])
    return floors_ms


def step_sensitivity(scenario: Scenario, log: Log, doubt: StepDoubt) -> dict[str, LogRange]:
    """Run again with faster and with slower steps. Return how far each result falls and rises, in logs.

    Near saturation a slightly slower step builds a queue, so this is what widens the ranges there.
    """
    count = len(log.traffic)
    short, long = (
        int(max(least, share * count, _REPLAYED_PER_RUNNING * log.mean_running))
        for least, share in (_SHORT_REPLAY, _LONG_REPLAY)
    )
    shifts = _shifts(scenario, log, doubt, short)
    gain = max(shifts["ttft_ms"][1], shifts["tpot_ms"][1]) / math.log(doubt.slower)
    if short < min(long, count) and gain > _QUEUEING_GAIN:
        return _shifts(scenario, log, doubt, long)
    return shifts


def _replay(scenario: Scenario, log: Log, count: int) -> Scenario:
    """Sessions are taken from the run's middle, and come at its pace however slow the answers are."""
    traffic = log.traffic
    is_paced = scenario.traffic.rate_per_s < math.inf
    if count >= len(traffic) and not (traffic.turns and is_paced):
        return scenario
    count = min(count, len(traffic))
    if traffic.is_replay:
        times = request_times(log)
        rows = heaviest_rows(times.request_latency_ms / times.output_len, count)
    else:
        first = (len(traffic) - count) // 2 if traffic.turns else 0
        rows = range(first, first + count)
    traffic = traffic.stretch(rows)
    return replace(scenario, traffic=traffic.without_waits() if is_paced else traffic)


def _shifts(scenario: Scenario, log: Log, doubt: StepDoubt, replayed: int) -> dict[str, LogRange]:
    replay = _replay(scenario, log, replayed)
    if replay is not scenario:
        scenario, log = replay, replay.run()
    centre = scenario.measure(log)
    ends = []
    for factor in (doubt.faster, doubt.slower):
        scaled = replace(scenario, cluster=scenario.cluster.with_time_scale(factor))
        ends.append(scaled.measure(scaled.run()))
    shifts = {}
    for metric, value in centre.items():
        moves = [0.0, *(_log_ratio(end[metric], value) for end in ends)]
        shifts[metric] = (min(moves), max(moves))
    return shifts


def _log_ratio(value: float, reference: float) -> float:
    if value == reference:
        return 0.0
    if value == 0 or reference == 0:
        return math.copysign(math.inf, value - reference)
    return math.log(value / reference)


def _tail_weight(metric: str) -> float:
    return next((weight for mark, weight in _TAIL_WEIGHTS.items() if mark in metric), 0.0)


def run_evidence(doubt: StepDoubt, shifts: dict[str, LogRange], ttft_p99_ms: float) -> dict[str, float]:
    queueing = np.clip(shifts["tpot_ms"][1] / math.log(doubt.slower) - _USUAL_GAIN, 0, _QUEUEING_GAIN)
    stall = math.log1p(_STALL_MS / ttft_p99_ms)
    with_experts = stall * doubt.evidence["has_experts"]
    return doubt.evidence | {"queueing": float(queueing), "stall": stall, "stall_with_experts": with_experts}


def _unexplained(metric: str, profile: EngineProfile, evidence: Evidence, saturated: bool) -> LogRange:
    latency = latency_of(metric)
    if saturated:
        faster, slower = log_range(profile.widths["saturated"], evidence)
        return (faster, slower) if latency else (slower, faster)
    if latency is None:
        return 0.0, 0.0
    centre = log_range(profile.widths["simulated_ttft" if latency == "ttft" else "simulated_tpot"], evidence)
    if latency == "itl":  # its tail is steps with prompts, as TTFT's is, but one stall is lost among so many gaps
        tail = log_range(profile.widths["simulated_ttft_p99"], {"any": 1})
    else:
        tail = log_range(profile.widths["simulated_ttft_p99" if latency == "ttft" else "simulated_tpot_p99"], evidence)
    weight = _tail_weight(metric)
    return centre[0] + weight * (tail[0] - centre[0]), centre[1] + weight * (tail[1] - centre[1])


def result_ranges(
    results: dict[str, float],
    shifts: dict[str, LogRange],
    doubt: StepDoubt,
    profile: EngineProfile,
    *,
    saturated: bool,
) -> dict[str, Range]:
    """The step times' effect and the error that it leaves are independent, so they add in quadrature."""
    evidence = run_evidence(doubt, shifts, results["ttft_p99_ms"])
    ranges = {}
    for metric, value in results.items():
        below, above = np.hypot(shifts[metric], _unexplained(metric, profile, evidence, saturated))
        floor = min(doubt.floors_ms.get(latency_of(metric) or "", 0.0), value)
        high = value * math.exp(above) if above < math.inf else above
        ranges[metric] = Range(max(value * math.exp(-below), floor), high)
    # With no good request, or nearly none, a ratio says nothing; but no more can be good than are served.
    goodput = ranges["goodput_per_s"]
    ranges["goodput_per_s"] = Range(goodput.low, min(goodput.high, ranges["requests_per_s"].high))
    return ranges


def within_offered(ranges: dict[str, Range], results: dict[str, float]) -> dict[str, Range]:
    """Faster steps serve no more than arrives."""
    most = results | {"goodput_per_s": results["requests_per_s"]}
    return ranges | {name: Range(ranges[name].low, min(ranges[name].high, most[name])) for name in RATE_METRICS}


def session_ranges(figures: Mapping[str, Any], ranges: Mapping[str, Range]) -> dict[str, Range]:
    """They are as wide as those of the latencies that they are made of."""

    def like(metric: str, value: float, fixed: float = 0.0) -> Range:
        ends = (ranges[metric].low, ranges[metric].high)
        return Range(*(fixed + (value - fixed) * end / figures[metric] for end in ends))

    found = {name: like("ttft_ms", figures[name]) for name in _TTFT_BY_TURN if name in figures}
    if session_s := figures.get("session_duration_s"):
        answers_s = figures["requests_per_session"] * figures["request_latency_ms"] / 1000
        found["session_duration_s"] = like("request_latency_ms", session_s, max(session_s - answers_s, 0.0))
    return found
