"""Communication between GPUs. `message_size` counts the elements of the whole buffer, not bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.declaration import LAUNCH_MS, Floats, Op, Shape, Terms, Work, launch_mode
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "alltoall")
TYPICAL_LINK_EFFICIENCY = 0.75


def sent_share(collective: str, gpus: Any) -> Any:
    """The multiple of the buffer that each GPU of a ring sends."""
    return (2 if collective == "all_reduce" else 1) * (gpus - 1) / gpus


class _Collective(Op):
    columns = {"message_size": None, "num_gpus": None}
    sizes = ("message_size",)
    geometry = ("num_gpus",)
    is_collective = True

    def inconsistency(self, rows: pd.DataFrame) -> tuple[Any, str]:
        return rows.num_gpus < 2, "num_gpus must be at least 2"

    def variant(self, shape: Shape) -> tuple[Floats, ...]:
        return (shape["num_gpus"],)

    def work(self, shape: Shape) -> Work:
        buffer_bytes = shape["message_size"] * DTYPES[shape[str(self.dtype_label)]].activation_bytes
        share = sent_share(shape.get("collective", "all_reduce"), shape["num_gpus"])
        return Work(shape["message_size"], buffer_bytes * share)

    def _wire_ms(self, shape: Shape, gpu: Gpu) -> Floats:
        within_node = shape["num_gpus"] <= gpu.gpus_per_node
        rate = np.where(within_node, gpu.link_bytes_per_ms(1), gpu.link_bytes_per_ms(np.inf))
        if shape.get("collective") != "alltoall":
            # One ring per network card: a node's GPUs share the traffic that leaves it.
            rate = np.minimum(rate * np.where(within_node, 1, gpu.gpus_per_node), gpu.link_bytes_per_ms(1))
        return self.work(shape).bytes_moved / rate

    def hardware_limit_ms(self, shape: Shape, gpu: Gpu, *, warm_l2: bool = True) -> Floats:
        # Reduction in the switch halves what a ring would send.
        return self._wire_ms(shape, gpu) / 2

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        wire_ms = self._wire_ms(shape, gpu) / TYPICAL_LINK_EFFICIENCY
        return Terms(
            serial={
                "hops": LAUNCH_MS * np.sqrt(shape["num_gpus"]),
                "ramp_up": 0.02 * wire_ms / (wire_ms + 0.02),
            },
            compute={"host": 0.02 if shape.get("launch") == "eager" else 1e-3},
            memory={"wire": wire_ms},
        )


class AllReduce(_Collective):
    """An engine's own all-reduce."""

    name = "all_reduce"
    aliases = ("custom_allreduce", "allreduce")
    labels = {"allreduce_dtype": "bf16", "launch": "graph"}
    dtype_label = "allreduce_dtype"

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        eager = rows.backend.str.endswith("eager") | rows.kernel.str.endswith("eager") | (rows.launch == "eager")
        return {"launch": launch_mode(eager)}


class Nccl(_Collective):
    name = "nccl"
    aliases = ("all_gather", "reduce_scatter", "alltoall")
    labels = {"nccl_dtype": "bf16", "collective": "all_reduce"}
    dtype_label = "nccl_dtype"
    depends_on_engine = False

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {"collective": rows.op_name.where(rows.op_name.isin(COLLECTIVES), rows.collective)}
