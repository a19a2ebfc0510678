"""Rows as a file that the user named."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from opcost.errors import InputError
from opcost.files.reads import was_read
from opcost.files.writing import replace_file

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet runs a cell that starts like this, unless it is a plain number.
_FORMULA_START = r"\s*[=+\-@]|[\t\r]"
_PLAIN_NUMBER = r"[+-]?[\d.,]*(?:[eE][+-]?\d+)?|-inf"
_CHUNK_ROWS = 20_000


def check_not_an_input(path: Path) -> None:
    if was_read(path):
        raise InputError(f"{path}: it is an input of this command, which is not overwritten. Choose another name.")


def write_output(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file that the user named. A link is followed, as a shell's `>` would."""
    check_not_an_input(path)
    replace_file(path.resolve() if path.is_symlink() and path.is_file() else path, write)


def _defused(cells: pd.Series) -> pd.Series:
    text = cells.astype("str")
    is_formula = text.str.match(_FORMULA_START) & ~text.str.fullmatch(_PLAIN_NUMBER)
    return cells.mask(is_formula, "'" + text) if is_formula.any() else cells


def delimited_chunks(rows: pd.DataFrame, separator: str = ",") -> Iterator[str]:
    import pandas as pd

    names = _defused(pd.Series(rows.columns, dtype=object)).tolist()
    for start in range(0, max(len(rows), 1), _CHUNK_ROWS):
        chunk = rows.iloc[start : start + _CHUNK_ROWS].copy()
        for name in chunk.select_dtypes(exclude=["number", "bool"]):
            chunk[name] = _defused(chunk[name]).astype(object)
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
