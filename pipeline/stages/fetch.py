"""Stage `fetch`: download the pinned wheels once, check their hashes, and unpack the chosen data files."""

from __future__ import annotations

import fnmatch
import logging
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

from opcost.errors import InputError
from opcost.pipeline.config import Config, Data, Wheel
from opcost.pipeline.workspace import Workspace, file_sha256

RUNS_FILE = "silicon_sample.csv"
AMD_FOLDER = "aiter"
_AMD_MEMBERS = "aiter/configs/*tuned*.csv"
_RUNS_MEMBER = f"*_core/systems/{RUNS_FILE}"
# A fixed platform gives the same file on any machine, and from any index that pip is set up for.
_PIP_DOWNLOAD = "pip download --no-deps --only-binary=:all: --platform manylinux_2_28_x86_64 --python-version 3.11"
_logger = logging.getLogger(__name__)


def cached_wheel(pinned: Wheel, cache_dir: str | None) -> Path:
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opcost"
    cache = Path(cache_dir).expanduser() if cache_dir else default_cache
    wheel = cache / f"{pinned.sha256[:16]}.whl"
    if wheel.exists() and file_sha256(wheel) == pinned.sha256:
        return wheel
    _logger.info("Downloading %s to %s", pinned.requirement, cache)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        command = [sys.executable, "-m", *_PIP_DOWNLOAD.split(), "--retries", "2", "--dest", scratch]
        done = subprocess.run([*command, "--", pinned.requirement], capture_output=True, text=True, check=False)
        downloaded = next(Path(scratch).glob("*.whl"), None)
        if done.returncode or downloaded is None:
            cause = (done.stderr.strip().splitlines() or ["pip gave no reason"])[-1].removeprefix("ERROR: ")
            raise InputError(f"downloading {pinned.requirement} failed: {cause}. `data=sample` needs no network.")
        if (actual := file_sha256(downloaded)) != pinned.sha256:
            raise InputError(f"{downloaded.name} has SHA-256 {actual}, not the pinned {pinned.sha256}; it is not used.")
        downloaded.replace(wheel)
    return wheel


def _matching(tables: list[PurePosixPath], pattern: str) -> set[PurePosixPath]:
    return {table for table in tables if fnmatch.fnmatch(str(table.parent), pattern)}


def _chosen_tables(tables: list[PurePosixPath], data: Data) -> list[PurePosixPath]:
    chosen: set[PurePosixPath] = set()
    for pattern in data.public:
        matching = _matching(tables, pattern)
        if not matching:
            raise InputError(f"data.public: '{pattern}' matches no <gpu>/<family>/<engine>/<version> folder.")
        chosen |= matching
    for pattern in data.skip:
        chosen -= _matching(tables, pattern)
    return sorted(chosen)


def _unpack_amd(wheel_path: Path, folder: Path) -> None:
    """Files named `untuned` list shapes, and have no times."""
    folder.mkdir()
    with zipfile.ZipFile(wheel_path) as wheel:
        for member in fnmatch.filter(wheel.namelist(), _AMD_MEMBERS):
            if "untuned" not in member:
                (folder / PurePosixPath(member).name).write_bytes(wheel.read(member))


def run(config: Config, workspace: Workspace) -> None:
    if config.data.paths or not config.data.public:
        workspace.fresh_folder("public")
        return
    with zipfile.ZipFile(cached_wheel(config.data.wheel, config.source.cache_dir)) as wheel:
        runs_members = fnmatch.filter(wheel.namelist(), _RUNS_MEMBER)
        if not runs_members:
            raise InputError(
                f"{config.data.wheel.requirement} has no {_RUNS_MEMBER}, so it is no wheel of public tables."
            )
        prefix = f"{runs_members[0].removesuffix(RUNS_FILE)}data/"
        names = [name for name in wheel.namelist() if name.startswith(prefix) and name.endswith("_perf.parquet")]
        tables = [PurePosixPath(name.removeprefix(prefix)) for name in names if ".." not in name]
        folder = workspace.fresh_folder("public")
        for table in _chosen_tables([table for table in tables if not table.is_absolute()], config.data):
            (folder / table.parent).mkdir(parents=True, exist_ok=True)
            (folder / table).write_bytes(wheel.read(f"{prefix}{table}"))
        (folder / RUNS_FILE).write_bytes(wheel.read(runs_members[0]))
    if config.data.amd_wheel:
        _unpack_amd(cached_wheel(config.data.amd_wheel, config.source.cache_dir), folder / AMD_FOLDER)
