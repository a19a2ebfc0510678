"""CSV, TSV, aligned text, Parquet, JSON Lines and xlsx, told apart by their content."""

from __future__ import annotations

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from opcost.errors import InputError
from opcost.features.files.nccl_tests import is_nccl_tests, read_nccl_tests
from opcost.features.files.sheet import Sheet, header_key
from opcost.features.files.text import MAX_TABLE_BYTES, decode, parse_json_values, read_bytes

MAX_ROWS = 20_000_000
_TITLE_ROWS = 50
_SEPARATORS = (",", "\t", ";", "|", " ")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx", ".log", ".out", ".dat", "")
_NumberedRows = Sequence[tuple[int, Sequence[Any]]]


def read_sheet(path: Path, known_headers: Collection[str]) -> Sheet:
    """Read one table. `known_headers` tells the header from a title above it."""
    content = read_bytes(path)
    if content.startswith(b"PAR1"):
        sheet = _read_parquet(content, path)
    elif content.startswith(b"PK\x03\x04"):
        sheet = _read_xlsx(content, path, known_headers)
    else:
        text = decode(content, path)
        if re.match(r"\s*(\[\s*)?\{", text):
            sheet = _read_json_lines(text, path)
        elif is_nccl_tests(text):
            sheet = read_nccl_tests(text, path)
        else:
            sheet = _read_delimited(text, path, known_headers)
    if sheet.cells.empty:
        raise InputError(f"{path}: there are no rows below the header.")
    return sheet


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
        passed_over += sorted(set(files) - set(matching))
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


def _read_xlsx(content: bytes, path: Path, known_headers: Collection[str]) -> Sheet:
    import openpyxl

    try:
        unpacked_bytes = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if unpacked_bytes > MAX_TABLE_BYTES:
            raise InputError(f"{path}: it unpacks to over the limit of {MAX_TABLE_BYTES / 2**20:,.0f} MiB.")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        tabs = {tab.title: list(enumerate(tab.iter_rows(values_only=True), start=1)) for tab in book.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path}: not a readable xlsx workbook; it may be damaged or cut short.") from error
    scores = {title: _find_header(rows, known_headers)[0] for title, rows in tabs.items()}
    best = [title for title, score in scores.items() if score == max(scores.values())]
    # Tabs with the same header are one table.
    sheet = _to_sheet(tabs[best[0]], str(path), known_headers)
    for title in best[1:]:
        more = _to_sheet(tabs[title], f"{path}, sheet '{title}'", known_headers)
        if list(more.cells.columns) != list(sheet.cells.columns):
            raise InputError(f"{path}: sheets '{best[0]}' and '{title}' hold different tables; save one per file.")
        sheet = Sheet(sheet.origin, pd.concat([sheet.cells, more.cells]), sheet.skipped + more.skipped)
    sheet.skipped.update({f"on sheet '{title}'": len(rows) for title, rows in tabs.items() if title not in best})
    return sheet


def _read_json_lines(text: str, path: Path) -> Sheet:
    values: list[tuple[int, Any]] = parse_json_values(text, path)
    if len(values) == 1 and isinstance(values[0][1], list):
        values = list(enumerate(values[0][1], start=1))
    for line, record in values:
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {line}: expected an object of columns and values.")
    records = [{key: _cell_text(value) for key, value in record.items()} for _, record in values]
    return Sheet(str(path), pd.DataFrame(records, index=[line for line, _ in values], dtype="str").fillna(""))


def _split(text: str, separator: str, path: Path, limit: int = MAX_ROWS) -> list[tuple[int, list[str]]]:
    lines = io.StringIO(text)
    source = (line.strip().replace("\t", " ") + "\n" for line in lines) if separator == " " else lines
    reader = csv.reader(source, delimiter=separator, skipinitialspace=separator != "\t")
    try:
        return [(reader.line_num, row) for _, row in zip(range(limit), reader, strict=False)]
    except csv.Error as error:
        raise InputError(f"{path}, row {reader.line_num}: {error}; is a quote left open?") from error


