"""Whether the load is more than the deployment can serve."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from opcost.features.ops.declaration import Floats
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.metrics import duration_s
from opcost.serving.simulate.parts import part_of
from opcost.serving.simulate.scenario import Scenario
from opcost.serving.workloads.prefixes import Prefix
from opcost.serving.workloads.traffic import Traffic
from opcost.spec.fleet import BLIND_ROUTERS
from opcost.spec.workload import MAX_REQUESTS

# The capacity is measured on this many times the requests that run at once, so that the last few weigh little.
_PROBE_ROUNDS = 12
_LEAST_PROBE_REQUESTS = 1000
_WAITING_SHARE = 0.1
# A full engine preempts, and so serves less than a busy one. A load between the two holds only until the first burst,
# which a run may lack. So the capacity is also measured whenever this share of the engine's room is in use.
_BUSY_SHARE = 0.15
# A queue for longer than this, and than two of the slowest prompts take, is no chance bunching of arrivals.
_PATIENCE_MS = 5000.0
_PATIENCE_PROMPTS = 2
# Waits below this share of that are the steps in progress, and no queue.
_IDLE_SHARE = 0.05
# Sessions fall behind when they bring less than this share of their rate, by this far into the run.
_LEAST_PACE = 0.93
_PACED_SHARE = 0.75
# Or when, in this part of the run, most requests queue for this share of the patience.
_SETTLED_PART = (0.4, 0.9)
_LASTING_SHARE = 0.5


@dataclass(frozen=True)
class Verdict:
    saturated: bool
    text: str
    # Whether that fails the limits. It does not where a limit allows the wait, or where no pace is set.
    falls_behind: bool = False
    # If it was measured.
    capacity_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Backlog:
    """A run's longest wait in a queue, and the requests that arrived while that queue built up."""

    wait_ms: float
    rows: range
    patience_ms: float
    # The same, or the longer wait that a limit on TTFT or latency allows.
    allowed_ms: float


def _most_running(scenario: Scenario) -> float:
    traffic = scenario.traffic
    worker = scenario.cluster.worker
    cache = worker.limits.cache
    mean_bytes = cache.sequence_bytes(int(np.mean(traffic.input_len + traffic.output_len / 2)))
    schedulers = scenario.cluster.replicas * worker.dp_ranks * worker.micro_batches
    return min(schedulers * min(worker.limits.max_seqs, cache.pool_bytes / mean_bytes), traffic.clients or math.inf)


def requests_to_fill(scenario: Scenario) -> int:
    """So many keep the workers full for long enough that their start and end weigh little."""
    return int(np.clip(_PROBE_ROUNDS * _most_running(scenario), _LEAST_PROBE_REQUESTS, MAX_REQUESTS))


def smallest_like(scenario: Scenario) -> Scenario:
    """A part speaks for the whole fleet, unless the router decides who finds which text."""
    if scenario.traffic.prefixes and not (scenario.case.prefix_len and scenario.case.router in BLIND_ROUTERS):
        return scenario
    part = part_of(scenario.case, 1)
    cluster = replace(scenario.cluster, replicas=part.replicas, prefill_workers=part.prefill_workers)
    return replace(scenario, cluster=cluster, traffic=replace(scenario.traffic, clients=part.concurrency))


