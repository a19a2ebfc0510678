"""Conversion of an m x k bf16 matrix to fp8. Both costs are already inside an fp8 GEMM row."""

from __future__ import annotations

from typing import ClassVar

from opcost.features.ops.declaration import LAUNCH_MS, RARELY, Floats, Op, Shape, Terms, Work, streamed
from opcost.hardware.gpus import Gpu


class _Quantize(Op):
    columns = {"m": None, "k": None}
    labels = {"quant_dtype": "fp8"}
    dtype_label = "quant_dtype"
    sizes = ("m",)
    geometry = smooth_geometry = ("k",)
    bytes_per_element: ClassVar[int]

    def work(self, shape: Shape) -> Work:
        elements = shape["m"] * shape["k"]
        return Work(elements, self.bytes_per_element * elements)

    def terms(self, shape: Shape, gpu: Gpu) -> Terms:
        return Terms(
            serial={"launch": LAUNCH_MS, "row_length": RARELY * 1e-6 * shape["k"]},
            compute={"per_row": RARELY * 1e-3 * shape["m"] / gpu.sm_count},
            memory=streamed("matrix", self.work(shape).bytes_moved, gpu),
        )


class ScaleMatrix(_Quantize):
    """The conversion itself, with a known scale."""

    name = "scale_matrix"
    bytes_per_element = 3


class ComputeScale(_Quantize):
    """Dynamic minus static quantization time: roughly the search for the largest magnitude."""

    name = "compute_scale"
    aliases = ("computescale",)
    bytes_per_element = 2

    def hardware_limit_ms(self, shape: Shape, gpu: Gpu, *, warm_l2: bool = True) -> Floats:
        # A fused kernel finds the scale while it converts, so the difference can be almost nothing.
        return 0 * self.work(shape).flops
