"""One run of `opcost collect`, from its flags to a filled folder."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from opcost.collect.shapes import GENERAL_MODELS, PlannedJob, plan_jobs
from opcost.collect.store import RowStore, stored_spec, write_shapes, write_spec
from opcost.context import Context
from opcost.errors import InputError
from opcost.features.dtypes import dtype_name
from opcost.files.op_tables.collected import SPEC_FILE
from opcost.hardware.gpus import Gpu
from opcost.spec.deployment import WEIGHT_DTYPES
from opcost.values import amount, one_of

if TYPE_CHECKING:
    from opcost.collect.device import Device
    from opcost.collect.run import Tally

_MAX_MINUTES = 24 * 60
# The engines run these with PyTorch's GEMMs or their like. Rows of the other dtypes answer for no engine.
_USUAL_DTYPES = ("bf16", "fp8")
_LOCK_FILE = ".collect.lock"
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CollectRequest:
    out: Path
    minutes: float
    device: str | None = None
    gpu: str | None = None
    models: Sequence[str] = ()
    dtypes: Sequence[str] = ()

    def __post_init__(self) -> None:
        amount(_MAX_MINUTES).parse("minutes", self.minutes)

    @property
    def budget_s(self) -> float:
        return 60 * self.minutes

    def checked_dtypes(self) -> list[str]:
        return [one_of(WEIGHT_DTYPES, dtype_name).parse("dtype", dtype) for dtype in self.dtypes]


def _open_device(request: CollectRequest) -> Device:
    if find_spec("torch") is None:
        raise InputError("collect needs PyTorch: install opcost with its `collect` extra, or use --dry-run with --gpu.")
    from opcost.collect.device import open_device

    return open_device(request.device)


def _device_spec(context: Context, request: CollectRequest, device: Device) -> tuple[Gpu, str]:
    """Rows of one folder come from one device, so a rerun keeps its spec or is refused."""
    from opcost.collect.spec import describe_device, device_name

    stored = stored_spec(request.out)
    if request.gpu:
        return context.gpu(request.gpu), f"{device.title}, as --gpu described it."
    if stored and stored.name == device_name(device):
        return stored, ""
    return describe_device(device)


@contextmanager
def _own_folder(folder: Path, gpu: Gpu, notes: str) -> Iterator[bool]:
    """Hold the folder, and yield whether its spec is new. One that is there stays: the user may have corrected it."""
    stored = stored_spec(folder)
    if stored and stored.name != gpu.name:
        raise InputError(
            f"{folder} holds rows of {stored.name}, and this is {gpu.name}."
            f" Choose another --out, or if they are one device, give --gpu {folder / SPEC_FILE}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK_FILE, timeout=0):
            if stored is None:
                write_spec(folder, gpu, notes)
            yield stored is None
    except Timeout as error:
        raise InputError(f"{folder}: another collection is writing there.") from error


def _plan(context: Context, request: CollectRequest, gpu: Gpu, dtypes: Sequence[str]) -> list[PlannedJob]:
    models = [context.architecture(model) for model in request.models]
    general = [context.architecture(model) for model in GENERAL_MODELS]
    planned = plan_jobs(context.bank, gpu, models, general, dtypes)
    if request.dtypes:  # a quantized model keeps some bf16 GEMMs, which the user did not ask for
        return [each for each in planned if each.job.op != "gemm" or each.job.dtype in dtypes]
    return planned


def write_dry_run(context: Context, request: CollectRequest) -> tuple[Gpu, list[PlannedJob], list[Path]]:
    """Write the shapes that the budget would buy. With --gpu, this needs neither the device nor PyTorch."""
    if request.gpu:
        gpu, notes = context.gpu(request.gpu), "As --gpu described it."
    else:
        gpu, notes = _device_spec(context, request, _open_device(request))
    usual = [dtype for dtype in _USUAL_DTYPES if gpu.supports(dtype)]
    affordable = []
    left_s = request.budget_s
    for each in _plan(context, request, gpu, request.checked_dtypes() or usual):
        if each.cost_s <= left_s:
            affordable.append(each)
            left_s -= each.cost_s
    with _own_folder(request.out, gpu, notes):
        paths = write_shapes(request.out, gpu, [each.job for each in affordable])
    return gpu, affordable, paths


def collect(context: Context, request: CollectRequest) -> tuple[Gpu, Tally]:
    """Time kernels until the budget is spent. Everything after PyTorch has loaded counts against it."""
    asked = request.checked_dtypes()
    for model in request.models:
        context.architecture(model)
    device = _open_device(request)

    from opcost.collect.kernels import GEMM_KERNELS
    from opcost.collect.run import Collector
    from opcost.collect.spec import device_dtypes, runs_dtype

    deadline = time.monotonic() + request.budget_s
    other_work = device.other_work()
    for dtype in asked:
        if dtype not in GEMM_KERNELS or not runs_dtype(device, dtype):
            able = ", ".join(name for name in GEMM_KERNELS if runs_dtype(device, name))
            raise InputError(f"PyTorch has no {dtype} GEMM on {device.title}. It has {able}.")
    gpu, notes = _device_spec(context, request, device)
    planned = _plan(context, request, gpu, asked or device_dtypes(device, _USUAL_DTYPES))
    # Probing and planning take seconds, which must not use up a budget of seconds.
    deadline = max(deadline, time.monotonic() + request.budget_s / 2)
    with _own_folder(request.out, gpu, notes) as is_new:
        collector = Collector(device, gpu, RowStore(request.out, gpu), request.budget_s, deadline)
        if other_work:
            collector.tally.warn(f"The device seems busy: {other_work}. Its rows may come out too slow.")
        _logger.info("Timing kernels on %s for %g minutes. Rows are saved as they come.", device.title, request.minutes)
        collector.run(planned)
        was_probed = is_new and not gpu.builtin and not request.gpu
        if was_probed:
            write_spec(request.out, collector.spec_above_rows, notes)
    return gpu, collector.tally
