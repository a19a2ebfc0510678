"""CSV, TSV, aligned text, Parquet, JSON Lines and xlsx, told apart by their content."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from opcost.errors import InputError
from opcost.files.nccl_tests import is_nccl_tests, read_nccl_tests
from opcost.files.op_tables.collected import SPEC_FILE
from opcost.files.rows import CHUNK_ROWS, TITLE_ROWS, NumberedRow, cell_text, find_header, split_rows, to_sheet
from opcost.files.sheet import Sheet
from opcost.files.text import MAX_TABLE_BYTES, decode, json_text, json_values, read_bytes

MAX_ROWS = 20_000_000
PARQUET_MARK = b"PAR1"
XLSX_MARK = b"PK\x03\x04"
_SEPARATORS = ",\t;|"
_HEAD_CHARACTERS = 65536
_SAMPLED_ROWS = 10
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx", ".log", ".out", ".dat", "")


def read_sheet(path: Path, known_headers: Collection[str]) -> Sheet:
    """Read one table. `known_headers` tells the header from a title above it."""
    return parse_sheet(read_bytes(path), path, known_headers)


def parse_sheet(content: bytes, path: Path, known_headers: Collection[str]) -> Sheet:
    if content.startswith(PARQUET_MARK):
        sheet = _read_parquet(content, path)
    elif content.startswith(XLSX_MARK):
        sheet = _read_xlsx(content, path, known_headers)
    else:
        sheet = _read_text(decode(content, path), path, known_headers)
    if sheet.cells.empty:
        raise InputError(f"{path}: there are no rows below the header.")
    return sheet


def _read_text(text: str, path: Path, known_headers: Collection[str]) -> Sheet:
    if (json_part := json_text(text)) is not None:
        return _read_json_lines(json_part, path)
    if is_nccl_tests(text):
        return read_nccl_tests(text, path)
    return _read_delimited(text, path, known_headers)


def find_files(paths: Iterable[Path], suffixes: Collection[str] = _TABLE_SUFFIXES) -> tuple[list[Path], list[Path]]:
    """Expand folders. Returns the files to read, and those passed over for their suffix."""
    chosen, passed_over = [], []
    for path in paths:
        if not path.is_dir():
            chosen.append(path)
            continue
        files = [file for file in sorted(path.rglob("*")) if file.is_file() and not _is_hidden(file.relative_to(path))]
        matching = [file for file in files if file.suffix.lower() in suffixes and not _is_prose(file)]
        if not matching:
            raise InputError(f"{path}: the folder holds no {', '.join(filter(None, suffixes))} file.")
        chosen += matching
        passed_over += sorted(file for file in set(files) - set(matching) if file.name != SPEC_FILE)
    return list(dict.fromkeys(chosen)), passed_over


def _is_hidden(relative: Path) -> bool:
    return any(part.startswith((".", "~$", "__")) for part in relative.parts)


def _is_prose(file: Path) -> bool:
    return file.stem.upper() in ("README", "LICENSE", "NOTICE", "NOTES")


def _read_parquet(content: bytes, path: Path) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        if file.metadata.num_rows > MAX_ROWS:
            raise InputError(f"{path}: {file.metadata.num_rows:,} rows are over the limit of {MAX_ROWS:,}.")
        cells = file.read().to_pandas()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: the Parquet file is damaged or cut short.") from error
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    return Sheet(str(path), cells)


def workbook_tabs(content: bytes, path: Path) -> dict[str, list[NumberedRow]]:
    import openpyxl

    try:
        unpacked_bytes = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if unpacked_bytes > MAX_TABLE_BYTES:
            raise InputError(f"{path}: it unpacks to over the limit of {MAX_TABLE_BYTES / 2**20:,.0f} MiB.")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        return {tab.title: list(enumerate(tab.iter_rows(values_only=True), start=1)) for tab in book.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path}: not a readable xlsx workbook; it may be damaged or cut short.") from error


def _read_xlsx(content: bytes, path: Path, known_headers: Collection[str]) -> Sheet:
    tabs = workbook_tabs(content, path)
    if not tabs:
        raise InputError(f"{path}: the workbook has no sheet of cells.")
    scores = {title: find_header(rows, known_headers)[0] for title, rows in tabs.items()}
    best = [title for title, score in scores.items() if score == max(scores.values())]
    # Tabs with the same header are one table.
    sheet = to_sheet(tabs[best[0]], str(path), known_headers)
    for title in best[1:]:
        more = to_sheet(tabs[title], f"{path}, sheet '{title}'", known_headers)
        if list(more.cells.columns) != list(sheet.cells.columns):
            raise InputError(f"{path}: sheets '{best[0]}' and '{title}' hold different tables; save one per file.")
        sheet = Sheet(sheet.origin, pd.concat([sheet.cells, more.cells]), sheet.skipped + more.skipped)
    sheet.skipped.update({f"on sheet '{title}'": len(rows) for title, rows in tabs.items() if title not in best})
    return sheet


def _json_records(text: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    for line, value in json_values(text, path):
        for row, record in enumerate(value, start=1) if isinstance(value, list) else [(line, value)]:
            if not isinstance(record, dict):
                raise InputError(f"{path}, row {row}: expected an object of columns and values.")
            yield row, {key: cell_text(cell) for key, cell in record.items()}


def _read_json_lines(text: str, path: Path) -> Sheet:
    records = _json_records(text, path)
    chunks = []
    while chunk := list(islice(records, CHUNK_ROWS)):
        numbers, cells = zip(*chunk, strict=True)
        chunks.append(pd.DataFrame(list(cells), index=list(numbers), dtype="str"))
    return Sheet(str(path), pd.concat(chunks).fillna("").astype("str"))


def _separator(text: str, known_headers: Collection[str]) -> str:
    """It is detected from the header on, since a title follows no dialect."""
    from clevercsv import Detector

    lines = text[:_HEAD_CHARACTERS].split("\n")
    names, header = find_header([(0, re.split(f"[{_SEPARATORS}]", line)) for line in lines], known_headers)
    # Spaces also split titles and headers such as `batch size`, so they are the last resort.
    if names < 2 and find_header([(0, line.split()) for line in lines], known_headers)[0] > names:
        return " "
    dialect = Detector().detect("\n".join(lines[header : header + _SAMPLED_ROWS]), delimiters=list(_SEPARATORS))
    return (dialect and dialect.delimiter) or ","


def _check_ending(text: str, separator: str, path: Path, known_headers: Collection[str]) -> None:
    """A last line without its line end may have lost cells too."""
    last_line = text[text.rfind("\n") + 1 :]
    if not last_line.strip() or last_line.lstrip().startswith(("#", "```")) or last_line.count('"') % 2:
        return
    top = list(islice(split_rows(text, separator, path), TITLE_ROWS))
    width = len(top[find_header(top, known_headers)[1]][1])
    _, last = next(split_rows(last_line, separator, path))
    if any(last) and len(last) < width:
        row = text.count("\n") + 1
        raise InputError(f"{path}, row {row}: the file is cut short; {len(last)} of {width} cells are there.")


def _read_delimited(text: str, path: Path, known_headers: Collection[str]) -> Sheet:
    if text.count("\n") > MAX_ROWS:
        raise InputError(f"{path}: there are more rows than the limit of {MAX_ROWS:,}.")
    separator = _separator(text, known_headers)
    sheet = to_sheet(split_rows(text, separator, path), str(path), known_headers)
    _check_ending(text, separator, path, known_headers)
    return sheet
