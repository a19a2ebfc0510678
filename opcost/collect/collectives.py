"""Collectives among a machine's devices, one process each, timed back to back as nccl-tests does."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, multiprocessing

from opcost.collect.device import Device
from opcost.collect.shapes import Job
from opcost.collect.store import Measurement, RowStore
from opcost.collect.timing import Run, spread_of
from opcost.features.ops.collectives import COLLECTIVES

# Coarse steps first, so that a short budget still spans the range.
_SIZE_POWERS = (20, 12, 24, 16, 26, 18, 22, 14, 10, 19, 21, 23, 25, 17, 15, 13)
_CALLS_A_SAMPLE = 10
_SAMPLES = 3
_STALL = timedelta(seconds=60)


def group_sizes(devices: int) -> list[int]:
    return [size for size in (2, 4, 8) if size <= devices]


def collective_jobs(members: int) -> list[Job]:
    return [
        Job("nccl", (("nccl_dtype", "bf16"), ("collective", name)), (("message_size", 2**power), ("num_gpus", members)))
        for power in _SIZE_POWERS
        for name in COLLECTIVES
    ]


def time_collectives(jobs: Sequence[Job], device_kind: str, store: RowStore, seconds: float) -> None:
    """Time `jobs`, which share their group size, until the time is up. The first process saves the rows."""
    members = jobs[0]["num_gpus"]
    with tempfile.TemporaryDirectory() as scratch:
        meeting_point = (Path(scratch) / "store").as_uri()
        # The processes share no monotonic clock on every system.
        arguments = (jobs, device_kind, store, meeting_point, time.time() + seconds)
        multiprocessing.spawn(_work, arguments, nprocs=members)


def _prepare(job: Job, device: Device) -> Run:
    whole = torch.zeros(job["message_size"], dtype=device.half, device=device.handle)
    part = torch.zeros(job["message_size"] // job["num_gpus"], dtype=device.half, device=device.handle)
    other = torch.zeros_like(whole)
    runs: dict[str, Run] = {
        "all_reduce": lambda: distributed.all_reduce(whole),
        "all_gather": lambda: distributed.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: distributed.reduce_scatter_tensor(part, whole),
        "alltoall": lambda: distributed.all_to_all_single(other, whole),
    }
    return runs[dict(job.labels)["collective"]]


def _largest_anywhere(value: float, device: Device) -> float:
    shared = torch.tensor([value], device=device.handle)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return float(shared.item())


def _sample_ms(run: Run, device: Device) -> float:
    _largest_anywhere(0.0, device)  # lines the processes up
    started = time.perf_counter()
    for _ in range(_CALLS_A_SAMPLE):
        run()
    device.synchronize()
    return _largest_anywhere(1000 * (time.perf_counter() - started) / _CALLS_A_SAMPLE, device)


def _work(rank: int, jobs: Sequence[Job], kind: str, store: RowStore, meeting_point: str, deadline: float) -> None:
    if Path("/sys/class/net/lo").exists():  # every process is on this machine
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device = Device(torch.device("cpu") if kind == "cpu" else torch.device(kind, rank))
    if kind != "cpu":
        torch.accelerator.set_device_index(rank)
    backend = distributed.get_default_backend_for_device(device.handle)
    distributed.init_process_group(backend, meeting_point, _STALL, world_size=jobs[0]["num_gpus"], rank=rank)
    for job in jobs:
        if _largest_anywhere(float(time.time() > deadline), device):
            break
        run = _prepare(job, device)
        run()
        samples = [_sample_ms(run, device) for _ in range(_SAMPLES)]
        if rank == 0:
            latency_ms = statistics.median(samples)
            spread_pct = 100 * spread_of(samples)
            store.add(job, Measurement(latency_ms=latency_ms, spread_pct=spread_pct, timer="clock", kernel=backend))
    distributed.destroy_process_group()
