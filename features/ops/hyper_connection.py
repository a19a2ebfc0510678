"""DeepSeek-V4's residual mixing (mHC): several residual streams merge before a block and are updated after it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opcost.features.ops.declaration import LAUNCH_MS, Op, Shape, Terms, Work, compute_ms, streamed
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd


class HyperConnection(Op):
    name = "mhc_module"
    # The tables name the part where others name the op.
    parts = ("pre", "post")
    aliases = parts
    # A row covers `num_sites` blocks; `hc_mult` counts the streams.
    columns = {"num_tokens": None, "hidden_size": None, "hc_mult": None, "num_sites": 2}
    labels = {"part": ""}
    sizes = ("num_tokens",)
    geometry = ("hidden_size", "hc_mult", "num_sites")

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        return {"part": rows.op_name.where(rows.op_name.isin(self.parts), rows.part)}

    def work(self, shape: Shape) -> Work:
        streams = shape["hc_mult"]
        elements = shape["num_sites"] * shape["num_tokens"] * shape["hidden_size"]
        if shape["part"] == "post":
            return Work(2 * elements * streams * (streams + 1), 2 * elements * (2 * streams + 1))
        mixing_weights = streams * (streams + 2)
        return Work(2 * elements * streams * (mixing_weights + 1), 2 * elements * (streams + 1))

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        work = self.work(shape)
        kernels = shape["num_sites"] * (1 if shape["part"] == "post" else 3)
        return Terms(
            serial={"launches": LAUNCH_MS * kernels},
            compute={"mixing": compute_ms(work.flops, gpu)},
            memory=streamed("streams", work.bytes_moved, gpu),
        )
