"""What the pipeline learns about the simulator from measured runs. An export stores it as its `simulator` section."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.step.costs import EngineCosts

SECTION = "simulator"
LogRange = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class SimulatorProfile:
    """Ranges are the 5% and 95% points of log(measured / predicted) that an error in step times does not explain."""

    # The closed form's time per request also stands for waits that the simulator plays out. This share is left.
    front_end_share: float = 0.5
    # How much of that is a wait of random length, which makes the tail of TTFT at light load.
    random_share: float = 0.5
    ttft_range: LogRange = (-0.2, 0.3)
    ttft_p99_range: LogRange = (-0.3, 0.7)
    # A real server stalls now and then, for a time that does not scale with TTFT. This is added to the 99th's high end.
    stall_ms: float = 100.0
    tpot_range: LogRange = (-0.05, 0.05)
    tpot_p99_range: LogRange = (-0.1, 0.15)
    # On every result of a saturated run. Those follow the machine's sustained speed, and machines differ.
    saturated_range: LogRange = (-0.1, 0.3)

    def front_end_ms(self, costs: EngineCosts, input_len: Ints, seed: int) -> Floats:
        """Tokenizing, and a turn in an event loop that also streams every other request's output."""
        luck = np.random.default_rng(seed).exponential(size=len(input_len))
        waits = 1 - self.random_share + self.random_share * luck
        return np.asarray(self.front_end_share * costs.request_ms * waits + costs.tokenize_ms_per_token * input_len)


def simulator_profile(sections: Mapping[str, Any]) -> SimulatorProfile:
    stored: dict[str, Any] = dict(sections.get(SECTION, {}))
    for name, value in stored.items():
        if isinstance(value, list):
            stored[name] = tuple(value)
    return SimulatorProfile(**stored)
