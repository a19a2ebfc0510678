"""The features that every op has, joined with its own."""

from __future__ import annotations

from opcost.features.gpus import Gpu
from opcost.features.ops.declaration import Floats, Op, Shape


def work_features(op: Op, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
    """FLOPs, bytes and intensity, the last also as a multiple of the GPU's ridge point."""
    work = op.work(shape)
    intensity = work.flops / work.bytes_moved
    return {
        "flops": work.flops,
        "bytes_moved": work.bytes_moved,
        "arithmetic_intensity": intensity,
        "ridge_ratio": intensity * gpu.bytes_per_ms / gpu.flops_per_ms(work.pipe),
    }


def shape_features(op: Op, shape: Shape, gpu: Gpu) -> dict[str, Floats]:
    """Numeric inputs of the trees, each of shape (rows,). Within one GPU the ridge ratio replaces the intensity."""
    work = work_features(op, shape, gpu)
    del work["arithmetic_intensity"]
    return {**{name: shape[name] for name in op.numbers}, **work, **op.features(shape, gpu)}