def capacity_per_s(scenario: Scenario) -> float:
    """The rate at which the whole fleet serves these requests when there is always one waiting.

    That says nothing of sessions: an engine that is kept full has no room for those that think.
    """
    part = smallest_like(scenario)
    traffic = part.traffic.stretch(range(part.traffic.warmup_requests, len(part.traffic)))
    if scenario.case.router not in BLIND_ROUTERS:  # it must see the workers' state change
        traffic = replace(traffic, clients=traffic.clients or math.ceil(2 * _most_running(part)))
    count = requests_to_fill(part)
    if not traffic.prefixes or scenario.case.prefix_len:
        probe = traffic.take(np.arange(count) * max(len(traffic) // count, 1) % len(traffic))
    else:
        count = max(count, min(len(traffic), _PROBE_ROUNDS * count))
        probe = traffic.take(np.arange(count) % len(traffic))
        probe = replace(probe, prefixes=[_in_round(probe, row, len(traffic)) for row in range(count)])
    log = replace(part, traffic=replace(probe, arrival_ms=np.zeros(count))).run()
    return scenario.cluster.replicas / part.cluster.replicas * count / duration_s(log)


def _in_round(probe: Traffic, row: int, round_length: int) -> Prefix:
    """A trace that is played again must not find its own earlier prompts in the cache."""
    return tuple((key + (row // round_length << 40), tokens) for key, tokens in probe.prefixes[row])


def backlog_grows(log: Log, deviations: float = 1, slack: int = 0) -> bool:
    """Whether more are unfinished at the last arrival than halfway, by more than chance."""
    due_ms = log.traffic.arrival_ms
    finished_ms = np.asarray(log.finished_ms)
    halfway, last = (int(np.sum((due_ms <= ms) & (finished_ms > ms))) for ms in (due_ms[-1] / 2, due_ms[-1]))
    return last - halfway > slack + max(deviations * math.sqrt(halfway), 0.002 * len(due_ms))


def _waits_ms(log: Log) -> tuple[Floats, float]:
    """Each request's wait, in the client too, and the longest that is no sign of overload."""
    due_ms = log.traffic.arrival_ms
    wait_ms = np.asarray(log.queued_ms) + np.asarray(log.sent_ms) - due_ms
    prompt_ms = np.asarray(log.first_token_ms) - due_ms - wait_ms
    return wait_ms, max(_PATIENCE_MS, _PATIENCE_PROMPTS * float(np.percentile(prompt_ms, 99)))


def kept_pace(scenario: Scenario) -> float:
    """The rate that a window's sessions bring, over the one that they were drawn for."""
    traffic = scenario.traffic
    sent_ms = np.sort(scenario.run().sent_ms)
    row = int(_PACED_SHARE * len(sent_ms))
    planned_ms = traffic.arrival_ms[traffic.warmup_requests :]
    if not traffic.usual_session or sent_ms[row] == sent_ms[0]:
        return 1.0
    return max(float((planned_ms[row] - planned_ms[0]) / (sent_ms[row] - sent_ms[0])), 1e-9)


def queue_strain(scenario: Scenario) -> float:
    """Above 1, a queue has come to stay. Behind a cap on the live sessions, only those that start wait in it."""
    log = scenario.run()
    wait_ms, patience_ms = _waits_ms(log)
    if log.traffic.turns and log.traffic.clients:
        wait_ms = wait_ms[~log.traffic.turns.waits]
    first, last = (int(share * len(wait_ms)) for share in _SETTLED_PART)
    return float(np.median(wait_ms[first : last + 1])) / (_LASTING_SHARE * patience_ms)


def session_strain(scenario: Scenario) -> float:
    """Above 1, the deployment does not keep up with sessions at a rate. Slow answers hold their next turns back."""
    return max(queue_strain(scenario), _LEAST_PACE / kept_pace(scenario))


def longest_backlog(scenario: Scenario, log: Log) -> Backlog:
    due_ms = log.traffic.arrival_ms
    wait_ms, patience_ms = _waits_ms(log)
    last = int(wait_ms.argmax())
    queue_ends_ms = np.maximum.accumulate(due_ms + wait_ms - _IDLE_SHARE * patience_ms)
    found_no_queue = np.flatnonzero(queue_ends_ms[:last] <= due_ms[1 : last + 1])
    first = int(found_no_queue[-1]) + 1 if len(found_no_queue) else 0
    limits_ms = [limit.value for limit in scenario.case.limits if limit.counts_waiting]
    return Backlog(
        wait_ms=float(wait_ms[last]),
        rows=range(first, last + 1),
        patience_ms=patience_ms,
        allowed_ms=max(patience_ms, min(limits_ms, default=0.0)),
    )


def rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _judge_unpaced(scenario: Scenario, waiting_share: float) -> Verdict:
    first_step_tokens = scenario.engine.rules.token_budget * scenario.case.replicas * scenario.case.attention_dp
    traffic = scenario.traffic
    at_once = traffic.input_len[~traffic.turns.waits] if traffic.turns else traffic.input_len
    if not traffic.clients and at_once[:-1].sum() > first_step_tokens:
        return Verdict(True, "Saturated: all requests are sent at once, so TTFT is mostly the wait in the queue.")
    if waiting_share > _WAITING_SHARE:
        return Verdict(
            True,
            "Saturated: the engine cannot run all these requests at once, so they queue for KV cache or a slot"
            f" {waiting_share:.0%} of the time, and TTFT is mostly that wait.",
        )
    return Verdict(False, "The engine has room for all the requests that are in flight.")


def rate_verdict(rate: float, capacity: float | None, clients: int | None) -> Verdict:
    """Without a `capacity`, the run showed that it is well above the rate."""
    if capacity is None:
        return Verdict(False, f"The deployment keeps up with {rounded(rate)} requests/s.")
    if rate <= capacity:
        text = f"The deployment keeps up with {rounded(rate)} requests/s; it can serve about {rounded(capacity)}."
        return Verdict(False, text, capacity_per_s=capacity)
    within = f" with {clients:,} in flight" if clients else ""
    text = (
        f"Saturated: {rounded(rate)} requests/s is more than this deployment can serve{within}, which is about"
        f" {rounded(capacity)}. Once a queue has formed, the wait grows by {rounded(60 * (rate / capacity - 1))} s"
        " for every minute that the load lasts."
    )
    return Verdict(True, text, falls_behind=True, capacity_per_s=capacity)


def session_verdict(rate: float, served: float | None) -> Verdict:
    """With a rate that is `served`, it does not keep up. That may be far less than it could, had the cache held."""
    if served is None:
        return rate_verdict(rate, None, None)
    text = (
        f"Saturated: sessions at {rounded(rate)} requests/s pile up faster than this deployment ends them, and it then"
        f" serves about {rounded(served)} requests/s."
    )
    return Verdict(True, text, falls_behind=True, capacity_per_s=served)


def _overloaded(log: Log, backlog: Backlog, capacity: float) -> Verdict:
    first_s, last_s = log.traffic.arrival_ms[[backlog.rows[0], backlog.rows[-1]]] / 1000
    pace = f"{rounded(len(backlog.rows) / (last_s - first_s))} a second" if last_s > first_s else "all at once"
    text = (
        f"Saturated from {first_s:,.0f} s to {last_s:,.0f} s of the replay: {len(backlog.rows):,} requests arrive"
        f" there, {pace}, and queue for up to {rounded(backlog.wait_ms / 1000)} s. The deployment can serve about"
        f" {rounded(capacity)} of this trace's requests a second."
    )
    falls_behind = backlog.wait_ms > backlog.allowed_ms or (not log.traffic.turns and log.traffic.rate_per_s > capacity)
    return Verdict(True, text, falls_behind, capacity)


def judge(scenario: Scenario, log: Log, capacity_of: Callable[[Scenario], float] = capacity_per_s) -> Verdict:
    """Paced traffic saturates above the capacity, a trace in any one stretch too, and other traffic when it queues."""
    traffic = scenario.traffic
    rate = log.traffic.rate_per_s if traffic.is_replay else traffic.rate_per_s
    waiting_share = log.full_ms / (log.prefill_ms + log.decode_ms)
    if math.inf in (rate, traffic.rate_per_s):
        return _judge_unpaced(scenario, waiting_share)
    if traffic.is_replay and (backlog := longest_backlog(scenario, log)).wait_ms > backlog.patience_ms:
        # The probe deals requests out evenly, and so misses the cache hits that the replay had by chance.
        probed = 0.0 if traffic.turns else capacity_of(scenario)
        return _overloaded(log, backlog, max(probed, len(log.traffic) / duration_s(log)))
    if traffic.turns:
        served = min(len(log.traffic) / duration_s(log), rate)
        return session_verdict(rate, served if session_strain(scenario) > 1 else None)
    is_busy = log.mean_running > _BUSY_SHARE * _most_running(scenario)
    is_near = is_busy or waiting_share >= _WAITING_SHARE or backlog_grows(log)
    return rate_verdict(rate, capacity_of(scenario) if is_near else None, traffic.clients)
