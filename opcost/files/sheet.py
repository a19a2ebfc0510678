"""A table as a file held it, with the place of each cell for error messages."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats

BLANK_WORDS = ("", "nan", "na", "n/a", "null", "none", "-", "#n/a")
_MAX_WHOLE_NUMBER = 2**40
# A mark is surely decimal unless it could also be separating thousands.
_SURELY_DECIMAL = r"[+-]?(?:(?:0|\d{{4,}})?{mark}\d+|[\d{other}]*{mark}(?:\d{{1,2}}|\d{{4,}})|\d+{other}[\d{other}]+{mark}\d+)(?:[eE][+-]?\d+)?"  # noqa: E501
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{mark}\d*)?"


def header_key(header: object) -> str:
    """`Latency (µs)` and `batchSize` become `latency_us` and `batch_size`."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", unicodedata.normalize("NFKC", str(header))).lower()
    return re.sub(r"[^a-z0-9]+", "_", text.replace("\u03bc", "u")).strip("_")


def _has_decimal(cells: pd.Series, mark: str) -> bool:
    other = "," if mark == "." else "."
    return bool(cells.str.fullmatch(_SURELY_DECIMAL.format(mark=re.escape(mark), other=re.escape(other))).any())


@dataclass(frozen=True)
class Sheet:
    """`cells` keeps the file's headers, and is indexed by the row numbers that an editor shows."""

    origin: str
    cells: pd.DataFrame
    skipped: Counter[str] = field(default_factory=Counter)
    # The text above the header.
    title: str = ""

    def headers(self, aliases: Mapping[str, str]) -> dict[str, str]:
        """Map each canonical column name to the file's header. An exact name beats an alias."""
        exact: dict[str, str] = {}
        for header in self.cells.columns:
            key = header_key(header)
            if key in exact and key in aliases:
                raise InputError(f"{self.origin}: columns '{exact[key]}' and '{header}' have the same name.")
            exact[key] = header
        found = {key: header for key, header in exact.items() if aliases.get(key) == key}
        for key, header in exact.items():
            if key in aliases and aliases[key] not in exact and found.setdefault(aliases[key], header) != header:
                raise InputError(f"{self.origin}: columns '{found[aliases[key]]}' and '{header}' mean the same.")
        return found

    def select(self, rows: object) -> Sheet:
        return Sheet(self.origin, self.cells.iloc[np.flatnonzero(np.asarray(rows))], self.skipped, self.title)

    def without(self, key: str) -> Sheet:
        kept = [header for header in self.cells.columns if header_key(header) != key]
        return Sheet(self.origin, self.cells[kept], self.skipped, self.title)

    def error(self, bad_rows: object, header: str | None, cause: str) -> InputError:
        """Name the first bad row. `{value}` in `cause` stands for its cell."""
        positions = np.flatnonzero(np.asarray(bad_rows))
        place = f"{self.origin}, row {self.cells.index[positions[0]]}"
        if header is not None:
            place += f", column '{header}'"
            cause = cause.replace("{value}", f"'{str(self.cells[header].iloc[positions[0]])[:60]}'")
        more = f" {len(positions):,} rows have this problem." if len(positions) > 1 else ""
        return InputError(f"{place}: {cause.rstrip('.')}{'' if cause.endswith('?') else '.'}{more}")

    def labels(self, header: str | None, convert: Callable[[str], str], default: str = "") -> pd.Series:
        """Convert each distinct label once. Blank cells, and an absent column, give `default`."""
        if header is None:
            return pd.Series(default, index=self.cells.index, dtype="str")
        codes, distinct = pd.factorize(self.cells[header], use_na_sentinel=False)
        converted = []
        for code, value in enumerate(distinct):
            text = "" if pd.isna(value) else " ".join(unicodedata.normalize("NFKC", str(value)).split())
            try:
                converted.append(default if text.lower() in BLANK_WORDS else convert(text))
            except InputError as error:
                raise self.error(codes == code, header, str(error)) from error
        return pd.Series(pd.array(converted, dtype="str").take(codes), index=self.cells.index)

    def numbers(self, header: str, *, whole: bool = False, infinite: bool = False) -> Floats:
        """Parse a column of numbers that are not negative. Blank cells give NaN."""
        column = self.cells[header]
        if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
            values = column.to_numpy(dtype=float, na_value=np.nan)
        else:
            values = self._parse(header, whole)
        if not infinite:
            self._reject(np.isinf(values), header, "{value} is not a finite number")
        self._reject(values < 0, header, "{value} is negative")
        if whole:
            self._reject(values % 1 > 0, header, "{value} is not a whole number")
            self._reject(values > _MAX_WHOLE_NUMBER, header, f"{{value}} is over the limit of {_MAX_WHOLE_NUMBER:,}")
        return values

    def _reject(self, bad_rows: object, header: str, cause: str) -> None:
        if np.any(np.asarray(bad_rows)):
            raise self.error(bad_rows, header, cause)

    def _text(self, header: str) -> pd.Series:
        text = self.cells[header].astype("str").fillna("").str.strip().str.replace("\u2212", "-")
        grouped = text.str.fullmatch("[+-]?\\d{1,3}(?:[ '_\u2019\u00a0\u202f]\\d{3})+(?:[.,]\\d*)?")
        return text.mask(grouped, text.str.replace("[ '_\u2019\u00a0\u202f]", "", regex=True))

    def _decimal_mark(self, header: str, text: pd.Series, whole: bool) -> str:
        if _has_decimal(text, ","):
            return ","
        ambiguous = text.str.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
        if not ambiguous.any() or _has_decimal(text, "."):
            return "."
        others = [self._text(other) for other in self.cells.columns if "version" not in header_key(other)]
        if any(_has_decimal(other, ",") for other in others):
            return ","
        if not whole:
            cause = "{value} could have a decimal comma or a thousands separator; write it with a decimal point"
            self._reject(ambiguous & text.str.contains(","), header, cause)
        elif not any(_has_decimal(other, ".") for other in others):
            cause = "{value} could have a decimal point or a thousands separator; write it with digits alone"
            self._reject(ambiguous & text.str.contains(".", regex=False), header, cause)
        return "."

    def _parse(self, header: str, whole: bool) -> Floats:
        text = self.cells[header].astype("str").fillna("")
        if text.str.fullmatch("[0-9]{1,15}").all():
            return np.asarray(text.astype("int64[pyarrow]"), dtype=float)
        text = self._text(header)
        mark = self._decimal_mark(header, text, whole)
        group = "," if mark == "." else "."
        grouped = text.str.fullmatch(_GROUPED.format(group=re.escape(group), mark=re.escape(mark)))
        self._reject(
            text.str.fullmatch(rf"[\d,.]*\d{re.escape(group)}[\d,.]+") & ~grouped,
            header,
            f"{{value}} does not match the decimal mark '{mark}' of other rows",
        )
        plain = text.mask(grouped, text.str.replace(group, "", regex=False)).str.replace(mark, ".", regex=False)
        values = pd.to_numeric(plain, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
        self._reject(np.isnan(values) & ~text.str.lower().isin(BLANK_WORDS), header, "{value} is not a number")
        return values
