"""The cache size that an engine logged at start-up, kept as a correction to opcost's own figure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opcost.estimate.forward.deployment import Deployment

SECTION = "cache_calibrations"


def cache_key(deployment: Deployment) -> str:
    """What decides the memory in use before the cache. The model counts by its size, since a path may name it."""
    layout = deployment.layout
    model = f"{deployment.architecture.parameters():.0f} parameters in {deployment.formats.weights}"
    ways = f"tp {layout.tp} pp {layout.pp} ep {layout.ep} attention_dp {layout.attention_dp}"
    return f"{deployment.gpu.name}/{deployment.source.engine}/{model}/{ways}"


def with_logged_cache(deployment: Deployment, sections: Mapping[str, Any]) -> Deployment:
    """A correction in bytes still holds under another memory fraction or cache dtype, which a token count would not."""
    if SECTION not in sections:
        return deployment
    stored = sections[SECTION].get(cache_key(deployment))
    if stored is None:
        return deployment
    notes = (*deployment.notes, "the cache's size is corrected by your engine's start-up log.")
    return replace(deployment, pool_correction_bytes=stored["pool_correction_bytes"], notes=notes)
