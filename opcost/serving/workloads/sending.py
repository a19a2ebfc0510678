"""When requests are sent: some from the start, and others only once an earlier one has ended."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from heapq import heappop, heappush

from opcost.serving.workloads.traffic import Traffic
from opcost.serving.workloads.turns import Turns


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


class Sessions(Workload):
    """A turn is sent after the answers that it waits for, and a pause. A client keeps its session to the end."""

    def __init__(self, traffic: Traffic, turns: Turns, clients: int | None) -> None:
        super().__init__(traffic)
        self._session: list[int] = turns.session.tolist()
        self._think_ms: list[float] = turns.think_ms.tolist()
        self._awaited = [len(rows) for rows in turns.waits_for]
        self._answered_ms = [0.0] * len(traffic)
        self._unfinished = Counter(self._session)
        self._followers: dict[int, list[int]] = {}
        openers: dict[int, list[int]] = {}
        for row, earlier in enumerate(turns.waits_for):
            for each in earlier:
                self._followers.setdefault(each, []).append(row)
            if not earlier:
                openers.setdefault(self._session[row], []).append(row)
        self._unopened = deque(openers.values())
        self._ready: list[tuple[float, int]] = []
        for _ in range(min(clients or len(openers), len(openers))):
            self._open(0.0)

    def _open(self, now_ms: float) -> None:
        for row in self._unopened.popleft():
            heappush(self._ready, (max(self._due_ms[row], now_ms + self._think_ms[row]), row))

    def next_send_ms(self) -> float:
        return self._ready[0][0] if self._ready else math.inf

    def send(self) -> int:
        return heappop(self._ready)[1]

    def follow_up(self, request: int, ended_ms: float) -> None:
        for row in self._followers.pop(request, ()):
            self._awaited[row] -= 1
            self._answered_ms[row] = answered_ms = max(self._answered_ms[row], ended_ms)
            if not self._awaited[row]:
                think_ms = self._think_ms[row]
                send_ms = max(answered_ms, self._due_ms[row]) if math.isnan(think_ms) else answered_ms + think_ms
                heappush(self._ready, (send_ms, row))
        if self._unopened:
            self._unfinished[self._session[request]] -= 1
            if not self._unfinished[self._session[request]]:
                self._open(ended_ms)


def workload_of(traffic: Traffic) -> Workload:
    if traffic.turns:
        # In a window on sessions that go on, each client's next session waits for its last one like a turn.
        return Sessions(traffic, traffic.turns, None if traffic.usual_session else traffic.clients)
    return ClosedLoop(traffic, traffic.clients) if traffic.clients else OpenLoop(traffic)
