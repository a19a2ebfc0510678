"""The inputs of an op's trees, and the sets of them that an experiment can choose."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from opcost.features.ops.declaration import Floats, Op, Shape
from opcost.hardware.gpus import Gpu

FeatureGroup = Literal["sizes", "work", "op", "base"]
# Outputs of the fitted physical base. Unlike the other features, they cannot be computed before a fit.
BASE_FEATURES = ("base_ms", "serial_share", "compute_share")
# Within one GPU the ridge ratio orders rows as the intensity does, so the trees need only one of them.
_WORK_FEATURES = ("flops", "bytes_moved", "ridge_ratio")


@dataclass(frozen=True)
class FeatureSet:
    """Which numbers the trees see. They always see a row's labels and kernel."""

    name: str = "default"
    groups: tuple[FeatureGroup, ...] = get_args(FeatureGroup)
    without: tuple[str, ...] = ()

    def names(self, op: Op, gpu: Gpu) -> tuple[str, ...]:
        by_group = {
            "sizes": op.numbers,
            "work": _WORK_FEATURES,
            "op": tuple(op.features(op.any_shape(), gpu)),
            "base": BASE_FEATURES,
        }
        chosen = [name for group, names in by_group.items() if group in self.groups for name in names]
        return tuple(name for name in dict.fromkeys(chosen) if name not in self.without)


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
    """Every feature that follows from a row and the data sheet, each of shape (rows,)."""
    sizes = {name: shape[name] for name in op.numbers}
    return sizes | work_features(op, shape, gpu) | op.features(shape, gpu)
