"""The built-in GPUs, and the names that they go by."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from opcost.hardware.gpus import Gpu, gpu_from_mapping

_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|amd|instinct|generation|oam")


def _lookup_key(label: str) -> str:
    key = re.sub(r"[^a-z0-9]", "", label.lower())
    return _BRAND_WORDS.sub("", key) or key


@cache
def _catalogue() -> dict[str, Gpu]:
    by_key: dict[str, Gpu] = {}
    for row in csv.DictReader(Path(__file__).with_name("gpus.csv").read_text(encoding="utf-8").splitlines()):
        gpu = replace(gpu_from_mapping(row, "gpus.csv"), builtin=True)
        by_key |= {_lookup_key(label): gpu for label in (gpu.name, *row["aliases"].split("|")) if label}
    return by_key


def builtin_gpus() -> list[Gpu]:
    return list(dict.fromkeys(_catalogue().values()))


def current_spec(stored: Gpu) -> Gpu:
    """Today's figures for a GPU that an export stored: the catalogue's if it came from there, else the user's own."""
    if stored.builtin:
        return _catalogue().get(_lookup_key(stored.name), stored)
    return stored


def known_gpus(stored: Iterable[Gpu]) -> dict[str, Gpu]:
    """By name: the built-in ones, and those that an export stored."""
    return {gpu.name: current_spec(gpu) for gpu in (*builtin_gpus(), *stored)}


def named_gpu(label: str, known: Iterable[Gpu] = ()) -> Gpu | None:
    """By a name, an alias or a device string. A user's own GPU in `known` wins its name."""
    by_key = _catalogue() | {_lookup_key(gpu.name): current_spec(gpu) for gpu in known}
    gpu = by_key.get(_lookup_key(label))
    return gpu and by_key[_lookup_key(gpu.name)]
