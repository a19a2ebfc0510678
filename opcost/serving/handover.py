"""A prompt's cache on its way from a prefill worker to a decode worker."""

from __future__ import annotations

from math import inf

from opcost.hardware.gpus import Gpu
from opcost.serving.forward.network import NETWORK_EFFICIENCY

# The router's and the workers' messages, whatever the cache's size.
HANDOVER_MS = 5.0


def transfer_bytes_per_ms(gpu: Gpu) -> float:
    """Each GPU receives its own part of the cache, over NVLink inside a rack and otherwise over its network card."""
    return gpu.link_bytes_per_ms(inf) * NETWORK_EFFICIENCY
