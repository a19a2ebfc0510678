"""How long a design takes for any number of requests, from one run that has settled."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from opcost.context import Context
from opcost.serving.simulate.metrics import duration_s
from opcost.serving.simulate.ongoing import prepare_ongoing
from opcost.serving.simulate.scenario import Scenario, prepare
from opcost.spec.cases import SimulationCase

# Between these shares of the run, the opening wave has passed and every DP attention rank still has a queue.
_SETTLED_PART = (0.15, 0.9)


def _highest_of(draws: int) -> float:
    """What to expect of the highest among standard normal draws, by Blom's formula."""
    return NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25))


@dataclass(frozen=True)
class Pace:
    """`case` is one replica that gets all its requests at once."""

    context: Context
    case: SimulationCase
    _short_runs_s: dict[tuple[int, int], float] = field(default_factory=dict)

    @cached_property
    def scenario(self) -> Scenario:
        return prepare_ongoing(self.context, self.case)

    @cached_property
    def rate_per_s(self) -> float:
        """The slope of a line through all starts, since equally long requests start in waves."""
        started_ms = np.sort(self.scenario.run().first_token_ms)
        first, last = (int(share * len(started_ms)) for share in _SETTLED_PART)
        return 1000 / float(np.polyfit(np.arange(first, last), started_ms[first:last], 1)[0])

    def _short_run_s(self, requests: int, replicas: int) -> float:
        if (requests, replicas) not in self._short_runs_s:
            case = replace(self.case, requests=requests, replicas=replicas)
            self._short_runs_s[requests, replicas] = duration_s(prepare(self.context, case).run())
        return self._short_runs_s[requests, replicas]

    @cached_property
    def _request_std_s(self) -> float:
        """How much a replica's time for one request varies with its lengths."""
        log = self.scenario.run()
        new_len, output_len = log.traffic.input_len - np.asarray(log.cached_tokens), log.traffic.output_len
        work = log.prefill_ms * new_len / new_len.sum() + log.decode_ms * output_len / output_len.sum()
        return float(work.std() / work.mean()) / self.rate_per_s

    @cached_property
    def _answer_tail_s(self) -> float:
        """Among e times as many answers, the longest is this much longer, if it runs alone and lengths are gamma."""
        traffic, engine = self.scenario.traffic, self.scenario.engine
        step_ms = engine.prices.table.step_ms((), 1, float(traffic.input_len.mean())) / engine.limits.accepted_length
        return float(traffic.output_len.var() / traffic.output_len.mean()) * step_ms / 1000

    def hours(self, requests: int, replicas: int) -> float:
        """A longer run has the same opening and the same end. A shorter one is simulated, on a part of the fleet."""
        share, simulated = math.ceil(requests / replicas), self.case.request_count
        part = max(min(replicas, simulated // share), 1)
        if share > simulated:
            seconds = duration_s(self.scenario.run()) + (share - simulated) / self.rate_per_s
        else:
            seconds = self._short_run_s(min(part * share, requests), part)
        # Each replica gets as many requests. The job ends with the one that got the most work, or the longest answer.
        seconds += (_highest_of(replicas) - _highest_of(part)) * self._request_std_s * math.sqrt(share)
        return (seconds + math.log(replicas / part) * self._answer_tail_s) / 3600

    def fewest_replicas(self, requests: int, deadline_h: float, counts: range) -> int:
        """Or the most, if even they are late."""
        position = bisect_left(counts[:-1], True, key=lambda replicas: self.hours(requests, replicas) <= deadline_h)
        return counts[position]
