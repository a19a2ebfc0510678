"""Rows as a file that the user named."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from opcost.errors import InputError
from opcost.files.reads import was_read
from opcost.files.writing import replace_file

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet runs a cell that starts like this, unless it is a plain number.
_FORMULA = re.compile(r"(?!([+-]?[\d.,]*([eE][+-]?\d+)?|-inf)\Z)(\s*[=+\-@]|[\t\r])")
_CHUNK_ROWS = 20_000


def check_not_an_input(path: Path) -> None:
    if was_read(path):
        raise InputError(f"{path}: it is an input of this command, which is not overwritten. Choose another name.")


def write_output(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file that the user named. A link is followed, as a shell's `>` would."""
    check_not_an_input(path)
    replace_file(path.resolve() if path.is_symlink() and path.is_file() else path, write)


def _defused(cell: object) -> object:
    return f"'{cell}" if _FORMULA.match(str(cell)) else cell


def delimited_chunks(rows: pd.DataFrame, separator: str = ",") -> Iterator[str]:
    names = [str(_defused(name)) for name in rows.columns]
    for start in range(0, max(len(rows), 1), _CHUNK_ROWS):
        chunk = rows.iloc[start : start + _CHUNK_ROWS].copy()
        for name, cells in chunk.select_dtypes(exclude=["number", "bool"]).items():
            if any(map(_FORMULA.match, map(str, cells.astype("str").unique().tolist()))):
                chunk[name] = cells.astype(object).map(_defused)
        yield chunk.to_csv(index=False, sep=separator, header=names if start == 0 else False)


def _write_delimited(rows: pd.DataFrame, path: Path, separator: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(delimited_chunks(rows, separator))


def for_json(rows: pd.DataFrame) -> pd.DataFrame:
    """JSON has no infinity, and `null` would turn an unpaced request rate into a blank."""
    return rows.replace(math.inf, "inf")


def write_rows(rows: pd.DataFrame, path: Path) -> None:
    writers: dict[str, Callable[[Path], object]] = {
        ".json": lambda file: for_json(rows).to_json(file, orient="records", indent=1),
        ".jsonl": lambda file: for_json(rows).to_json(file, orient="records", lines=True),
        ".parquet": lambda file: rows.to_parquet(file, index=False),
        ".tsv": lambda file: _write_delimited(rows, file, "\t"),
    }
    write_output(path, writers.get(path.suffix.lower(), lambda file: _write_delimited(rows, file, ",")))
