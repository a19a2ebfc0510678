"""What a deployment's measured steps showed beyond our own times, kept as a factor by the size of the step."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, log

# CUDA graphs end at powers of two, so each has a knot on both sides.
TOKEN_KNOTS = sorted(
    {round(2**power * each) + more for power in range(17) for each, more in ((1, 0), (1, 1), (1.5, 0))}
)
KV_KNOTS = [4**power for power in range(14)]
_LOG_TOKENS, _LOG_KV = ([log(knot) for knot in knots] for knots in (TOKEN_KNOTS, KV_KNOTS))


def _between(log_knots: list[float], value: float) -> tuple[int, float]:
    position = min(log(max(value, 1)), log_knots[-1])
    below = bisect_right(log_knots, position, 1, len(log_knots) - 1) - 1
    return below, (position - log_knots[below]) / (log_knots[below + 1] - log_knots[below])


@dataclass(frozen=True, kw_only=True, eq=False)
class StepCorrection:
    """Log factors by the step's tokens, then by the tokens that it reads from the KV cache."""

    decode: Sequence[Sequence[float]]
    with_prompts: Sequence[Sequence[float]]
    # The log half-width of the error that is left. It is 0 unless both kinds of step were measured often enough.
    log_width: float

    def factor(self, prompt_tokens: float, decoding: float, kv_tokens: float) -> float:
        grid = self.with_prompts if prompt_tokens else self.decode
        row, down = _between(_LOG_TOKENS, prompt_tokens + decoding)
        column, right = _between(_LOG_KV, kv_tokens)
        upper, lower = (line[column] + right * (line[column + 1] - line[column]) for line in grid[row : row + 2])
        return exp(upper + down * (lower - upper))
