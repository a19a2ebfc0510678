"""Write an export into a user's folder without losing what they made there before."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from opcost.errors import InputError
from opcost.models.catalog import Entry
from opcost.models.export import MANIFEST, Export, read_manifest, refuse_other_folder, write_export

_CALIBRATIONS = "_calibrations"
_NAMES_SHOWN = 3


def calibrations(export: Export) -> dict[str, object]:
    """By a name to show, such as "the serving calibration of h100_sxm/vllm"."""
    return {
        f"the {section.removesuffix(_CALIBRATIONS)} calibration of {scope}": values
        for section, by_scope in export.sections.items()
        if section.endswith(_CALIBRATIONS) and isinstance(by_scope, Mapping)
        for scope, values in by_scope.items()
    }


def _lost_tables(present: Export, base: Export, fitted: Sequence[Entry]) -> list[str]:
    """A table is not lost if the base has it, or if it is being fitted again with all its dtypes."""
    kept = {(entry.name, entry.sha256) for entry in base.entries}
    refitted = {entry.name: set(entry.labels) for entry in fitted}
    return [
        f"the table '{entry.name}'"
        for entry in reversed(present.entries)
        if (entry.name, entry.sha256) not in kept and not set(entry.labels) <= refitted.get(entry.name, set())
    ]


def _lost_calibrations(present: Export, base: Export, new: Export) -> list[str]:
    """A calibration is not lost if the new export has the same, or one that this command made in its place."""
    inherited = calibrations(base)
    written = calibrations(new)
    remade = {name for name, values in written.items() if values != inherited.get(name)}
    return [
        name for name, values in calibrations(present).items() if name not in remade and values != written.get(name)
    ]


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
    raise InputError(
        f"{folder}: writing there would lose {named}, which an earlier or a simultaneous command put there."
        f" To add to that export, give --base {folder}. To replace it, give --overwrite."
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
    lost = _lost_tables(present, base, fitted)
    if fitted:  # a fit makes no calibration
        lost += _lost_calibrations(present, base, base)
    _refuse_losing(lost, folder)


def save_export(export: Export, folder: Path, *, base: Export, overwrite: bool = False) -> None:
    """Write `export`, which this command made from `base`, unless a table or calibration in `folder` would be lost.

    The check runs under the folder's lock, so of two writers the second sees what the first wrote.
    """

    def check() -> None:
        present = _present(folder)
        inherited = {(entry.layer, entry.sha256) for entry in base.entries}
        fitted = [entry for entry in export.entries if (entry.layer, entry.sha256) not in inherited]
        _refuse_losing(_lost_tables(present, export, fitted) + _lost_calibrations(present, base, export), folder)

    write_export(export, folder, check=None if overwrite else check)
