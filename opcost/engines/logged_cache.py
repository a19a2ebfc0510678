"""The cache size that an engine logged at start-up, kept as a correction to opcost's own figure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opcost.engines.placement import Placement

SECTION = "cache_calibrations"


def cache_key(placement: Placement) -> str:
    """What decides the memory in use before the cache. The model counts by its size, since a path may name it."""
    layout = placement.layout
    model = f"{placement.architecture.parameters():.0f} parameters in {placement.formats.weights}"
    ways = f"tp {layout.tp} pp {layout.pp} ep {layout.ep} attention_dp {layout.attention_dp}"
    return f"{placement.gpu.name}/{placement.runtime.engine}/{model}/{ways}"


def with_logged_cache(placement: Placement, sections: Mapping[str, Any]) -> Placement:
    """A correction in bytes still holds under another memory fraction or cache dtype, which a token count would not."""
    if SECTION not in sections:
        return placement
    stored = sections[SECTION].get(cache_key(placement))
    if stored is None:
        return placement
    notes = (*placement.notes, "the KV cache's size is corrected by your engine's start-up log.")
    return replace(placement, pool_correction_bytes=stored["pool_correction_bytes"], notes=notes)
