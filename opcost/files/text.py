"""Bytes to text to JSON or YAML, with the limits and checks that every reader shares."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opcost.errors import InputError
from opcost.files.reads import record_read

MAX_TABLE_BYTES = 2 * 2**30
MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_NESTING = 64
# What editors, shells and spreadsheets save.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_FENCE = re.compile(r"^ {0,3}```[\w ]*$", re.MULTILINE)
_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_JSON_TITLE = re.compile(r'(?:[^\n]{0,200}\n){1,5}?(?=(?:\[\s*)?\{\s*")')


def read_bytes(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> bytes:
    try:
        status = path.stat()
        record_read(status)
        size = status.st_size
        if size > max_bytes:
            raise InputError(f"{path}: {size / 2**20:,.0f} MiB is over the limit of {max_bytes / 2**20:,.0f} MiB.")
        with path.open("rb") as file:
            content = file.read(size or max_bytes)  # a pipe reports no size
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}.") from error
    if content.startswith(_LFS_POINTER):
        raise InputError(f"{path}: this is a Git LFS pointer, not the data. Run `git lfs pull` to get the file.")
    if not content or content.isspace():
        raise InputError(f"{path}: the file is empty.")
    return content


def decode(content: bytes, path: Path) -> str:
    """Every line of the text ends in a newline character."""
    import chardet

    # A terminal's colour codes are text too.
    found = chardet.detect(content.replace(b"\x1b", b" "), max_bytes=len(content), include_encodings=_ENCODINGS)
    text = content.decode(found["encoding"], errors="replace") if found["encoding"] else None
    if text is None or "\0" in text:
        raise InputError(f"{path}: this is a binary file of a kind that opcost does not read.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")


def unfenced(text: str) -> str:
    """What stands inside Markdown's code fences, if there are any. Other lines are left blank, to keep row numbers."""
    if "```" not in text:
        return text
    parts = _FENCE.split(text)
    if len(parts) == 1:
        return text
    return "".join(part if position % 2 else "\n" * part.count("\n") for position, part in enumerate(parts))


def json_text(text: str) -> str | None:
    """The text's JSON objects, if it is of them, apart from a Markdown fence or a few lines of title."""
    if _JSON_START.match(text):
        return text
    inside = unfenced(text)
    if _JSON_START.match(inside):
        return inside
    title = _JSON_TITLE.match(text)
    if title and text[-100:].rstrip().endswith(("}", "]")):
        return "\n" * title[0].count("\n") + text[title.end() :]
    return None


def _check_nesting(value: object, path: Path) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, because YAML aliases can repeat one object exponentially often.
        containers = {id(item): item for item in level if isinstance(item, dict | list)}.values()
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return
    raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path}: nested deeper than the limit of {MAX_NESTING} levels.")


def json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield (line, value) for each JSON value in the text. Bare `Infinity` and `NaN` are accepted."""
    decoder = json.JSONDecoder()
    separators = re.compile(r"[\s,]*")
    position = 0
    line = 1
    while gap := separators.match(text, position):
        start = gap.end()
        if start == len(text):
            break
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            cause = "the JSON is cut short" if cut else f"invalid JSON ({error.msg})"
            raise InputError(f"{path}, line {error.lineno}, column {error.colno}: {cause}.") from error
        except RecursionError as error:
            raise _too_deep(path) from error
        except ValueError as error:
            raise InputError(f"{path}, line {line}: a number has too many digits.") from error
        _check_nesting(value, path)
        yield line, value
        line += text.count("\n", start, position)


def parse_yaml(text: str, path: Path, loader: Any = None) -> list[Any]:
    import yaml  # 20 ms that JSON readers need not pay

    try:
        loaded = yaml.load_all(text.expandtabs(2), loader or yaml.SafeLoader)
        documents = [document for document in loaded if document not in (None, "")]
    except RecursionError as error:
        raise _too_deep(path) from error
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{path}{place}: invalid YAML ({getattr(error, 'problem', error)}).") from error
    _check_nesting(documents, path)
    return documents


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a small JSON or YAML file that holds one set of keys and values."""
    text = decode(read_bytes(path, MAX_DOCUMENT_BYTES), path)
    text = (json_text(text) if path.suffix.lower() == ".json" else None) or unfenced(text)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(('{"', "{\n")):
        documents = [value for _, value in json_values(text, path)]
    else:
        documents = parse_yaml(text, path)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path}: expected one object of keys and values.")
    return documents[0]
