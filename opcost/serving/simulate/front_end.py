"""The time that a request spends in the server's front end."""

import numpy as np

from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.step.costs import EngineCosts


def front_end_ms(costs: EngineCosts, input_len: Ints, seed: int) -> Floats:
    """Tokenizing, and a turn in an event loop that also streams every other request's output."""
    luck = np.random.default_rng(seed).exponential(size=len(input_len))
    waits = 1 - costs.random_wait_share + costs.random_wait_share * luck
    return np.asarray(costs.front_end_share * costs.request_ms * waits + costs.tokenize_ms_per_token * input_len)
