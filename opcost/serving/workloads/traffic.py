"""The requests that a simulation serves: when each is due, its lengths, and what its prompt shares with others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opcost.features.ops.declaration import Floats, Ints

# The leading parts of a prompt that other prompts may share: (key, tokens). Equal keys mean equal text up to there.
Prefix = tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Arrays are by request, in order of arrival."""

    arrival_ms: Floats
    input_len: Ints
    output_len: Ints
    prefixes: Sequence[Prefix] = ()  # empty when no prompt shares anything
    # What the server's front end adds to each request, if anything.
    front_end_ms: Floats | None = None
    # The most requests in flight. One that is due waits in the client, and its clock starts when it is sent.
    clients: int | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.arrival_ms)

    @property
    def rate_per_s(self) -> float:
        """Infinite when all are due at once."""
        return 1000 * len(self) / float(self.arrival_ms[-1]) if self.arrival_ms[-1] > 0 else math.inf

    def take(self, rows: Ints) -> Traffic:
        return replace(
            self,
            arrival_ms=self.arrival_ms[rows],
            input_len=self.input_len[rows],
            output_len=self.output_len[rows],
            prefixes=[self.prefixes[row] for row in rows.tolist()] if self.prefixes else (),
            front_end_ms=None if self.front_end_ms is None else self.front_end_ms[rows],
        )

    def stretch(self, rows: range) -> Traffic:
        """These requests, from time 0."""
        if len(rows) == len(self):
            return self
        taken = self.take(np.arange(rows.start, rows.stop, rows.step))
        return replace(taken, arrival_ms=taken.arrival_ms - taken.arrival_ms[0])

    def in_blocks_of(self, block_tokens: int) -> Traffic:
        """Only whole blocks are shared."""
        rounded = {prefix: _whole_blocks(prefix, block_tokens) for prefix in set(self.prefixes)}
        return replace(self, prefixes=[rounded[prefix] for prefix in self.prefixes])


def heaviest_rows(weights: Floats, count: int) -> range:
    """The `count` consecutive requests that weigh the most together."""
    sums = np.concatenate([[0.0], np.cumsum(np.nan_to_num(weights))])
    count = min(count, len(weights))
    start = int(np.argmax(sums[count:] - sums[:-count]))
    return range(start, start + count)


def _whole_blocks(prefix: Prefix, block_tokens: int) -> Prefix:
    if not prefix:
        return prefix
    key, tokens = prefix[-1]
    tokens -= tokens % block_tokens
    return (*prefix[:-1], (key, tokens)) if tokens else prefix[:-1]
