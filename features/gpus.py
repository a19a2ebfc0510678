"""GPU data-sheet figures: the built-in list and users' spec files."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from pathlib import Path

from opcost.errors import InputError, unknown_name
from opcost.features.files.text import read_mapping

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")
_MAY_BE_ZERO = ("fp8_tflops", "fp4_tflops", "int8_tops", "sm_version")
_COMMENT_KEYS = ("notes", "device_strings", "aliases", "description")


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    """One GPU model. A rate of 0 means no such unit; link speeds are per GPU and direction."""

    name: str
    memory_gib: float
    mem_bw_gb_s: float
    bf16_tflops: float
    fp8_tflops: float = 0
    fp4_tflops: float = 0
    int8_tops: float = 0
    sm_count: float = 100
    l2_mb: float = 50
    sm_version: float = 0
    intra_node_gb_s: float = 32
    inter_node_gb_s: float = 25
    gpus_per_node: float = 8

    @property
    def memory_bytes(self) -> float:
        return self.memory_gib * 2**30

    @property
    def l2_bytes(self) -> float:
        return self.l2_mb * 2**20

    @property
    def bytes_per_ms(self) -> float:
        return self.mem_bw_gb_s * 1e6

    def supports(self, pipe: str) -> bool:
        return self._tflops(pipe) > 0

    def flops_per_ms(self, pipe: str) -> float:
        """Peak rate. Without the unit, values are widened and run on the bf16 one."""
        return (self._tflops(pipe) or self.bf16_tflops) * 1e9

    def link_bytes_per_ms(self, span_gpus: float) -> float:
        """Speed of the slowest link among `span_gpus` consecutive GPUs."""
        crosses_nodes = span_gpus > self.gpus_per_node
        return 1e6 * (min(self.inter_node_gb_s, self.intra_node_gb_s) if crosses_nodes else self.intra_node_gb_s)

    def _tflops(self, pipe: str) -> float:
        return {"bf16": self.bf16_tflops, "fp8": self.fp8_tflops, "fp4": self.fp4_tflops, "int8": self.int8_tops}[pipe]


def gpu_from_mapping(spec: Mapping[str, object], origin: str) -> Gpu:
    """Validate a spec. `origin` starts every error message."""
    defaults = {field.name: field.default for field in fields(Gpu)}
    given = {re.sub(r"[\s-]+", "_", str(key).strip().lower()): value for key, value in spec.items()}
    given = {key: value for key, value in given.items() if value not in (None, "") and key not in _COMMENT_KEYS}
    for key in given.keys() - defaults.keys():
        raise InputError(f"{origin}: {unknown_name('key', key, defaults)}")
    if missing := [key for key, default in defaults.items() if default is MISSING and key not in given]:
        raise InputError(f"{origin}: the GPU spec lacks {', '.join(missing)}.")
    name = str(given.pop("name")).strip()
    return Gpu(name=name, **{key: _figure(key, value, origin) for key, value in given.items()})


def _figure(key: str, value: object, origin: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and key not in _MAY_BE_ZERO):
        raise InputError(f"{origin}: {key} must be a positive number, not '{value}'.")
    return number


def _lookup_key(label: str) -> str:
    return re.sub(r"[^a-z0-9]", "", label.lower()).removeprefix("nvidia")


@cache
def _catalogue() -> dict[str, Gpu]:
    by_key: dict[str, Gpu] = {}
    with Path(__file__).with_name("gpus.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            gpu = gpu_from_mapping(row, "gpus.csv")
            by_key |= {_lookup_key(label): gpu for label in (gpu.name, *row["aliases"].split("|")) if label}
    return by_key


def builtin_gpus() -> list[Gpu]:
    return list(dict.fromkeys(_catalogue().values()))


def is_spec_path(label: str) -> bool:
    return label.lower().endswith(_SPEC_SUFFIXES)


def find_gpu(label: str | Path | Gpu, known: Iterable[Gpu] = ()) -> Gpu:
    """Resolve a name, an alias, a device string or a spec file. `known` adds to the built-in GPUs."""
    if isinstance(label, Gpu):
        return label
    text = str(label).strip()
    by_key = _catalogue() | {_lookup_key(gpu.name): gpu for gpu in known}
    if gpu := by_key.get(_lookup_key(text)):
        return by_key[_lookup_key(gpu.name)]
    if is_spec_path(text) or Path(text).is_file():
        return gpu_from_mapping({"name": Path(text).stem, **read_mapping(Path(text))}, text)
    names = {gpu.name for gpu in by_key.values()}
    raise unknown_name("GPU", text, sorted(names), "See `opcost list gpus`, or give a spec file.")
