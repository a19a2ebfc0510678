"""Requests that belong to sessions, and so wait for earlier answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from opcost.features.ops.declaration import Floats, Ints

# For an order among requests before any has run: a request's latency for each of its output tokens.
USUAL_MS_PER_TOKEN = 20.0


@dataclass(frozen=True, kw_only=True)
class Turns:
    """Arrays are by request."""

    session: Ints
    # Its place in the session, from 0.
    number: Ints
    # The requests that must end before it is sent. An agent may wait for several sub-agents.
    waits_for: Sequence[tuple[int, ...]]
    # The pause after that, or after a client has taken up the session. With NaN it is sent at its own arrival.
    think_ms: Floats
    # By session, where a file names them.
    names: Sequence[str] = ()

    @classmethod
    def in_order(cls, session: Ints, think_ms: Floats, names: Sequence[str] = ()) -> Turns:
        """Each request waits for the one before it in its session."""
        last: dict[int, int] = {}
        waits_for: list[tuple[int, ...]] = []
        number: list[int] = []
        for row, each in enumerate(session.tolist()):
            before = last.get(each)
            waits_for.append(() if before is None else (before,))
            number.append(0 if before is None else number[before] + 1)
            last[each] = row
        return cls(session=session, number=np.array(number), waits_for=waits_for, think_ms=think_ms, names=names)

    @cached_property
    def waits(self) -> NDArray[np.bool_]:
        return np.fromiter(map(bool, self.waits_for), dtype=bool, count=len(self.session))

    def take(self, rows: Ints) -> Turns:
        """Who waited for a request that is left out now waits for what that one did."""
        stand_ins: dict[int, tuple[int, ...]] = {row: (position,) for position, row in enumerate(rows.tolist())}
        return replace(
            self,
            session=self.session[rows],
            number=self.number[rows],
            waits_for=[self._kept(self.waits_for[row], stand_ins) for row in rows.tolist()],
            think_ms=self.think_ms[rows],
        )

    def _kept(self, rows: tuple[int, ...], stand_ins: dict[int, tuple[int, ...]]) -> tuple[int, ...]:
        if len(rows) == 1 and rows[0] in stand_ins:
            return stand_ins[rows[0]]
        unknown = [row for row in rows if row not in stand_ins]
        while unknown:
            earlier = self.waits_for[unknown[-1]]
            if missing := [row for row in earlier if row not in stand_ins]:
                unknown += missing
            else:
                stand_ins[unknown.pop()] = tuple({each for row in earlier for each in stand_ins[row]})
        return tuple({each for row in rows for each in stand_ins[row]})

    def opening_on_time(self) -> Turns:
        """Requests that wait for no other are sent at their arrival, with no pause."""
        return replace(self, think_ms=np.where(self.waits, self.think_ms, 0.0))

    def without_waits(self) -> Turns:
        return replace(self, waits_for=[()] * len(self.session), think_ms=np.zeros(len(self.session)))

    def name_of(self, session: int) -> str:
        return self.names[session] if self.names else str(session + 1)
