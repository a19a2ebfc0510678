"""A YAML file of flags, as `--config` reads it and `--save` writes it. Its paths start at its own folder."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from opcost.errors import InputError, unknown_name
from opcost.files.reads import locate
from opcost.files.sheet import header_key
from opcost.files.text import MAX_DOCUMENT_BYTES, decode, parse_yaml, read_bytes, unfenced
from opcost.spec.cases import ALL_FLAGS, FLAG_BY_OPTION
from opcost.spec.fields import listed
from opcost.spec.search import BatchSearch, ServingSearch, TrainingSearch

_FLAGS = {**ALL_FLAGS, **ServingSearch.FLAGS, **BatchSearch.FLAGS, **TrainingSearch.FLAGS}
PREDICTOR = "predictor"
_PATHS = (PREDICTOR, *(name for name, each in _FLAGS.items() if each.values.kind is Path))
_BLANKS = ("", "~", "null")


class _TextLoader(yaml.BaseLoader):
    """Values stay as they were written, so that version 0.20 does not become 0.2. No key hides an earlier one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            repeated, _ = Counter(key.value for key, _ in node.value).most_common(1)[0]
            raise ValueError(f"{repeated} is given twice")
        return mapping


def _name(key: str) -> str:
    name = header_key(key)
    if name in FLAG_BY_OPTION and name not in _FLAGS:
        raise InputError(f"'{key}' is an engine's or a trainer's name. Write '{FLAG_BY_OPTION[name]}'.")
    if name not in (*_FLAGS, PREDICTOR):
        raise unknown_name("key", key, (*_FLAGS, PREDICTOR), "The keys are the flags of estimates and plans.")
    return name


def _texts(name: str, value: object) -> list[str]:
    items = listed(value)
    if isinstance(value, dict):
        if name != "slo":
            raise InputError(f"{name} has keys of its own; give it a value.")
        items = [f"{metric}={limit}" if isinstance(limit, str) else limit for metric, limit in value.items()]
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{name} is nested; give it a value, or a list of values.")
    return [item.strip() for item in items if item.strip().lower() not in _BLANKS]


def parse_config(content: bytes, path: Path) -> dict[str, list[str]]:
    """Each flag's values, as they would be typed."""
    documents = parse_yaml(unfenced(decode(content, path)), path, _TextLoader)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path}: expected one flag a line, such as `gpu: h100`.")
    flags: dict[str, list[str]] = {}
    try:
        for key, value in documents[0].items():
            if (name := _name(key)) in flags:
                raise InputError(f"{name} is given twice; keep one.")
            flags[name] = _texts(name, value)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return {name: texts for name, texts in flags.items() if texts}


def read_config(path: Path) -> dict[str, list[str]]:
    flags = parse_config(read_bytes(path, MAX_DOCUMENT_BYTES), path)
    return flags | {name: [locate(text, path.parent) for text in flags[name]] for name in flags.keys() & set(_PATHS)}


def config_text(flags: Mapping[str, Any], path: Path | None = None) -> str:
    """For a file at `path`, or with its paths as they are."""
    values = {name: value for name, value in flags.items() if value is not None}
    for name in values.keys() & set(_PATHS):
        if path and os.path.exists(values[name]):  # noqa: PTH110 - Path.exists raises on an overlong name
            values[name] = os.path.relpath(Path(values[name]).resolve(), path.parent.resolve())
    return str(yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
