"""Collectives that leave a node. No table measures them, so they are worked out from link speeds."""

from __future__ import annotations

import math

from opcost.features.ops.collectives import sent_share
from opcost.features.ops.declaration import Floats
from opcost.hardware.gpus import Gpu

# The share of the network cards' line rate that a collective reaches, and the time that a node adds to a ring.
NETWORK_EFFICIENCY = 0.5
_NODE_HOP_MS = 0.012


def members_per_node(gpu: Gpu, members: int, stride: int = 1) -> int:
    """How many of a group's GPUs share a node, when its ranks lie `stride` apart. An NVLink rack is one node."""
    if gpu.linked_gpus > gpu.gpus_per_node or members * stride <= gpu.gpus_per_node:
        return members
    return max(1, int(gpu.gpus_per_node) // stride)


def across_nodes_ms(gpu: Gpu, collective: str, buffer_bytes: Floats, members: int, per_node: int) -> Floats:
    """Each member on a node brings its own network card."""
    line_rate = min(gpu.inter_node_gb_s * per_node, gpu.intra_node_gb_s) * 1e6
    nodes = math.ceil(members / per_node)
    hops = (2 if collective == "all_reduce" else 1) * math.log2(2 * nodes)
    sent_bytes: Floats = buffer_bytes * sent_share(collective, members)
    return _NODE_HOP_MS * hops + sent_bytes / (line_rate * NETWORK_EFFICIENCY)
