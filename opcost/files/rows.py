"""Rows of cells to a sheet: find the header, set aside what is not data, and store the rest compactly."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from opcost.errors import InputError
from opcost.files.sheet import Sheet, header_key

TITLE_ROWS = 50
# A cell takes about 60 bytes as a Python string and 12 in a column, so only this many rows are strings at a time.
CHUNK_ROWS = 20_000
_NUMBER = re.compile(r"[\d.,]+")
_RULE = re.compile(r"[-=: ]+")
# The number that an editor shows, and the cells.
NumberedRow = tuple[int, Sequence[Any]]


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _join_units(row: list[str]) -> list[str]:
    """Spaces split `Latency (ms)` in two."""
    cells: list[str] = []
    for cell in row:
        if cells and re.fullmatch(r"\(.*\)|\[.*\]", cell):
            cells[-1] += f" {cell}"
        else:
            cells.append(cell)
    return cells


def split_rows(text: str, separator: str, path: Path) -> Iterator[NumberedRow]:
    aligned = separator == " "
    lines = (line.strip().replace("\t", " ") + "\n" for line in _lines(text)) if aligned else _lines(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
    try:
        for row in reader:
            yield reader.line_num, _join_units(row) if aligned else row
    except csv.Error as error:
        raise InputError(f"{path}, row {reader.line_num}: {error}; is a quote left open?") from error


def find_header(rows: Sequence[NumberedRow], known_headers: Collection[str]) -> tuple[int, int]:
    """Return (known names in the header, its position)."""
    scores = [len({header_key(cell) for cell in row} & set(known_headers)) for _, row in rows[:TITLE_ROWS]] or [0]
    return max(scores), scores.index(max(scores))


def cell_text(value: object) -> str:
    if isinstance(value, float):
        # `1.234` could be misread as grouped thousands; a fourth decimal settles it.
        return re.sub(r"^(\d+\.\d{3})$", r"\g<1>0", str(int(value)) if value.is_integer() else repr(value))
    return "" if value is None else str(value).strip()


@dataclass
class _Layout:
    """What the top of a table says about the rows below."""

    origin: str
    keys: list[str]
    above: list[list[str]]
    # Whether the first column is the user's own, so that a cell there may start with `#`.
    starts_with_label: bool
    skipped: Counter[str] = field(default_factory=Counter)
    _first_keys: dict[str, str] = field(default_factory=dict)

    def _first_key(self, row: list[str]) -> str:
        if row[0] not in self._first_keys:
            if len(self._first_keys) > CHUNK_ROWS:
                self._first_keys.clear()
            self._first_keys[row[0]] = header_key(row[0])
        return self._first_keys[row[0]]

    def _is_comment(self, row: list[str]) -> bool:
        if row[0].startswith("#"):
            is_full = len(row) == len(self.keys) and any(_NUMBER.fullmatch(cell) for cell in row[1:])
            return not (self.starts_with_label and is_full)
        is_rule = row[0][:1] in "-=: " and _RULE.fullmatch("".join(row)) is not None
        return is_rule or row[0].startswith("```") or row in self.above

    def _reason_to_skip(self, row: list[str]) -> str | None:
        if not any(row):
            return "blank"
        if self._first_key(row) == self.keys[0] and [header_key(cell) for cell in row] == self.keys:
            return "repeated header"
        return "comment" if self._is_comment(row) else None

    def _check(self, number: int, row: list[str]) -> None:
        if any(row[len(self.keys) :]):
            cause = f"{len(row)} cells under a header of {len(self.keys)}; is a separator inside a value?"
            raise InputError(f"{self.origin}, row {number}: {cause}")
        starts_like_header = row[0][:1].isalpha() and self._first_key(row) in self.keys
        if starts_like_header and sum(header_key(cell) in self.keys for cell in row) > 2:
            raise InputError(f"{self.origin}, row {number}: a second header with other columns; split the file there.")

    def data_rows(self, rows: Iterable[NumberedRow]) -> Iterator[tuple[int, list[str]]]:
        """Each with as many cells as the header."""
        width = len(self.keys)
        for number, raw in rows:
            row = [cell.strip() if type(cell) is str else cell_text(cell) for cell in raw]
            if reason := self._reason_to_skip(row):
                self.skipped[reason] += 1
                continue
            self._check(number, row)
            yield number, row if len(row) == width else (row + [""] * width)[:width]


def _unique_names(header: list[str], known_headers: Collection[str], origin: str) -> list[str]:
    names: list[str] = []
    for position, name in enumerate(header, start=1):
        if name in names and header_key(name) in known_headers:
            raise InputError(f"{origin}: the column '{name}' appears twice.")
        unique = name
        while not unique or unique in names:
            unique = f"{unique or 'column'}_{position}"
        names.append(unique)
    return names


def _has_unnamed_index(header: list[str], below: Sequence[NumberedRow]) -> bool:
    """pandas prints a table's row numbers under no heading."""
    rows = [row for _, row in below if len(row) > len(header)]
    if not rows or any(len(row) != len(header) + 1 or not cell_text(row[-1]) for row in rows):
        return False
    return [cell_text(row[0]) for row in rows[:2]] == ["0", "1"][: len(rows)]


def to_sheet(rows: Iterable[NumberedRow], origin: str, known_headers: Collection[str]) -> Sheet:
    """`known_headers` tells the header from a title above it."""
    remaining = iter(rows)
    top = list(islice(remaining, TITLE_ROWS + 2))
    score, position = find_header(top, known_headers)
    if score == 0:
        raise InputError(f"{origin}: no header with known column names in the first {TITLE_ROWS} rows.")
    header = [cell_text(cell).lstrip("# ") for cell in top[position][1]]
    if _has_unnamed_index(header, top[position + 1 :]):
        header.insert(0, "row")
    keys = [header_key(name) for name in header]
    above = [[cell_text(cell) for cell in row] for _, row in top[:position]]
    layout = _Layout(origin, keys, above, starts_with_label=keys[0] not in known_headers)
    layout.skipped.update("above the header" for row in above if any(row))
    names = _unique_names(header, known_headers, origin)
    body = layout.data_rows(chain(top[position + 1 :], remaining))
    chunks = []
    while chunk := list(islice(body, CHUNK_ROWS)):
        numbers, cells = zip(*chunk, strict=True)
        columns = [pd.array(column, dtype="str") for column in zip(*cells, strict=True)]
        chunks.append(pd.DataFrame(dict(zip(names, columns, strict=True)), index=list(numbers)))
    table = pd.concat(chunks) if chunks else pd.DataFrame(columns=names, dtype="str")
    unused = [name for name, given in zip(names, header, strict=True) if not given and (table[name] == "").all()]
    title = " ".join(cell for row in above for cell in row)
    return Sheet(origin, table.drop(columns=unused), layout.skipped, title)
