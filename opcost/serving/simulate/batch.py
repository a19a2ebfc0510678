"""The sequences that decode together, kept so that no step has to visit them.

Every sequence gains the same tokens in a step. So its length is a fixed offset plus the batch's clock, and the
batch's tokens and cache blocks follow from a few sums. Heaps give the clock at which the next one ends, or outgrows
the sliding window.
"""

from __future__ import annotations

from heapq import heappop, heappush

from opcost.serving.simulate.request import Request

# The clock is exact in thousandths of a token, since speculation gains a fraction more than a whole token a step.
_TICKS_PER_TOKEN = 1000


class GrowingLengths:
    """Lengths that all grow with one clock."""

    __slots__ = ("_block_tokens", "_phases", "_whole_blocks", "count", "offsets")

    def __init__(self, block_tokens: int) -> None:
        self.count = 0
        self.offsets = 0
        self._block_tokens = block_tokens
        self._whole_blocks = 0
        self._phases = [0] * block_tokens  # how many lengths stand at each place within a block

    def change(self, offset: int, by: int) -> None:
        """Add a length (`by` 1) or remove one (-1)."""
        blocks, phase = divmod(offset + self._block_tokens - 1, self._block_tokens)
        self.count += by
        self.offsets += by * offset
        self._whole_blocks += by * blocks
        self._phases[phase] += by

    def blocks(self, clock: int) -> int:
        """The sum of ceil(length / block)."""
        blocks, phase = divmod(clock, self._block_tokens)
        return self._whole_blocks + self.count * blocks + sum(self._phases[self._block_tokens - phase :])


class DecodeBatch:
    def __init__(self, block_tokens: int, window: int, accepted_length: float) -> None:
        self.requests: dict[int, Request] = {}  # oldest first
        self.lengths = GrowingLengths(block_tokens)
        self.within_window = GrowingLengths(block_tokens)
        self.clock = 0
        self._window = window
        self._ticks = 0
        self._ticks_per_step = round(accepted_length * _TICKS_PER_TOKEN)
        self.tokens_per_step = self._ticks_per_step / _TICKS_PER_TOKEN
        self._ending: list[tuple[int, int]] = []  # (clock, request); entries of those that left stay until they are due
        self._outgrowing: list[tuple[int, int]] = []
        self._end_clocks = 0
        self._longest: int | None = None  # an offset, or unknown

    def add(self, request: Request) -> None:
        length = request.prompt_len + request.generated
        request.offset = length - self.clock
        self.requests[request.index] = request
        self.lengths.change(request.offset, 1)
        if self._longest is not None and request.offset > self._longest:
            self._longest = request.offset
        end_clock = request.prompt_len + request.output_len - request.offset
        self._end_clocks += end_clock
        heappush(self._ending, (end_clock, request.index))
        request.within_window = length < self._window
        if request.within_window:
            self.within_window.change(request.offset, 1)
            heappush(self._outgrowing, (self._window - request.offset, request.index))

    def remove(self, request: Request) -> None:
        del self.requests[request.index]
        request.generated = min(request.offset + self.clock - request.prompt_len, request.output_len)
        self.lengths.change(request.offset, -1)
        if request.offset == self._longest:
            self._longest = None
        self._end_clocks -= request.prompt_len + request.output_len - request.offset
        if request.within_window:
            self.within_window.change(request.offset, -1)

    def clock_after(self, steps: int) -> int:
        return (self._ticks + steps * self._ticks_per_step) // _TICKS_PER_TOKEN

    def steps_to_next_event(self) -> int:
        due = self._ending[0][0]
        if self._outgrowing and self._outgrowing[0][0] < due:
            due = self._outgrowing[0][0]
        return -((self._ticks - due * _TICKS_PER_TOKEN) // self._ticks_per_step)

    def advance(self, steps: int) -> list[Request]:
        """Run some steps. Remove and return the requests that end with the last."""
        self._ticks += steps * self._ticks_per_step
        self.clock = clock = self._ticks // _TICKS_PER_TOKEN
        while self._outgrowing and self._outgrowing[0][0] <= clock:
            request = self.requests.get(heappop(self._outgrowing)[1])
            if request and request.within_window and request.offset + clock >= self._window:
                request.within_window = False
                self.within_window.change(request.offset, -1)
        ended = []
        while self._ending and self._ending[0][0] <= clock:
            request = self.requests.get(heappop(self._ending)[1])
            if request and request.offset + clock >= request.prompt_len + request.output_len:
                self.remove(request)
                ended.append(request)
        return ended

    def generated(self, request: Request) -> int:
        return request.offset + self.clock - request.prompt_len

    def tokens_to_come(self) -> int:
        return self._end_clocks - self.lengths.count * self.clock

    def mean_length(self) -> float:
        return self.lengths.offsets / self.lengths.count + self._ticks / _TICKS_PER_TOKEN

    def excess_length(self) -> float:
        """The longest over the mean. It stays the same while they all grow."""
        if self._longest is None:
            self._longest = max(request.offset for request in self.requests.values())
        return self._longest - self.lengths.offsets / self.lengths.count

    def mean_windowed_length(self) -> float:
        """The mean of min(length, window)."""
        young = self.within_window
        young_tokens = young.offsets + young.count * self._ticks / _TICKS_PER_TOKEN
        return (young_tokens + (self.lengths.count - young.count) * self._window) / self.lengths.count
