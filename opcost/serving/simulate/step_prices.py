"""Step times as a worker needs them: one mixed step, or a whole run of decode steps as a straight line."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence

from opcost.serving.simulate.batch import DecodeBatch
from opcost.serving.simulate.speculation import Drafter
from opcost.serving.step.table import Chunk, StepTable

# Between these lengths a decode step's time is taken as linear. At eight to an octave that is within 0.1%.
_KNOTS = [0.0, *(2 ** (eighths / 8) for eighths in range(32, 8 * 26))]

# A step's time now, what each further step adds, and for how many steps that holds.
Line = tuple[float, float, float]


class _Polyline:
    """A function of (batch, length), linear in length between knots. Each piece is worked out on first use."""

    def __init__(self, time_ms: Callable[[int, float], float]) -> None:
        self._time_ms = time_ms
        self._pieces: dict[tuple[int, int], tuple[float, float]] = {}

    def line(self, batch: int, length: float, growth: float) -> Line:
        """`growth` is what the length gains in a step."""
        knot = bisect_right(_KNOTS, length)
        piece = self._pieces.get((batch, knot))
        if piece is None:
            start = max(_KNOTS[knot - 1], 1.0)
            start_ms = self._time_ms(batch, start)
            slope = (self._time_ms(batch, _KNOTS[knot]) - start_ms) / (_KNOTS[knot] - start)
            piece = self._pieces[batch, knot] = (start_ms - slope * start, slope)
        intercept_ms, slope = piece
        steps = (_KNOTS[knot] - length) // growth + 1 if growth else float("inf")
        return intercept_ms + slope * length, slope * growth, steps


class StepPrices:
    def __init__(self, table: StepTable, drafter: Drafter | None = None) -> None:
        self.table = table
        self._drafter = drafter
        self._width = 1 + drafter.tokens if drafter else 1
        self._decode = _Polyline(lambda batch, length: self._step_ms((), batch, length))
        self._windowed = _Polyline(table.window_ms)

    def mixed_ms(self, chunks: Sequence[Chunk], decodes: int, batch: DecodeBatch) -> float:
        if not decodes:
            return self._step_ms(chunks, 0, 0.0)
        length = batch.mean_length()
        step_ms = self._step_ms(chunks, decodes, length)
        if self.table.side_by_side:
            step_ms += self.table.straggler_ms(decodes, batch.excess_length())
        if self.table.window:
            step_ms += self.table.window_ms(decodes, batch.mean_windowed_length())
            step_ms -= self.table.window_ms(decodes, length)
        return step_ms

    def decode_line(self, decodes: int, batch: DecodeBatch) -> Line:
        length = batch.mean_length()
        line = self._decode.line(decodes, length, batch.tokens_per_step)
        if self.table.side_by_side:
            line = line[0] + self.table.straggler_ms(decodes, batch.excess_length()), line[1], line[2]
        if not self.table.window:
            return line
        # Take out the windowed layers at the mean length, and put them back at the mean of what they really read.
        step_ms, slope_ms, steps = line
        assumed_ms, assumed_slope_ms, _ = self._windowed.line(decodes, length, batch.tokens_per_step)
        growth = batch.tokens_per_step * batch.within_window.count / decodes
        real_ms, real_slope_ms, real_steps = self._windowed.line(decodes, batch.mean_windowed_length(), growth)
        return step_ms - assumed_ms + real_ms, slope_ms - assumed_slope_ms + real_slope_ms, min(steps, real_steps)

    def _step_ms(self, chunks: Sequence[Chunk], decodes: int, length: float) -> float:
        step_ms = self.table.step_ms(chunks, decodes, length, self._width)
        if self._drafter:
            step_ms += self._drafter.step_ms(chunks, decodes, length)
        return step_ms


class PipelinedPrices(StepPrices):
    """For a scheduler whose step is all the batches in a pipeline: one that decodes, and others with prompts."""

    def __init__(self, table: StepTable, stages: int, token_budget: int) -> None:
        super().__init__(table)
        self._stages = stages
        self._token_budget = token_budget

    def mixed_ms(self, chunks: Sequence[Chunk], decodes: int, batch: DecodeBatch) -> float:
        """Each further batch ends one stage's time after the first, unless a backlog keeps the pipeline full."""
        tokens = decodes + sum(new for new, _ in chunks)
        batches = -(-tokens // self._token_budget)
        if batches == 1:
            return super().mixed_ms(chunks, decodes, batch)
        # An average batch has a share of each chunk, with about half of the rest before it.
        shares = [(-(-new // batches), cached + (new - new // batches) // 2) for new, cached in chunks]
        is_full = tokens == self._stages * self._token_budget
        return super().mixed_ms(shares, decodes, batch) * (1 if is_full else 1 + (batches - 1) / self._stages)
