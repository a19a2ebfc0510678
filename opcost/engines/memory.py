"""Memory per GPU when serving: weights, activations, the engine's reserve, and what is left for the cache."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from opcost.architectures.cache_use import CacheFormat, CacheUse
from opcost.engines.interface import Given, MemoryLimits, free_bytes, stage_use
from opcost.engines.placement import Placement
from opcost.engines.rules import default_scheduler, engine_of
from opcost.engines.working_memory import activation_bytes
from opcost.features.ops.declaration import Floats

GB = 1e9


@dataclass(frozen=True, slots=True)
class Footprint:
    """Bytes on the fullest GPU. Arrays are over cases. A model that does not fit has a negative `cache_pool`."""

    weights: float
    activations: Floats
    reserve: Floats
    cache_pool: Floats


@lru_cache(maxsize=1024)
def weight_bytes(placement: Placement) -> float:
    return engine_of(placement).weight_bytes(placement)


def sequence_bytes(placement: Placement, tokens: Floats) -> Floats:
    """The least cache that a sequence needs, whatever the engine makes of it."""
    return stage_use(placement, CacheFormat(placement.formats.cache_element_bytes)).bytes_at(tokens)


def footprint(placement: Placement, step_tokens: Floats, sequences: Floats, fraction: Floats | None) -> Footprint:
    """Divide the fullest GPU's memory as the engine does. With no `fraction`, the cache gets all that is left."""
    weights = weight_bytes(placement)
    if fraction is None:
        activations = activation_bytes(placement, step_tokens, sequences)
        pool = free_bytes(placement, weights, activations)
    else:
        engine = engine_of(placement)
        limits = MemoryLimits(step_tokens=step_tokens, max_seqs=sequences, memory_fraction=fraction)
        activations = engine.activation_bytes(placement, limits)
        pool = engine.cache_pool_bytes(placement, limits, weights, activations) + placement.pool_correction_bytes
    return Footprint(weights, activations, placement.gpu.memory_bytes - weights - activations - pool, pool)


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheRoom:
    """What one attention group holds. Arrays are over cases, and bytes are on the fullest GPU."""

    footprint: Footprint
    sequence_bytes: Floats
    # Whole sequences of that length.
    sequences: Floats
    # The cache's size as the engine logs it.
    tokens: Floats


def cache_room(placement: Placement, limits: MemoryLimits, lengths: Floats) -> CacheRoom:
    """Divide memory as the engine does, then count the sequences of `lengths` tokens that its cache holds."""
    memory = footprint(placement, limits.step_tokens, limits.max_seqs, limits.memory_fraction)
    pools = engine_of(placement).pools(placement, limits, np.maximum(memory.cache_pool, 0), lengths)
    each_bytes = np.maximum(pools.use.bytes_at(lengths), 1)
    sequences = np.minimum(np.floor(pools.shared_bytes / each_bytes), pools.max_sequences)
    return CacheRoom(footprint=memory, sequence_bytes=each_bytes, sequences=sequences, tokens=pools.tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheLayout:
    """One started engine's cache: it holds `pool_bytes / sequence_bytes(tokens)` sequences, at most `max_sequences`."""

    pool_bytes: float
    # Layers that keep every token in this engine.
    full_bytes_per_token: float
    # (window, bytes per token)
    windows: tuple[tuple[int, float], ...]
    # Per running sequence.
    state_bytes: float
    max_sequences: int
    # As the engine logs it.
    tokens: int

    def sequence_bytes(self, tokens: float) -> float:
        return CacheUse(self.full_bytes_per_token, self.windows, self.state_bytes).sequence_bytes(tokens)


def limits_of(placement: Placement, given: Given, memory_fraction: float | None) -> MemoryLimits:
    """Of one case. None takes the engine's default."""
    defaults = default_scheduler(placement, given)
    return MemoryLimits(
        step_tokens=np.array([defaults.token_budget], dtype=float),
        max_seqs=np.array([defaults.max_seqs], dtype=float),
        memory_fraction=np.array([memory_fraction or defaults.memory_fraction]),
    )


def cache_layout(
    placement: Placement,
    token_budget: int | None = None,
    max_seqs: int | None = None,
    memory_fraction: float | None = None,
    mean_tokens: float | None = None,
) -> CacheLayout:
    """The cache on one attention group's fullest GPU. None takes the engine's default.

    A separate pool for windows holds more sequences if their `mean_tokens` do not fill the window.
    """
    lengths = np.array([mean_tokens or placement.architecture.max_positions], dtype=float)
    limits = limits_of(placement, Given(token_budget=token_budget, max_seqs=max_seqs), memory_fraction)
    memory = footprint(placement, limits.step_tokens, limits.max_seqs, limits.memory_fraction)
    pools = engine_of(placement).pools(placement, limits, np.maximum(memory.cache_pool, 0), lengths)
    return CacheLayout(
        pool_bytes=float(pools.shared_bytes[0]),
        full_bytes_per_token=pools.use.full_bytes_per_token,
        windows=pools.use.windows,
        state_bytes=pools.use.state_bytes,
        max_sequences=int(pools.max_sequences[0]),
        tokens=int(pools.tokens[0]),
    )
