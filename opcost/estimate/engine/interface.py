"""What every engine states about itself: its default limits, and how it divides a GPU's memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opcost.architectures.cache_use import CacheUse
from opcost.estimate.forward.deployment import Deployment
from opcost.features.ops.declaration import Floats

MIB = 2**20
GIB = 2**30
NO_SEQUENCE_LIMIT = 2**31


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheduler:
    """Limits of one attention group. `max_seqs` covers all stages of a pipeline together."""

    token_budget: int
    max_seqs: int
    memory_fraction: float
    # The cache is handed out in blocks of this many tokens.
    block_tokens: int
    # When the cache runs short: drop the newest request and redo it, retract the shortest, or never get there.
    policy: Literal["recompute", "retract", "reserve"]
    # Decode batches are padded up to one of these sorted sizes. Larger ones run without a CUDA graph.
    graph_sizes: tuple[int, ...]
    prefix_cache: bool = True
    # A second limit on the prompt tokens of a step, checked between requests.
    max_prefill_tokens: int | None = None
    chunks_prompts: bool = True
    # Whether running sequences decode in the steps that process prompts.
    mixes_steps: bool = True
    # Steps with prompts run from a CUDA graph up to this many tokens.
    graph_prefill_tokens: int = 0
    # Whether the host prepares the next step while the GPU runs this one.
    overlaps_host: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What an engine is started with, as arrays over cases."""

    step_tokens: Floats
    max_seqs: Floats
    memory_fraction: Floats


@dataclass(frozen=True, slots=True, kw_only=True)
class Pools:
    """An engine's cache memory as one pool that sequences draw on. Arrays are over cases."""

    use: CacheUse
    shared_bytes: Floats
    # The limit that a fixed number of state slots sets.
    max_sequences: Floats
    # The cache's size in tokens, as the start-up log gives it.
    tokens: Floats


class Engine(ABC):
    @abstractmethod
    def scheduler(self, deployment: Deployment, max_seqs: int | None) -> Scheduler:
        """The defaults. A given `max_seqs` replaces the default one, and may change the graphs."""

    @abstractmethod
    def cache_pool_bytes(self, deployment: Deployment, limits: Limits, weight_bytes: float, free: Floats) -> Floats:
        """The memory that the engine gives to the cache. Each applies its memory fraction to something else."""

    def pools(self, deployment: Deployment, limits: Limits, pool_bytes: Floats) -> Pools:
        """How the engine lays that memory out."""
        use = deployment.architecture.cache(deployment.formats.cache_element_bytes, deployment.layout.tp)
        return single_pool(use.times(deployment.stage_share), pool_bytes)


def single_pool(use: CacheUse, pool_bytes: Floats) -> Pools:
    token_bytes = use.full_bytes_per_token + use.window_bytes_per_token
    return Pools(
        use=use,
        shared_bytes=pool_bytes,
        max_sequences=np.full_like(pool_bytes, NO_SEQUENCE_LIMIT),
        tokens=np.floor(pool_bytes / max(token_bytes, 1)),
    )


def sizes_up_to(top: int, sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(size for size in sizes if size <= top)
