"""The folder that a collection fills: one table per op, written row by row, and the device's spec."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml

from opcost.collect.shapes import Job
from opcost.errors import InputError
from opcost.features.ops.attention import FULL_WINDOW
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.collected import SPEC_FILE
from opcost.files.writing import replace_bytes
from opcost.hardware.gpus import Gpu

Cells = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Measurement:
    latency_ms: float
    spread_pct: float
    timer: str
    kernel: str
    framework: str = ""
    version: str = ""


def shape_cells(job: Job) -> Cells:
    """A shape in the columns of the op's table."""
    cells: dict[str, str | int] = {"op_name": job.op, **dict(job.labels)}
    for name, value in job.numbers:
        if name == "window":
            cells["window_size"] = 0 if value == FULL_WINDOW else value
        elif name == "prefix":
            cells["step"] = value
        elif name == "kv_len":
            cells["step"] = value - 1
        elif name != "matrices":  # the kernel's name tells
            cells[name] = value
    return {name: str(value) for name, value in cells.items()}


def _csv_lines(rows: Iterable[Iterable[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def stored_spec(folder: Path) -> Gpu | None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: it is a file. Give --out a folder.")
    return find_gpu(folder / SPEC_FILE) if (folder / SPEC_FILE).exists() else None


def write_spec(folder: Path, gpu: Gpu, notes: str) -> None:
    figures = {key: value for key, value in asdict(gpu).items() if key != "builtin" and value != ""}
    replace_bytes(folder / SPEC_FILE, yaml.safe_dump(figures | {"notes": notes}, sort_keys=False).encode())


def write_shapes(folder: Path, gpu: Gpu, jobs: Iterable[Job]) -> list[Path]:
    """Tables with a blank `latency_ms`, for another harness to fill."""
    tables: dict[Path, list[Cells]] = defaultdict(list)
    for job in jobs:
        tables[folder / f"{job.op}_shapes.csv"].append({"device": gpu.name, **shape_cells(job), "latency_ms": ""})
    for path in tables:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()[1:] if path.exists() else []
        if not all(line.endswith(",") for line in lines):
            raise InputError(f"{path}: it has been filled in, so it is left alone. Choose another --out.")
    for path, rows in tables.items():
        replace_bytes(path, _csv_lines([rows[0], *(row.values() for row in rows)]).encode())
    return list(tables)


class RowStore:
    """Appends each row as it comes, and knows which shapes an earlier run finished."""

    def __init__(self, folder: Path, gpu: Gpu) -> None:
        self._folder = folder
        self._gpu = gpu
        self._done: dict[str, set[tuple[str, ...]]] = {}

    def __contains__(self, job: Job) -> bool:
        cells = shape_cells(job)
        if job.op not in self._done:
            rows = self._read(job.op, self._header(cells))
            self._done[job.op] = {tuple(row[name] for name in cells) for row in rows}
        return tuple(cells.values()) in self._done[job.op]

    def add(self, job: Job, measured: Measurement) -> None:
        if job in self:
            return
        cells = shape_cells(job)
        runtime = [self._gpu.name, measured.framework, measured.version, measured.kernel]
        timing = [f"{measured.latency_ms:.6g}", f"{measured.spread_pct:.1f}", measured.timer]
        with self._path(job.op).open("a", encoding="utf-8", newline="") as file:
            header = [] if file.tell() else [self._header(cells)]
            file.write(_csv_lines([*header, [*runtime, *cells.values(), *timing]]))
        self._done[job.op].add(tuple(cells.values()))

    def forget(self) -> None:
        """Read the tables again when next asked: another process has added rows."""
        self._done.clear()

    def _path(self, op_name: str) -> Path:
        return self._folder / f"{op_name}.csv"

    @staticmethod
    def _header(cells: Mapping[str, str]) -> list[str]:
        return ["device", "framework", "version", "kernel_source", *cells, "latency_ms", "spread_pct", "timer"]

    def _read(self, op_name: str, header: list[str]) -> list[Cells]:
        path = self._path(op_name)
        if not path.exists() or not path.stat().st_size:
            return []
        text = path.read_text(encoding="utf-8", errors="replace")
        if not text.startswith(_csv_lines([header])):
            raise InputError(f"{path}: collect did not write this table, so it is left alone. Choose another --out.")
        if not text.endswith("\n"):  # a kill cut the last row short
            text = text[: text.rindex("\n") + 1]
            replace_bytes(path, text.encode())
        return list(csv.DictReader(io.StringIO(text)))
