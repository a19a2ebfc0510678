"""Write an export into a user's folder without losing what they made there before."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opcost.errors import InputError
from opcost.models.catalog import Entry
from opcost.models.export import KEPT_RUNS, MANIFEST, Export, read_manifest, refuse_other_folder, write_export

_CALIBRATIONS = "_calibrations"
_NAMES_SHOWN = 3
_WITHOUT_RUNS = " (stored without its runs)"


def calibrations(export: Export) -> dict[tuple[str, str], object]:
    """By section and scope."""
    return {
        (section, scope): values
        for section, by_scope in export.sections.items()
        if section.endswith(_CALIBRATIONS) and isinstance(by_scope, Mapping)
        for scope, values in by_scope.items()
    }


def kept_record(export: Export, section: str, scope: str) -> dict[str, Any]:
    """A calibration's `runs`, and its `start` if it grew from one that has none. Empty before format 3."""
    return dict(export.sections.get(KEPT_RUNS, {}).get(section, {}).get(scope, {}))


def run_keys(*runs: Mapping[str, Any]) -> set[str]:
    """Two runs are one if they share a key: their figures, to a printed table's digits, and their place or settings."""
    return {
        json.dumps([{name: round(value, 2) for name, value in run["measured"].items()}, run[part]], sort_keys=True)
        for run in runs
        for part in ("place", "settings")
    }


def _lost_tables(present: Export, new: Export, planned: Sequence[Entry] = ()) -> list[str]:
    """A table is not lost if the same rows are fitted again, as a `planned` one of its size may be."""
    if present.sections.get("data_fingerprint", "") == new.sections.get("data_fingerprint"):
        return []
    kept = {(entry.name, entry.sha256) for entry in new.entries}
    alike = {(entry.name, entry.rows, entry.labels) for entry in planned}
    return [
        f"the table '{entry.name}' ({entry.rows:,} rows)"
        for entry in reversed(present.entries)
        if (entry.name, entry.sha256) not in kept and (entry.name, entry.rows, entry.labels) not in alike
    ]


def _lost_calibrations(present: Export, new: Export) -> list[str]:
    """A calibration is not lost if the new export has the same, or one fitted to all of its runs."""
    written = calibrations(new)
    lost = []
    for (section, scope), values in calibrations(present).items():
        name = f"the {section.removesuffix(_CALIBRATIONS)} calibration of {scope}"
        before, after = (kept_record(export, section, scope).get("runs", []) for export in (present, new))
        keys = run_keys(*after)
        if not all(run_keys(run) & keys for run in before):
            lost.append(name)
        elif not before and values != written.get((section, scope)):
            lost.append(name + _WITHOUT_RUNS * bool(after))
    return lost


def _present(folder: Path) -> Export:
    if not (folder / MANIFEST).exists():
        return Export()
    try:
        return read_manifest(folder)
    except InputError as error:
        raise InputError(f"{error} It is left alone: choose another folder, or give --overwrite.") from error


def _refuse_losing(lost: list[str], folder: Path) -> None:
    if not lost:
        return
    named = ", ".join(lost[:_NAMES_SHOWN])
    if len(lost) > _NAMES_SHOWN:
        named += f" and {len(lost) - _NAMES_SHOWN} more"
    elsewhere = " and another --out" if any(name.endswith(_WITHOUT_RUNS) for name in lost) else ""
    raise InputError(
        f"{folder}: writing there would lose {named}, which an earlier or a simultaneous command put there."
        f" To add to that export, give --base {folder}{elsewhere}. To replace it, give --overwrite."
    )


def check_destination(
    folder: Path, *, base: Export | None = None, fitted: Sequence[Entry] = (), overwrite: bool = False
) -> None:
    """Before long work, refuse what `save_export` is already sure to refuse.

    `base` is the export that the command starts from, and `fitted` the tables that it will add.
    """
    refuse_other_folder(folder)
    if overwrite or base is None:
        return
    present = _present(folder)
    new = base.with_sections(data_fingerprint=None) if fitted else base
    lost = _lost_tables(present, new, fitted)
    if fitted:  # a fit makes no calibration
        lost += _lost_calibrations(present, base)
    _refuse_losing(lost, folder)


def save_export(export: Export, folder: Path, *, overwrite: bool = False) -> None:
    """Write `export`, unless a table, a calibration or a measured run in `folder` would be lost.

    The check runs under the folder's lock, so of two writers the second sees what the first wrote.
    """

    def check() -> None:
        present = _present(folder)
        _refuse_losing(_lost_tables(present, export) + _lost_calibrations(present, export), folder)

    write_export(export, folder, check=None if overwrite else check)
