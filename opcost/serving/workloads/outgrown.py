"""Sessions that grow too long to be served."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from opcost.serving.workloads.traffic import Traffic

_NAMED = 10


@dataclass(frozen=True)
class Outgrown:
    count: int = 0
    among: int = 0
    examples: str = ""

    @classmethod
    def of(cls, traffic: Traffic, is_too_long: NDArray[np.bool_]) -> Outgrown:
        turns = traffic.turns
        if turns is None or not is_too_long.any():
            return cls()
        sessions, firsts = np.unique(turns.session[is_too_long], return_index=True)
        named = zip(sessions[:_NAMED].tolist(), turns.number[is_too_long][firsts].tolist(), strict=False)
        examples = ", ".join(f"session {turns.name_of(session)} at turn {number + 1:,}" for session, number in named)
        return cls(len(sessions), len(np.unique(turns.session)), examples + ", and more" * (len(sessions) > _NAMED))

    def __str__(self) -> str:
        return f"{self.count:,} of {self.among:,} sessions outgrow the context: {self.examples}"
