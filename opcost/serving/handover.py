"""A prompt's cache on its way from a prefill worker to a decode worker."""

from __future__ import annotations

from math import inf

from opcost.hardware.gpus import Gpu
from opcost.serving.forward.network import NETWORK_EFFICIENCY

# The router's and the workers' messages, whatever the cache's size.
HANDOVER_MS = 5.0
_FASTEST_CARD_BYTES_PER_MS = 100e6


def transfer_bytes_per_ms(prefill: Gpu, decode: Gpu) -> float:
    """Each GPU receives its own part of the cache, over NVLink inside a rack and otherwise over its network card."""
    slowest = min(prefill.link_bytes_per_ms(inf), decode.link_bytes_per_ms(inf))
    return (slowest if prefill == decode else min(slowest, _FASTEST_CARD_BYTES_PER_MS)) * NETWORK_EFFICIENCY
