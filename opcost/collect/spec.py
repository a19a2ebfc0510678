"""A spec for the device under test: the catalogue's where it has one, else from what the device reports and does."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from dataclasses import replace

from opcost.collect.device import Device
from opcost.collect.kernels import GEMM_KERNELS
from opcost.collect.shapes import Job
from opcost.collect.timing import time_runs
from opcost.errors import InputError
from opcost.features.dtypes import DTYPES
from opcost.features.ops import OPS
from opcost.files.gpu_specs import find_gpu
from opcost.hardware.gpus import Gpu

# A spec's peaks are floors on every estimate, so they stand above the best that a short probe saw.
_HEADROOM = 1.2
_SAME_MEMORY = 0.08
_PROBE_MS = 20
_PROBE_S = 0.15
_PROBE_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
_STREAM_CACHE_SIZES = 4
_RATE_KEYS = {"bf16": "bf16_tflops", "fp8": "fp8_tflops", "fp4": "fp4_tflops", "int8": "int8_tops"}
_VENDORS = {"cpu": "cpu", "xpu": "intel", "hpu": "intel", "mps": "apple"}


def square_gemm(side: int, dtype: str = "bf16") -> Job:
    return Job("gemm", (("gemm_dtype", dtype), ("launch", "graph")), (("m", side), ("n", side), ("k", side)))


def device_dtypes(device: Device, wanted: Iterable[str]) -> list[str]:
    """The wanted formats whose GEMM runs here. A CPU only emulates the narrow ones."""
    if device.kind == "cpu":
        return ["bf16"]
    return [dtype for dtype in wanted if runs_dtype(device, dtype)]


def runs_dtype(device: Device, dtype: str) -> bool:
    try:
        GEMM_KERNELS[dtype].prepare(square_gemm(512, dtype), device)()
        device.synchronize()
    except (RuntimeError, ValueError, TypeError):
        return False
    return True


def catalogued(device: Device) -> Gpu | None:
    """None also for a slice of a GPU, or a part with other memory, that goes by a known name."""
    try:
        gpu = find_gpu(device.title)
    except InputError:
        return None
    return gpu if abs(device.memory_bytes / gpu.memory_bytes - 1) < _SAME_MEMORY else None


def device_name(device: Device) -> str:
    if device.kind == "cpu":
        return "cpu"
    if gpu := catalogued(device):
        return gpu.name
    words = re.findall(r"[a-z0-9]+", re.sub(r"nvidia|geforce|\((r|tm)\)", "", device.title.lower()))
    return "_".join([*words, f"{device.memory_bytes / 2**30:.0f}gib"])


def describe_device(device: Device) -> tuple[Gpu, str]:
    """Return the spec, and where its figures come from."""
    if gpu := catalogued(device):
        return gpu, f"{device.title}, as opcost's catalogue has it."
    tflops = dict.fromkeys(_RATE_KEYS, 0.0)
    for dtype in device_dtypes(device, ("bf16", "fp8", "nvfp4", "int8")):
        tflops[DTYPES[dtype].pipe] = _rounded(_HEADROOM * _best_tflops(device, dtype))
    gpu = Gpu(
        name=device_name(device),
        memory_gib=round(device.memory_bytes / 2**30, 1),
        mem_bw_gb_s=_rounded(_HEADROOM * _streamed_gb_s(device)),
        bf16_tflops=tflops["bf16"],
        fp8_tflops=tflops["fp8"],
        fp4_tflops=tflops["fp4"],
        int8_tops=tflops["int8"],
        l2_mb=device.reported_cache_bytes / 2**20,
        sm_version=device.sm_version,
        gpus_per_node=device.count,
        vendor="nvidia" if device.is_nvidia else "amd" if device.is_rocm else _VENDORS.get(device.kind, device.kind),
        power_w=device.driver_figure("power.limit") or 0,
        clock_mhz=device.driver_figure("clocks.max.sm") or 0,
    )
    notes = f"{device.title}. Bandwidth and rates are {_HEADROOM} times the best measured. Link speeds are defaults."
    return replace(gpu, sm_count=device.sm_count or gpu.sm_count), notes


def above_measurement(gpu: Gpu, job: Job, latency_ms: float) -> Gpu:
    """Raise a probed spec's peaks where a row came near them: the probe may have met a busy moment or a slow GEMM."""
    work = OPS[job.op].least_work(job.shape)
    rate_key = _RATE_KEYS[work.pipe]
    raised = {rate_key: max(getattr(gpu, rate_key), _rounded(_HEADROOM * float(work.flops[0]) / latency_ms / 1e9))}
    if work.bytes_moved[0] > gpu.l2_bytes / 8:  # smaller operands were not rotated past the cache
        gb_s = _rounded(_HEADROOM * float(work.bytes_moved[0]) / latency_ms / 1e6)
        raised["mem_bw_gb_s"] = max(gpu.mem_bw_gb_s, gb_s)
    return replace(gpu, **raised)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _best_tflops(device: Device, dtype: str) -> float:
    best = 0.0
    for side in _PROBE_SIDES:
        run = GEMM_KERNELS[dtype].prepare(square_gemm(side, dtype), device)
        latency_ms = time_runs([run], device, time.monotonic() + _PROBE_S).latency_ms
        best = max(best, 2 * side**3 / latency_ms / 1e9)
        if latency_ms > _PROBE_MS:
            break
    return best


def _streamed_gb_s(device: Device) -> float:
    size_bytes = int(min(_STREAM_CACHE_SIZES * device.cache_bytes, device.usable_bytes / 4))
    runtime = device.random(size_bytes // 2)
    target = runtime.clone()
    latency_ms = time_runs([lambda: target.copy_(runtime)], device, time.monotonic() + _PROBE_S).latency_ms
    return 2 * size_bytes / latency_ms / 1e6
