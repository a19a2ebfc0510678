"""A gated delta net layer's convolution and recurrence. Tables time the two apart; they add up."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.ops.declaration import LAUNCH_MS, RARELY, Floats, Op, Shape, Terms, Work, memory_ms, streamed
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd

HEAD_DIM = 128


class Gdn(Op):
    name = "gdn"
    aliases = ("gated_delta_net",)
    columns = {"batch_size": None, "seq_len": 1, "num_k_heads": None, "num_v_heads": None}
    labels = {"phase": None, "part": ""}
    sizes = ("batch_size", "seq_len")
    geometry = ("num_k_heads", "num_v_heads")
    parts = ("convolution", "recurrence")
    repeats_work_across_sizes = True

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        named = [rows.kernel.str.contains("conv1d"), rows.kernel.str.contains("delta_rule")]
        return {"part": np.select(named, self.parts, rows.part)}

    def inconsistency(self, rows: pd.DataFrame) -> tuple[Any, str]:
        return ~rows.phase.isin(["context", "generation"]), "phase must be context or generation"

    def work(self, shape: Shape) -> Work:
        tokens = shape["batch_size"] * shape["seq_len"]
        value_heads = shape["num_v_heads"]
        channels = HEAD_DIM * (2 * shape["num_k_heads"] + value_heads)
        if shape["part"] == "convolution":
            return Work(8 * tokens * channels, 4 * tokens * channels)
        state_bytes = 8 * shape["batch_size"] * value_heads * HEAD_DIM**2
        return Work(7 * tokens * value_heads * HEAD_DIM**2, state_bytes + 2 * tokens * channels)

    def least_work(self, shape: Shape) -> Work:
        # TensorRT-LLM keeps a bf16 state and convolves only the key channels.
        work = self.work(shape)
        return Work(work.flops / 8, work.bytes_moved / 8)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        scans = shape["part"] == "recurrence" and shape["phase"] == "context"
        head_rows = shape["batch_size"] * shape["num_v_heads"]
        return Terms(
            serial={"launch": LAUNCH_MS * (6 if scans else 1), "per_head": RARELY * 1e-2 * head_rows / gpu.sm_count},
            compute={"sequential_chunks": 2e-5 * shape["seq_len"] * (1 if scans else RARELY)},
            memory={
                **streamed("operands", self.work(shape).bytes_moved, gpu),
                "chunk_states": memory_ms(HEAD_DIM * 32 * head_rows * shape["seq_len"], gpu) * (1 if scans else 0.01),
            },
        )

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        batch = shape["batch_size"]
        return {"tokens": batch * shape["seq_len"], "head_rows": batch * shape["num_v_heads"]}
