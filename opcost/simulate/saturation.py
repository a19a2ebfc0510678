"""Whether the load is more than the deployment can serve."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from opcost.simulate.log import Log
from opcost.simulate.metrics import duration_s
from opcost.simulate.request import Prefix
from opcost.simulate.scenario import Scenario
from opcost.simulate.traffic import Traffic

# The capacity is measured on this many times the requests that run at once, so that the last few weigh little.
_PROBE_ROUNDS = 12
_PROBE_REQUESTS = (1000, 30_000)
_WAITING_SHARE = 0.1


@dataclass(frozen=True)
class Verdict:
    saturated: bool
    text: str


def capacity_per_s(scenario: Scenario) -> float:
    """The rate at which these requests are served when there is always one waiting."""
    traffic = scenario.traffic
    cluster = scenario.cluster
    copies = 1
    if not cluster.prefill_workers and not traffic.clients:
        copies = cluster.replicas  # one replica speaks for all
        cluster = replace(cluster, replicas=1)
    limits = cluster.worker.limits
    mean_bytes = limits.cache.sequence_bytes(int(np.mean(traffic.input_len + traffic.output_len / 2)))
    schedulers = cluster.replicas * cluster.worker.attention_groups * cluster.worker.micro_batches
    running = min(schedulers * min(limits.max_seqs, limits.cache.pool_bytes / mean_bytes), traffic.clients or math.inf)
    count = int(np.clip(_PROBE_ROUNDS * running, *_PROBE_REQUESTS))
    probe = traffic.take(np.arange(count) % len(traffic))
    if probe.prefixes and not scenario.case.prefix_len:
        probe = replace(probe, prefixes=[_in_round(probe, row, len(traffic)) for row in range(count)])
    probe = replace(probe, arrival_ms=np.zeros(count))
    return copies * count / duration_s(replace(scenario, cluster=cluster, traffic=probe).run())


def _in_round(probe: Traffic, row: int, round_length: int) -> Prefix:
    """A trace that is played again must not find its own earlier prompts in the cache."""
    return tuple((key + (row // round_length << 40), tokens) for key, tokens in probe.prefixes[row])


def _backlog_grows(scenario: Scenario, log: Log) -> bool:
    """Whether more are unfinished at the last arrival than halfway, by more than chance."""
    due_ms = scenario.traffic.arrival_ms
    finished_ms = np.asarray(log.finished_ms)
    halfway, last = (int(np.sum((due_ms <= ms) & (finished_ms > ms))) for ms in (due_ms[-1] / 2, due_ms[-1]))
    return last - halfway > max(math.sqrt(halfway), 0.002 * len(due_ms))


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def judge(scenario: Scenario, log: Log) -> Verdict:
    """Paced traffic saturates when its rate is above the capacity. Other traffic does when it waits for room."""
    rate = scenario.traffic.rate_per_s
    waiting_share = log.full_ms / (log.prefill_ms + log.decode_ms)
    if rate == math.inf:
        first_step_tokens = scenario.engine.rules.token_budget * scenario.case.replicas * scenario.case.attention_dp
        if not scenario.traffic.clients and scenario.traffic.input_len[:-1].sum() > first_step_tokens:
            return Verdict(True, "Saturated: all requests are sent at once, so TTFT is mostly the wait in the queue.")
        if waiting_share > _WAITING_SHARE:
            return Verdict(
                True,
                "Saturated: the engine cannot run all these requests at once, so they queue for cache or a slot"
                f" {waiting_share:.0%} of the time, and TTFT is mostly that wait.",
            )
        return Verdict(False, "The engine has room for all the requests that are in flight.")
    if not _backlog_grows(scenario, log) and waiting_share < _WAITING_SHARE:
        return Verdict(False, f"The deployment keeps up with {_rounded(rate)} requests/s.")
    capacity = capacity_per_s(scenario)
    if rate > capacity:
        within = f" with {scenario.traffic.clients:,} in flight" if scenario.traffic.clients else ""
        return Verdict(
            True,
            f"Saturated: {_rounded(rate)} requests/s is more than this deployment can serve{within}, which is about"
            f" {_rounded(capacity)}. The backlog grows for as long as the load lasts, so a longer run is slower still.",
        )
    return Verdict(
        False, f"The deployment keeps up with {_rounded(rate)} requests/s; it can serve about {_rounded(capacity)}."
    )
