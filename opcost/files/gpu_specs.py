"""A GPU from its name, or from a user's spec file."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from opcost.errors import InputError, unknown_name
from opcost.files.text import read_mapping
from opcost.hardware.catalogue import builtin_gpus, named_gpu
from opcost.hardware.gpus import Gpu, gpu_from_mapping, vendor_in
from opcost.hardware.platforms import CPU

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")
# Real GPUs do 30 to 500 FLOPs in the time that they move a byte. A slipped unit is 1,000 times off.
_PLAUSIBLE_FLOPS_PER_BYTE = (0.6, 10_000)
# The most that a figure can be, and its unit.
_UPPER_LIMITS = {
    "memory_gib": (4000, "GiB"),
    "mem_bw_gb_s": (100_000, "GB/s"),
    "bf16_tflops": (50_000, "TFLOP/s"),
    "fp8_tflops": (100_000, "TFLOP/s"),
    "fp4_tflops": (200_000, "TFLOP/s"),
    "int8_tops": (100_000, "TOP/s"),
    "l2_mb": (4000, "MiB"),
    "intra_node_gb_s": (10_000, "GB/s"),
    "inter_node_gb_s": (10_000, "GB/s"),
    "power_w": (10_000, "watts"),
}
_SLOWEST_USUAL_LINK_GB_S = 2
_FIRST_SM_VERSION = 20
_logger = logging.getLogger(__name__)


def _check_units(gpu: Gpu, origin: str) -> None:
    for key, (limit, unit) in _UPPER_LIMITS.items():
        if getattr(gpu, key) > limit:
            raise InputError(f"{origin}: {key} is {getattr(gpu, key):,.0f}, which looks like another unit. Use {unit}.")
    flops_per_byte = gpu.flops_per_ms("bf16") / gpu.bytes_per_ms
    both = f"mem_bw_gb_s {gpu.mem_bw_gb_s:g} with bf16_tflops {gpu.bf16_tflops:g} looks like a unit mistake."
    if flops_per_byte > _PLAUSIBLE_FLOPS_PER_BYTE[1]:
        raise InputError(f"{origin}: {both} Use GB/s, not TB/s: {gpu.mem_bw_gb_s:g} TB/s is {gpu.mem_bw_gb_s * 1e3:g}.")
    if flops_per_byte < _PLAUSIBLE_FLOPS_PER_BYTE[0] and gpu.platform is not CPU:
        raise InputError(f"{origin}: {both} Use GB/s and TFLOP/s: one PFLOP/s is 1000.")
    for key in ("fp8_tflops", "fp4_tflops", "int8_tops"):
        if 0 < getattr(gpu, key) < gpu.bf16_tflops / 100:
            raise InputError(f"{origin}: {key} is far below bf16_tflops, which looks like another unit. Use TFLOP/s.")
    if gpu.intra_node_gb_s < _SLOWEST_USUAL_LINK_GB_S:
        _logger.warning("%s: intra_node_gb_s is only %g. Its unit is GB/s, not TB/s.", origin, gpu.intra_node_gb_s)


def _read_spec_file(path: Path) -> Gpu:
    gpu = gpu_from_mapping({"name": path.stem, **read_mapping(path)}, str(path))
    _check_units(gpu, str(path))
    if gpu.sm_version < _FIRST_SM_VERSION:  # written as NVIDIA does, such as 8.9
        gpu = replace(gpu, sm_version=float(round(10 * gpu.sm_version)))
    if not gpu.vendor:
        gpu = replace(gpu, vendor=vendor_in(gpu.name))  # as the release that the spec may have been written for did
        _logger.warning("%s: it gives no vendor or sm_version, so %s is assumed.", path, gpu.platform.name)
    # A copy of a catalogue's row follows the catalogue.
    return replace(gpu, builtin=replace(gpu, builtin=True) in builtin_gpus())


def find_gpu(label: str | Path | Gpu, known: Collection[Gpu] = ()) -> Gpu:
    """`known` are the GPUs of an export."""
    if isinstance(label, Gpu):
        return label
    text = str(label).strip()
    if gpu := named_gpu(text, known):
        return gpu
    if text.lower().endswith(_SPEC_SUFFIXES) or Path(text).is_file():
        return _read_spec_file(Path(text))
    names = sorted({gpu.name for gpu in (*builtin_gpus(), *known)})
    raise unknown_name("GPU", text, names, "See `opcost list gpus`, or give a spec file.")
