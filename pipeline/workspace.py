"""Where the stages keep their files."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from opcost.errors import InputError
from opcost.features.ops import OPS
from opcost.files.op_tables.tables import OpTable
from opcost.hardware.gpus import Gpu

_INDEX = "tables.json"
_LOCK = ".lock"
_MARKER = ".opcost-stage"


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def config_file(self) -> Path:
        return self.root / "config.yaml"

    def folder(self, stage_output: str) -> Path:
        return self.root / stage_output

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two runs in one folder would empty each other's stages."""
        lock = FileLock(self.root / _LOCK)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"{self.root}: another pipeline is running there. Wait, or set another output_dir."
            ) from error
        except OSError as error:
            raise InputError(f"{self.root}: cannot be written ({error.strerror}). Set another output_dir.") from error
        try:
            yield
        finally:
            lock.release()

    def fresh_folder(self, stage_output: str) -> Path:
        """An empty folder for a stage's output. One that no stage made is never emptied."""
        folder = self.folder(stage_output)
        if folder.exists() and not (folder / _MARKER).exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder}: it holds files that the pipeline did not write. Set another output_dir.")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / _MARKER).touch()
        return folder

    def stage_folders(self) -> list[Path]:
        return sorted(marker.parent for marker in self.root.glob(f"*/{_MARKER}"))

    def write_metrics(self, name: str, metrics: Any) -> None:
        write_json(self.root / "metrics" / f"{name}.json", metrics)

    def all_metrics(self) -> dict[str, Any]:
        return {file.stem: read_json(file) for file in sorted(self.folder("metrics").glob("*.json"))}

    def write_plot_data(self, name: str, rows: pd.DataFrame) -> None:
        (self.root / "plots").mkdir(parents=True, exist_ok=True)
        rows.to_csv(self.root / "plots" / f"{name}.csv", index=False, float_format="%.5g")


@dataclass(frozen=True)
class TableFile:
    """A table on disk, so that no stage needs all of them in memory."""

    path: Path
    name: str
    op: str
    gpu: Gpu
    engine: str
    version: str
    rows: int

    def load(self) -> OpTable:
        return OpTable(OPS[self.op], self.gpu, self.engine, self.version, pd.read_parquet(self.path))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def save_table(table: OpTable, folder: Path, number: int) -> TableFile:
    path = folder / f"{number:04d}_{table.op.name}.parquet"
    table.rows.to_parquet(path, index=False, compression="zstd")
    return TableFile(path, table.name, table.op.name, table.gpu, table.engine, table.version, len(table.rows))


def write_index(files: list[TableFile], folder: Path) -> None:
    write_json(folder / _INDEX, [asdict(file) | {"path": file.path.name} for file in files])


def read_index(folder: Path) -> list[TableFile]:
    entries = read_json(folder / _INDEX)
    return [TableFile(**entry | {"path": folder / entry["path"], "gpu": Gpu(**entry["gpu"])}) for entry in entries]
