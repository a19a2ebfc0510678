"""The export folder: `manifest.json`, and one file per model under `tables/`, named by its SHA-256."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from opcost.errors import InputError
from opcost.features.files.text import read_bytes, read_mapping
from opcost.features.gpus import Gpu, gpu_from_mapping
from opcost.features.ops import OPS
from opcost.models.catalog import Entry, StoredTable

FORMAT = "opcost-export"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MAX_MODEL_BYTES = 512 * 2**20
SHIPPED = Path(sys.modules["opcost"].__path__[0]) / "shipped"
_TABLES = "tables"
_OWN_FILE = re.compile(r"[0-9a-f]{20}\.npz|.*\.\d+\.partial")


@dataclass(frozen=True, kw_only=True)
class Export:
    entries: tuple[Entry, ...] = ()
    gpus: Mapping[str, Gpu] = field(default_factory=dict)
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
        entries, gpus, contents = list(self.entries), dict(self.gpus), dict(self.contents)
        for table in tables:
            checksum = hashlib.sha256(table.content).hexdigest()
            entries.append(replace(table.entry, layer=layer, sha256=checksum))
            gpus[table.gpu.name], contents[checksum] = table.gpu, table.content
        return replace(self, entries=tuple(entries), gpus=gpus, contents=contents)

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


def read_export(folder: Path) -> Export:
    """Check and read an export. It is held in memory, so that replacing the folder cannot disturb it."""
    if not (folder / MANIFEST).exists():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder}: not an opcost export; {cause}.")
    manifest = read_mapping(_inside(folder, MANIFEST))
    version = manifest.get("format_version")
    if manifest.get("format") != FORMAT or not isinstance(version, int):
        raise InputError(f"{folder}: not an opcost export; its {MANIFEST} is of another kind or damaged.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder}: export format {version} is newer than this opcost reads ({FORMAT_VERSION}). Upgrade."
        )
    try:
        if manifest["checksum"] != _checksum(manifest):
            raise ValueError("it does not match its checksum")
        entries = tuple(Entry(**entry | {"labels": tuple(entry["labels"])}) for entry in manifest["tables"])
        gpus = {spec["name"]: gpu_from_mapping(spec, "a GPU") for spec in manifest["gpus"]}
        if not all(re.fullmatch("[0-9a-f]{64}", e.sha256) and e.op in OPS and e.gpu in gpus for e in entries):
            raise ValueError("a table's checksum, op or GPU is not valid")
        export = Export(entries=entries, gpus=gpus, sections=dict(manifest["sections"]), folder=folder)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder / MANIFEST}: the export is damaged; {error}.") from error
    # Nothing replaces the shipped predictor, and start-up should read only the tables that a question needs.
    return export if folder == SHIPPED else replace(export, contents={e.sha256: export.read(e) for e in entries})


def check_destination(folder: Path) -> None:
    """Refuse a place that holds anything but an export. Call it before long work, too."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    manifest = folder / MANIFEST
    if manifest.is_file() and f'"{FORMAT}"'.encode() in manifest.read_bytes()[:200]:
        return
    # An interrupted first write leaves model files and no manifest.
    only_tables = (folder / _TABLES).is_dir() and len(list(folder.iterdir())) == 1
    if only_tables and all(_OWN_FILE.fullmatch(path.name) for path in (folder / _TABLES).iterdir()):
        return
    raise InputError(f"{folder}: it exists and is not an opcost export, so it is left alone. Choose another folder.")


def _write_atomically(path: Path, content: bytes, scratch: Path) -> None:
    partial = scratch / f"{path.name}.{os.getpid()}.partial"
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_export(export: Export, folder: Path) -> None:
    """New model files go beside the old ones, and one rename of the manifest switches over.

    So a reader, or a kill at any moment, finds the old export or the new one whole.
    """
    check_destination(folder)
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "sections": export.sections,
        "gpus": [asdict(gpu) for _, gpu in sorted(export.gpus.items())],
        "tables": [asdict(entry) for entry in export.entries],
    }
    manifest = json.loads(json.dumps(manifest))
    tables, is_new = folder / _TABLES, not folder.exists()
    try:
        if tables.is_symlink():
            raise InputError(f"{tables}: it is a link, so nothing is written through it.")
        tables.mkdir(parents=True, exist_ok=True)
        for entry in export.entries:
            _write_atomically(folder / _table_file(entry), export.read(entry), tables)
        text = json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1) + "\n"
        _write_atomically(folder / MANIFEST, text.encode(), tables)
    except OSError as error:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise InputError(f"{folder}: the export cannot be written ({error.strerror}).") from error
    current = {folder / _table_file(entry) for entry in export.entries}
    for path in tables.iterdir():
        if path not in current and _OWN_FILE.fullmatch(path.name):
            path.unlink(missing_ok=True)
