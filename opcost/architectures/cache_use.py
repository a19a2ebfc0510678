"""The cache that one sequence holds, as a function of its length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from opcost.features.ops.declaration import Floats


@dataclass(frozen=True, slots=True)
class CacheFormat:
    """How an engine stores the cache."""

    element_bytes: float
    # Whether a recurrent state has 16 bits unless the checkpoint asks for 32.
    narrow_state: bool = False
    # Whether sparse attention's fp8 entries keep scales and a 16-bit rotary part, as FlashMLA's do.
    packed_latent: bool = False


@dataclass(frozen=True, slots=True)
class CacheUse:
    """Bytes on one GPU."""

    # Layers that keep every token.
    full_bytes_per_token: float = 0
    # Layers that keep their last tokens: (window, bytes per token).
    windows: tuple[tuple[int, float], ...] = ()
    # Layers whose state has one size at any length.
    state_bytes: float = 0

    @property
    def window_bytes_per_token(self) -> float:
        return sum(token_bytes for _, token_bytes in self.windows)

    def times(self, factor: float) -> CacheUse:
        windows = tuple((window, factor * token_bytes) for window, token_bytes in self.windows)
        return CacheUse(factor * self.full_bytes_per_token, windows, factor * self.state_bytes)

    def sequence_bytes(self, tokens: float) -> float:
        in_windows = sum(min(tokens, window) * token_bytes for window, token_bytes in self.windows)
        return self.full_bytes_per_token * tokens + in_windows + self.state_bytes

    def bytes_at(self, lengths: Floats) -> Floats:
        """`sequence_bytes` for an array of lengths."""
        total = self.full_bytes_per_token * lengths + self.state_bytes
        for window, token_bytes in self.windows:
            total += np.minimum(lengths, window) * token_bytes
        return total


def total_use(uses: Iterable[CacheUse]) -> CacheUse:
    full_bytes = 0.0
    state_bytes = 0.0
    by_window: dict[int, float] = defaultdict(float)
    for use in uses:
        full_bytes += use.full_bytes_per_token
        state_bytes += use.state_bytes
        for window, token_bytes in use.windows:
            by_window[window] += token_bytes
    return CacheUse(full_bytes, tuple(sorted(by_window.items())), state_bytes)
