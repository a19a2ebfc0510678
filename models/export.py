"""The export folder: `manifest.json`, and one file per model under `tables/`, named by its SHA-256."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from opcost.errors import InputError
from opcost.features.ops import OPS
from opcost.files.text import MAX_DOCUMENT_BYTES, json_values, read_bytes
from opcost.files.writing import PARTIAL_SUFFIX, replace_bytes
from opcost.hardware.gpus import Gpu, gpu_from_mapping
from opcost.models.catalog import Entry, StoredTable
from opcost.models.upgrade import upgraded_manifest

FORMAT = "opcost-export"
FORMAT_VERSION = 4
MANIFEST = "manifest.json"
MAX_MODEL_BYTES = 512 * 2**20
SHIPPED = Path(sys.modules["opcost"].__path__[0]) / "shipped"
# Sections with the runs behind each calibration, and with the model configs that those runs name.
KEPT_RUNS = "measured_runs"
KEPT_CONFIGS = "measured_configs"
_TABLES = "tables"
_LOCK = ".lock"
_OWN_FILE = re.compile(rf"[0-9a-f]{{20}}\.npz|.*{re.escape(PARTIAL_SUFFIX)}")
_LOCK_TIMEOUT_S = 120
_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Export:
    entries: tuple[Entry, ...] = ()
    gpus: Mapping[str, Gpu] = field(default_factory=dict)
    # Specs that a later layer replaced. Models of format 1 keep no figures of their own, and go with these.
    first_gpus: Mapping[str, Gpu] = field(default_factory=dict)
    # Free-form parts of the manifest: data fingerprint, config, serving and training parameters.
    sections: Mapping[str, Any] = field(default_factory=dict)
    # Model files by checksum. Those not here are read from `folder`.
    contents: Mapping[str, bytes] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def origin(self) -> str:
        return str(self.folder or "export")

    def read(self, entry: Entry) -> bytes:
        if self.folder is None or entry.sha256 in self.contents:
            return self.contents[entry.sha256]
        path = _inside(self.folder, _table_file(entry))
        content = read_bytes(path, MAX_MODEL_BYTES)
        if hashlib.sha256(content).hexdigest() != entry.sha256:
            raise InputError(f"{path}: the export is damaged; this file does not match its checksum.")
        return content

    def with_tables(self, tables: Iterable[StoredTable]) -> Export:
        """Add a layer. Nothing below it is dropped."""
        layer = 1 + max((entry.layer for entry in self.entries), default=-1)
        entries = list(self.entries)
        gpus = dict(self.gpus)
        contents = dict(self.contents)
        for table in tables:
            checksum = hashlib.sha256(table.content).hexdigest()
            entries.append(replace(table.entry, layer=layer, sha256=checksum))
            gpus[table.gpu.name] = table.gpu
            contents[checksum] = table.content
        replaced = {name: gpu for name, gpu in self.gpus.items() if gpu != gpus[name]}
        first_gpus = {**replaced, **self.first_gpus}
        return replace(self, entries=tuple(entries), gpus=gpus, first_gpus=first_gpus, contents=contents)

    def with_sections(self, **sections: Any) -> Export:
        return replace(self, sections={**self.sections, **sections})


def _table_file(entry: Entry) -> str:
    return f"{_TABLES}/{entry.sha256[:20]}.npz"


def _inside(folder: Path, relative: str) -> Path:
    path = folder / relative
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path}: it links to a place outside the export, so it is not read.")
    if not path.is_file():
        raise InputError(f"{folder}: the export is damaged; {relative} is missing.")
    return path


def _checksum(manifest: Mapping[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def newer_release(origin: object, sign: str) -> InputError:
    return InputError(f"{origin}: a newer release of opcost wrote this export; {sign}. Upgrade opcost to read it.")


def _refuse_newer(manifest: Mapping[str, Any], folder: Path) -> None:
    """The checksum holds, so a name that is unknown here is no damage."""
    if unknown_ops := {table["op"] for table in manifest["tables"]} - OPS.keys():
        raise newer_release(folder, f"it has a model of the op '{min(unknown_ops)}'")
    for part, record in (("tables", Entry), ("gpus", Gpu)):
        if unknown := {key for each in manifest[part] for key in each} - {known.name for known in fields(record)}:
            raise newer_release(folder, f"its {part} have the key '{min(unknown)}'")


def _gpus_by_name(specs: Iterable[Mapping[str, Any]]) -> dict[str, Gpu]:
    return {spec["name"]: gpu_from_mapping(spec, "a GPU") for spec in specs}


def read_manifest(folder: Path) -> Export:
    """The export with its model files left on disk."""
    if not (folder / MANIFEST).exists():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder}: not an opcost export; {cause}.")
    path = _inside(folder, MANIFEST)
    text = read_bytes(path, MAX_DOCUMENT_BYTES).decode("utf-8-sig", errors="replace")
    manifest = next((value for _, value in json_values(text, path) if isinstance(value, dict)), {})
    version = manifest.get("format_version")
    if manifest.get("format") != FORMAT or not isinstance(version, int):
        raise InputError(f"{folder}: not an opcost export; its {MANIFEST} is of another kind or damaged.")
    if version > FORMAT_VERSION:
        raise newer_release(folder, f"format {version} is newer than this one reads ({FORMAT_VERSION})")
    damaged = f"{folder / MANIFEST}: the export is damaged"
    if manifest.get("checksum") != _checksum(manifest):
        raise InputError(f"{damaged}; it does not match its checksum.")
    with suppress(KeyError, TypeError):  # reported below
        _refuse_newer(manifest, folder)
    try:
        manifest = upgraded_manifest(manifest)
        entries = tuple(Entry(**entry | {"labels": tuple(entry["labels"])}) for entry in manifest["tables"])
        gpus = _gpus_by_name(manifest["gpus"])
        if not all(re.fullmatch("[0-9a-f]{64}", entry.sha256) and entry.gpu in gpus for entry in entries):
            raise ValueError("a table's checksum or GPU is not valid")
        first_gpus = _gpus_by_name(manifest["first_gpus"])
        sections = dict(manifest["sections"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{damaged}; {error}.") from error
    return Export(entries=entries, gpus=gpus, first_gpus=first_gpus, sections=sections, folder=folder)


def read_export(folder: Path) -> Export:
    """Check and read an export. It is held in memory, so that replacing the folder cannot disturb it."""
    export = read_manifest(folder)
    # Nothing replaces the shipped predictor, and start-up should read only the tables that a question needs.
    if folder == SHIPPED:
        return export
    while True:
        try:
            return replace(export, contents={entry.sha256: export.read(entry) for entry in export.entries})
        except InputError:
            # A writer may have switched the manifest meanwhile, and removed the old model files.
            current = read_manifest(folder)
            if _model_files(current) == _model_files(export):
                raise
            export = current


def _model_files(export: Export) -> set[str]:
    return {_table_file(entry) for entry in export.entries}


def is_export(folder: Path) -> bool:
    manifest = folder / MANIFEST
    return manifest.is_file() and f'"{FORMAT}"'.encode() in manifest.read_bytes()[:200]


def refuse_other_folder(folder: Path) -> None:
    """Refuse a place that holds anything but an export."""
    if not folder.exists():
        return
    if folder.is_dir():
        # An interrupted or simultaneous first write leaves model files and no manifest.
        others = [path for path in folder.iterdir() if path.name != _TABLES or not path.is_dir()]
        others += [path for path in folder.glob(f"{_TABLES}/*") if not _is_own(path)]
        if not others or is_export(folder):
            return
    raise InputError(f"{folder}: it exists and is not an opcost export, so it is left alone. Choose another folder.")


def _is_own(path: Path) -> bool:
    return path.name == _LOCK or bool(_OWN_FILE.fullmatch(path.name))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The system frees the lock of a process that is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / _TABLES / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        _logger.warning("%s: waiting for another command that is writing there.", folder)
        try:
            lock.acquire(timeout=_LOCK_TIMEOUT_S)
        except Timeout as error:
            raise InputError(f"{folder}: another command is still writing there, so nothing was written.") from error
    try:
        yield
    finally:
        lock.release()


def _manifest_bytes(export: Export) -> bytes:
    body = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "sections": export.sections,
        "gpus": [asdict(gpu) for _, gpu in sorted(export.gpus.items())],
        "first_gpus": [asdict(gpu) for _, gpu in sorted(export.first_gpus.items())],
        "tables": [asdict(entry) for entry in export.entries],
    }
    # The checksum must be of what a reader will see: lists for tuples, and text for keys.
    manifest = json.loads(json.dumps(body))
    content = (json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1) + "\n").encode()
    if len(content) > MAX_DOCUMENT_BYTES:
        raise InputError(f"the export's {MANIFEST} would pass {MAX_DOCUMENT_BYTES >> 20} MiB. Give fewer runs.")
    return content


def _switch_over(export: Export, folder: Path) -> None:
    tables = folder / _TABLES
    keep = set(tables.iterdir())
    try:
        for entry in export.entries:
            path = folder / _table_file(entry)
            content = export.read(entry)
            if not path.is_file() or path.is_symlink() or path.read_bytes() != content:
                replace_bytes(path, content)
        replace_bytes(folder / MANIFEST, _manifest_bytes(export), scratch=tables)
    except InputError:
        _remove_files_but(keep, tables)
        if not (folder / MANIFEST).exists():  # leave no trace of a first write
            shutil.rmtree(tables, ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()
        raise
    _remove_files_but({folder / name for name in _model_files(export)}, tables)


def _remove_files_but(keep: set[Path], tables: Path) -> None:
    for path in tables.iterdir():
        if path not in keep and _OWN_FILE.fullmatch(path.name):
            path.unlink(missing_ok=True)


def write_export(export: Export, folder: Path, *, check: Callable[[], None] | None = None) -> None:
    """New model files go beside the old ones, and one rename of the manifest switches over.

    So a reader, a full disk or a kill at any moment finds the old export or the new one whole. `check` may refuse
    once the folder is locked; without it, whatever export is there is replaced.
    """
    tables = folder / _TABLES
    try:
        refuse_other_folder(folder)
        if tables.is_symlink():
            raise InputError(f"{tables}: it is a link, so nothing is written through it.")
        tables.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if check is not None:
                check()
            _switch_over(export, folder)
    except OSError as error:
        raise InputError(f"{folder}: the export cannot be written ({error.strerror or error}).") from error
