"""A Mamba-2 layer's convolution. The public tables leave out the scan, which estimates take from the `gdn` op."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.ops.declaration import LAUNCH_MS, RARELY, Floats, Op, Shape, Terms, Work, memory_ms, streamed
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd

_TAPS = 4


class Mamba2Convolution(Op):
    name = "mamba2"
    columns = {"batch_size": None, "seq_len": 1, "nheads": None, "head_dim": 64, "n_groups": None, "d_state": None}
    labels = {"phase": None, "part": "convolution"}
    sizes = ("batch_size", "seq_len")
    geometry = ("channels",)
    smooth_geometry = ("channels",)
    parts = ("convolution",)

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        # Rows of a scan keep a label of their own, so that they are never taken for the convolution.
        is_scan = rows.kernel.str.contains("scan|state_update")
        return {
            "channels": rows.nheads * rows.head_dim + 2 * rows.n_groups * rows.d_state,
            "part": np.where(is_scan, "scan", rows.part),
        }

    def inconsistency(self, rows: pd.DataFrame) -> tuple[Any, str]:
        return ~rows.phase.isin(["context", "generation"]), "phase must be context or generation"

    def work(self, shape: Shape) -> Work:
        elements = shape["batch_size"] * shape["seq_len"] * shape["channels"]
        return Work(2 * _TAPS * elements, 4 * elements)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        state_bytes = 4 * (_TAPS - 1) * shape["batch_size"] * shape["channels"]
        return Terms(
            serial={"launch": LAUNCH_MS},
            compute={"one_row": RARELY * 2e-5 * shape["seq_len"]},
            memory={**streamed("operands", self.work(shape).bytes_moved, gpu), "state": memory_ms(state_bytes, gpu)},
        )

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        batch = shape["batch_size"]
        return {"tokens": batch * shape["seq_len"], "channel_rows": batch * shape["channels"]}