def _read_delimited(text: str, path: Path, known_headers: Collection[str]) -> Sheet:
    if text.count("\n") > MAX_ROWS:
        raise InputError(f"{path}: there are more rows than the limit of {MAX_ROWS:,}.")
    head = text[:65536]
    separator = max(_SEPARATORS, key=lambda mark: _separator_score(head, mark, path, known_headers))
    rows = _split(text, separator, path)
    width = len(rows[_find_header(rows, known_headers)[1]][1])
    last_number, last = rows[-1]
    if not text.endswith("\n") and any(last) and len(last) < width and not last[0].startswith("#"):
        raise InputError(f"{path}, row {last_number}: the file is cut short; {len(last)} of {width} cells are there.")
    return _to_sheet(rows, str(path), known_headers)


def _separator_score(head: str, separator: str, path: Path, known_headers: Collection[str]) -> tuple[bool, int]:
    score = _find_header(_split(head, separator, path, _TITLE_ROWS), known_headers)[0]
    # Spaces also split titles and headers such as `batch size`, so they are the last resort.
    return score >= 2 and separator != " ", score


def _find_header(rows: _NumberedRows, known_headers: Collection[str]) -> tuple[int, int]:
    """Return (known names in the header, its position)."""
    scores = [len({header_key(cell) for cell in row} & set(known_headers)) for _, row in rows[:_TITLE_ROWS]] or [0]
    return max(scores), scores.index(max(scores))


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        # `1.234` could be misread as grouped thousands; a fourth decimal settles it.
        return re.sub(r"^(\d+\.\d{3})$", r"\g<1>0", str(int(value)) if value.is_integer() else repr(value))
    return "" if value is None else str(value).strip()


def _to_sheet(rows: _NumberedRows, origin: str, known_headers: Collection[str]) -> Sheet:
    score, position = _find_header(rows, known_headers)
    if score == 0:
        raise InputError(f"{origin}: no header with known column names in the first {_TITLE_ROWS} rows.")
    header = [_cell_text(cell).lstrip("# ") for cell in rows[position][1]]
    keys = [header_key(name) for name in header]
    above = [[_cell_text(cell) for cell in row] for _, row in rows[:position]]
    skipped = Counter("above the header" for row in above if any(row))
    numbers, body = [], []
    for number, raw in rows[position + 1 :]:
        row = [_cell_text(cell) for cell in raw]
        if reason := _reason_to_skip(row, keys, above):
            skipped[reason] += 1
        elif any(row[len(header) :]):
            cause = f"{len(row)} cells under a header of {len(header)}; is a separator inside a value?"
            raise InputError(f"{origin}, row {number}: {cause}")
        elif _is_other_header(row, keys):
            raise InputError(f"{origin}, row {number}: a second header with other columns; split the file there.")
        else:
            numbers.append(number)
            body.append((row + [""] * len(header))[: len(header)])
    cells = pd.DataFrame(body, index=numbers, columns=_unique_names(header, known_headers, origin), dtype="str")
    unused = [name for name, given in zip(cells.columns, header, strict=True) if not given and not any(cells[name])]
    return Sheet(origin, cells.drop(columns=unused), skipped)


def _reason_to_skip(row: list[str], keys: list[str], above: list[list[str]]) -> str | None:
    if not any(row):
        return "blank"
    if header_key(row[0]) == keys[0] and [header_key(cell) for cell in row] == keys:
        return "repeated header"
    if row[0].startswith(("#", "```")) or row in above or re.fullmatch(r"[-=: ]+", "".join(row)):
        return "comment"
    return None


def _is_other_header(row: list[str], keys: list[str]) -> bool:
    return row[0][:1].isalpha() and header_key(row[0]) in keys and sum(header_key(cell) in keys for cell in row) > 2


def _unique_names(header: list[str], known_headers: Collection[str], origin: str) -> list[str]:
    names: list[str] = []
    for position, name in enumerate(header, start=1):
        if name in names and header_key(name) in known_headers:
            raise InputError(f"{origin}: the column '{name}' appears twice.")
        names.append(name if name and name not in names else f"{name or 'column'}_{position}")
    return names
