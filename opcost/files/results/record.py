"""One result as named values, whichever file it came from. Readers ask for a value under each name it has had."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from opcost.errors import InputError
from opcost.files.sheet import BLANK_WORDS, header_key

_SPACING = r"(?<=\d)[ '_\u2019\u00a0\u202f](?=\d{3})"
_UNLIMITED = ("inf", "infinity", "not set", "unlimited")


class UnusableFileError(InputError):
    """A sound file with nothing to use in it. Among other files, it may be passed over."""


def flatten(values: Mapping[object, object], prefix: str = "") -> dict[str, object]:
    """`{"Results": {"TTFT": 1}}` becomes `{"results_ttft": 1}`. Lists stay whole."""
    flat: dict[str, object] = {}
    for key, value in values.items():
        name = prefix + header_key(key)
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{name}_")
        else:
            flat[name] = value
    return flat


def _parse_number(text: str, whole: bool) -> float:
    """Raises ValueError for a spelling that is no number, or could be two."""
    text = re.sub(_SPACING, "", text.strip())
    if "," in text and "." in text:
        grouping = "," if text.rindex(".") > text.rindex(",") else "."
        return float(text.replace(grouping, "").replace(",", "."))
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        if whole or len(re.findall("[.,]", text)) > 1:
            return float(re.sub("[.,]", "", text))
        if "," in text:
            raise ValueError("it could have a decimal comma or a thousands separator")
    return float(text.replace(",", "."))


@dataclass(frozen=True)
class Record:
    tool: str
    path: Path
    row: int
    values: Mapping[str, object]

    @property
    def place(self) -> str:
        return f"{self.path}, row {self.row}"

    def _first_key(self, keys: tuple[str, ...]) -> str | None:
        for key in keys:
            value = self.values.get(key)
            if isinstance(value, list) or str(value).strip().lower() not in BLANK_WORDS:
                return key
        return None

    def text(self, *keys: str) -> str | None:
        """The first of `keys` that has a value. A list counts if all its items agree."""
        key = self._first_key(keys)
        if key is None:
            return None
        value = self.values[key]
        texts = {str(item).strip() for item in (value if isinstance(value, list) else [value])}
        return texts.pop() if len(texts) == 1 else None

    def is_true(self, key: str) -> bool:
        return str(self.values.get(key)).lower() in ("true", "1")

    def number(self, *keys: str, whole: bool = False) -> float | None:
        """The first of `keys` that has a value, which must be finite and not negative."""
        key = self._first_key(keys)
        if key is None:
            return None
        value = self.values[key]
        try:
            number = _parse_number(value, whole) if isinstance(value, str) else float(str(value))
        except ValueError as error:
            if "decimal comma" in str(error):
                raise InputError(f"{self.place}, key '{key}': '{value}' is ambiguous; {error}.") from error
            number = math.nan
        if not 0 <= number < math.inf:
            raise InputError(f"{self.place}, key '{key}': {repr(value)[:60]} is not a positive number.")
        return number

    def limit(self, *keys: str, whole: bool = False) -> float | None:
        """A rate or a cap. Infinite if the file says that there was none."""
        if str(self.text(*keys)).lower() in _UNLIMITED:
            return math.inf
        return self.number(*keys, whole=whole) or None

    def require(self, what: str, *keys: str, whole: bool = False) -> float:
        number = self.number(*keys, whole=whole)
        if not number:
            raise self.lacks(what)
        return number

    def lacks(self, what: str) -> InputError:
        return InputError(f"{self.place}: this is a result of {self.tool}, but it lacks {what}.")

    def below(self, prefix: str) -> Record:
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Record(self.tool, self.path, self.row, values)
