"""How long a design takes for any number of requests, from one run that has settled."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from opcost.context import Context
from opcost.serving.simulate.metrics import duration_s
from opcost.serving.simulate.ongoing import prepare_ongoing
from opcost.serving.simulate.scenario import Scenario, prepare
from opcost.spec.cases import SimulationCase

# Between these shares of the run, the opening wave has passed and every DP attention rank still has a queue.
_SETTLED_PART = (0.15, 0.9)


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

    def hours(self, requests: int, replicas: int) -> float:
        """A longer run has the same opening and the same end. A shorter one is simulated, on a part of the fleet."""
        share, simulated = math.ceil(requests / replicas), self.case.request_count
        if share > simulated:
            return (duration_s(self.scenario.run()) + (share - simulated) / self.rate_per_s) / 3600
        part = min(replicas, simulated // share)
        return self._short_run_s(min(part * share, requests), part) / 3600

    def fewest_replicas(self, requests: int, deadline_h: float, counts: range) -> int:
        """Or the most, if even they are late."""
        position = bisect_left(counts[:-1], True, key=lambda replicas: self.hours(requests, replicas) <= deadline_h)
        return counts[position]
