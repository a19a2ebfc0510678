"""One expert layer's dispatch of a GPU's tokens to their experts, and the combination of what comes back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.collectives import TYPICAL_LINK_EFFICIENCY
from opcost.features.ops.declaration import LAUNCH_MS, Floats, Op, Shape, Terms, Work, memory_ms
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd

LOW_LATENCY = "deepep_low_latency"
HIGH_THROUGHPUT = "deepep_high_throughput"
NVLINK = "nvlink"
# Those that the high-throughput kernels take by default.
DEEPEP_SMS = 20
_NETWORK_HOP_MS = 0.02


def link_of(nodes: Any) -> Any:
    """The label `link`. A table of one node says nothing of a network, so another GPU's must answer there."""
    return np.where(nodes > 1, "network", "node")


def _others_reached(places: Floats, topk: Floats) -> Floats:
    return np.asarray((places - 1) * (1 - (1 - 1 / places) ** topk))


def _copies(shape: Shape) -> tuple[Floats, Floats]:
    """Of each token, those that cross NVLink and those that cross the network.

    The low-latency kernels send one for each expert. The others send one to each node, and from there to each GPU.
    """
    gpus, nodes, topk = shape["num_gpus"], shape["nodes"], shape["topk"]
    if shape["exchange"] == LOW_LATENCY:
        return topk * (1 / nodes - 1 / gpus), topk * (1 - 1 / nodes)
    return _others_reached(gpus, topk) * (gpus - nodes) / (gpus - 1), _others_reached(nodes, topk)


def _copy_bytes(shape: Shape) -> Floats:
    """One copy of every token, out in its format and back in bf16."""
    return np.asarray(
        shape["num_tokens"] * shape["hidden_size"] * (DTYPES[shape["dispatch_dtype"]].activation_bytes + 2)
    )


def _wire_ms(shape: Shape, gpu: Gpu) -> tuple[Floats, Floats]:
    within, across = _copies(shape)
    copy_bytes = _copy_bytes(shape)
    return within * copy_bytes / gpu.link_bytes_per_ms(1), across * copy_bytes / gpu.link_bytes_per_ms(np.inf)


class ExpertExchange(Op):
    """`num_tokens` are one GPU's. `nodes` counts an NVLink rack as one."""

    name = "expert_exchange"
    columns = {"num_tokens": None, "hidden_size": None, "topk": None, "num_gpus": None, "nodes": 1}
    labels = {"dispatch_dtype": "fp8", "exchange": None, "link": "node"}
    dtype_label = "dispatch_dtype"
    sizes = ("num_tokens",)
    geometry = ("hidden_size", "topk", "num_gpus", "nodes")
    depends_on_engine = False
    is_collective = True

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {"link": link_of(rows.nodes)}

    def inconsistency(self, rows: pd.DataFrame) -> tuple[Any, str]:
        is_wrong = (rows.num_gpus < np.maximum(rows.nodes, 2)) | ~rows.exchange.isin(
            (LOW_LATENCY, HIGH_THROUGHPUT, NVLINK)
        )
        exchanges = f"{LOW_LATENCY}, {HIGH_THROUGHPUT} or {NVLINK}"
        return is_wrong, f"num_gpus must be at least 2 and no less than nodes, and exchange must be {exchanges}"

    def work(self, shape: Shape) -> Work:
        return Work(
            shape["num_tokens"] * shape["topk"] * shape["hidden_size"], sum(_copies(shape)) * _copy_bytes(shape)
        )

    def hardware_limit_ms(self, shape: Shape, gpu: Gpu, *, warm_l2: bool = True) -> Floats:
        # A router may keep a token's experts on few GPUs.
        return np.maximum(*_wire_ms(shape, gpu)) / 2

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        nvlink_ms, network_ms = (ms / TYPICAL_LINK_EFFICIENCY for ms in _wire_ms(shape, gpu))
        return Terms(
            serial={
                "launches": 8 * LAUNCH_MS,
                "peers": LAUNCH_MS * np.log2(shape["num_gpus"]),
                "network_hops": _NETWORK_HOP_MS * np.log2(shape["nodes"]),
                "packing": memory_ms(_copy_bytes(shape), gpu),
            },
            compute={"nvlink": nvlink_ms},
            memory={"network": network_ms},
        )
