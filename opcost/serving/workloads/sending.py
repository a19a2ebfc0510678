"""When requests are sent: some from the start, and others only once an earlier one has ended."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from heapq import heappop, heappush

from opcost.serving.workloads.traffic import Traffic


class Workload(ABC):
    """One run's clients. Requests are named by their row in the traffic."""

    def __init__(self, traffic: Traffic) -> None:
        self._due_ms: list[float] = [*traffic.arrival_ms.tolist(), math.inf]
        self._sent = 0

    @abstractmethod
    def next_send_ms(self) -> float:
        """Infinite while no request is ready."""

    def send(self) -> int:
        """The request that is sent at that time."""
        self._sent += 1
        return self._sent - 1

    @abstractmethod
    def follow_up(self, request: int, ended_ms: float) -> None:
        """A request has ended, which may make another ready."""


class OpenLoop(Workload):
    """A rate or a trace. Each request is sent when it is due, whatever became of the others."""

    def next_send_ms(self) -> float:
        return self._due_ms[self._sent]

    def follow_up(self, request: int, ended_ms: float) -> None:
        pass


class ClosedLoop(Workload):
    """A request that is due waits for a client whose last one has ended."""

    def __init__(self, traffic: Traffic, clients: int) -> None:
        super().__init__(traffic)
        self._free_at_ms = [0.0] * min(clients, len(traffic))

    def next_send_ms(self) -> float:
        return max(self._due_ms[self._sent], self._free_at_ms[0]) if self._free_at_ms else math.inf

    def send(self) -> int:
        heappop(self._free_at_ms)
        return super().send()

    def follow_up(self, request: int, ended_ms: float) -> None:
        heappush(self._free_at_ms, ended_ms)


def workload_of(traffic: Traffic) -> Workload:
    return ClosedLoop(traffic, traffic.clients) if traffic.clients else OpenLoop(traffic)
