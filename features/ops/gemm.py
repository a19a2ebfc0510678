"""An m x k activation times an n x k weight, including the activation's quantization."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opcost.features.dtypes import DTYPES
from opcost.features.ops.declaration import (
    LAUNCH_MS,
    RARELY,
    Floats,
    Op,
    Shape,
    Terms,
    Work,
    compute_ms,
    launch_mode,
    memory_ms,
    streamed,
    wave_fill,
)
from opcost.hardware.gpus import Gpu

if TYPE_CHECKING:
    import pandas as pd


def _extents(shape: Shape) -> tuple[Floats, Floats, Floats]:
    return shape["m"], shape["n"], shape["k"]


class Gemm(Op):
    name = "gemm"
    aliases = ("matmul", "linear")
    columns = {"m": None, "n": None, "k": None}
    labels = {"gemm_dtype": None, "launch": "graph"}
    dtype_label = "gemm_dtype"
    sizes = ("m",)
    geometry = smooth_geometry = ("n", "k")

    def derive(self, rows: pd.DataFrame) -> dict[str, Any]:
        # The public benchmarks of these releases did not capture block-scaled GEMMs in a graph.
        uncaptured_release = (rows.engine == "vllm") & rows.version.str.startswith(("0.24", "0.27.1"))
        uncaptured = uncaptured_release & (rows.gemm_dtype == "fp8_block")
        return {"launch": launch_mode((uncaptured & (rows.kernel != "")) | (rows.launch == "eager"))}

    def work(self, shape: Shape) -> Work:
        m, n, k = _extents(shape)
        dtype = DTYPES[shape["gemm_dtype"]]
        return Work(2 * m * n * k, dtype.weight_bytes * n * k + 2 * m * k + 2 * m * n, dtype.pipe)

    def equivalents(self, shape: Shape) -> tuple[Shape, ...]:
        return ({**shape, "gemm_dtype": "fp8", "k": 2 * shape.get("k", 0)},) if shape["gemm_dtype"] == "bf16" else ()

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        m, n, k = _extents(shape)
        dtype = DTYPES[shape["gemm_dtype"]]
        quantizes = dtype.activation_bytes < 2
        return Terms(
            serial={
                "launch": LAUNCH_MS * (2 if quantizes else 1),
                "k_loop": 2e-7 * k,
                "k_split": 1e-5 * np.sqrt(k),
                "quantize": memory_ms(3 * m * k, gpu) * (1 if quantizes else RARELY),
                "epilogue": 0.3 * memory_ms(2 * m * n, gpu),
                "per_row": RARELY * 1e-4 * m / gpu.sm_count,
            },
            compute={
                "flops": compute_ms(2 * m * n * k, gpu, dtype.pipe),
                "row_padding": 0.3 * compute_ms(2 * 64 * n * k, gpu, dtype.pipe),
                "column_padding": 0.3 * compute_ms(2 * 64 * m * k, gpu, dtype.pipe),
                "one_tile": RARELY * compute_ms(2 * np.minimum(m, 128) * 128 * k * gpu.sm_count, gpu, dtype.pipe),
                "host": 0.06 if shape["launch"] == "eager" else RARELY * LAUNCH_MS,
            },
            memory={
                **streamed("weights", dtype.weight_bytes * n * k, gpu),
                "input": memory_ms(2 * m * k, gpu),
                "output": 0.7 * memory_ms(2 * m * n, gpu),
            },
        )

    def features(self, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
        m, n, k = _extents(shape)
        tiles = np.ceil(m / 128) * np.ceil(n / 128)
        return {
            "weight_elements": n * k,
            "input_elements": m * k,
            "tiles": tiles,
            "row_tile_fill": m / (128 * np.ceil(m / 128)),
            "row_alignment": np.gcd(m.astype(np.int64), 16).astype(float),
            "wave_fill": wave_fill(tiles, gpu) * m / (128 * np.ceil(m / 128)),
            "wide_wave_fill": wave_fill(np.ceil(m / 128) * np.ceil(n / 256), gpu),
            "tall_wave_fill": wave_fill(np.ceil(m / 256) * np.ceil(n / 128), gpu),
            "aspect": n / k,
        }
