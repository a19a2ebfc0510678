"""GPU data-sheet figures: the built-in list and users' spec files."""

from __future__ import annotations

import csv
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache
from pathlib import Path

from opcost.errors import InputError, unknown_name
from opcost.features.files.text import read_mapping

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")
_MAY_BE_ZERO = ("fp8_tflops", "fp4_tflops", "int8_tops", "sm_version", "power_w", "clock_mhz")
_COMMENT_KEYS = ("notes", "device_strings", "aliases", "description")
_MEMORY_TYPES = ("hbm2", "hbm2e", "hbm3", "hbm3e", "hbm4", "gddr6", "gddr6x", "gddr7", "lpddr5x", "ddr4", "ddr5")
_VENDOR_BY_NAME = {
    "amd": r"amd|radeon|instinct|(?<![a-z])mi[-_ ]?\d{3}",
    "intel": r"intel|gaudi|(?<![a-z])(arc|b60)(?![a-z0-9])",
    "nvidia": r"nvidia|geforce|rtx",
}
_BRAND_WORDS = re.compile(r"nvidia|geforce|tesla|amd|instinct|generation|oam")
# Real GPUs do 30 to 500 FLOPs in the time that they move a byte. A slipped unit is 1,000 times off.
_PLAUSIBLE_FLOPS_PER_BYTE = (0.6, 10_000)
# The most that a figure can be, and its unit.
_UPPER_LIMITS = {
    "memory_gib": (4000, "GiB"),
    "mem_bw_gb_s": (100_000, "GB/s"),
    "bf16_tflops": (50_000, "TFLOP/s"),
    "fp8_tflops": (100_000, "TFLOP/s"),
    "fp4_tflops": (200_000, "TFLOP/s"),
    "int8_tops": (100_000, "TOP/s"),
    "l2_mb": (4000, "MiB"),
    "intra_node_gb_s": (10_000, "GB/s"),
    "inter_node_gb_s": (10_000, "GB/s"),
    "power_w": (10_000, "watts"),
}
_SLOWEST_USUAL_LINK_GB_S = 2
_FIRST_SM_VERSION = 20
_logger = logging.getLogger(__name__)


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
    vendor: str = ""  # in lower case; blank if unknown
    power_w: float = 0  # the board's limit; 0 if unknown
    clock_mhz: float = 0  # the boost clock; 0 if unknown
    memory_type: str = ""
    inline_ecc: bool = False  # whether check bits take a share of the memory's bandwidth
    builtin: bool = False  # whether the figures were the catalogue's, and so follow its corrections

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "cpu"

    @property
    def is_other_vendor(self) -> bool:
        """Whether the GPU is known not to be NVIDIA's."""
        return self.vendor not in ("", "nvidia")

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
    if unknown := sorted(given.keys() - defaults.keys()):
        raise InputError(f"{origin}: {unknown_name('key', unknown[0], defaults)}")
    if missing := [key for key, default in defaults.items() if default is MISSING and key not in given]:
        raise InputError(f"{origin}: the GPU spec lacks {', '.join(missing)}.")
    name = str(given.pop("name")).strip()
    vendor = unicodedata.normalize("NFKC", str(given.pop("vendor", ""))).strip(" .").lower()
    memory_type = str(given.pop("memory_type", "")).strip().lower()
    if memory_type and memory_type not in _MEMORY_TYPES:
        raise InputError(f"{origin}: {unknown_name('memory_type', memory_type, _MEMORY_TYPES)}")
    inline_ecc = _flag("inline_ecc", given.pop("inline_ecc", False), origin)
    builtin = _flag("builtin", given.pop("builtin", False), origin)
    figures = {key: _figure(key, value, origin) for key, value in given.items()}
    return Gpu(
        name=name,
        vendor=_vendor_in(vendor) or vendor or _vendor_in(name) or ("nvidia" if figures.get("sm_version") else ""),
        memory_type=memory_type,
        inline_ecc=inline_ecc,
        builtin=builtin,
        **figures,
    )


def _figure(key: str, value: object, origin: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and key not in _MAY_BE_ZERO):
        raise InputError(f"{origin}: {key} must be a positive number, not '{value}'.")
    return number


def _flag(key: str, value: object, origin: str) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise InputError(f"{origin}: {key} must be true or false, not '{value}'.")
    return text == "true"


def _vendor_in(text: str) -> str:
    return next((vendor for vendor, pattern in _VENDOR_BY_NAME.items() if re.search(pattern, text.lower())), "")


def _check_units(gpu: Gpu, origin: str) -> None:
    for key, (limit, unit) in _UPPER_LIMITS.items():
        if getattr(gpu, key) > limit:
            raise InputError(f"{origin}: {key} is {getattr(gpu, key):,.0f}, which looks like another unit. Use {unit}.")
    flops_per_byte = gpu.flops_per_ms("bf16") / gpu.bytes_per_ms
    both = f"mem_bw_gb_s {gpu.mem_bw_gb_s:g} with bf16_tflops {gpu.bf16_tflops:g} looks like a unit mistake."
    if flops_per_byte > _PLAUSIBLE_FLOPS_PER_BYTE[1]:
        raise InputError(f"{origin}: {both} Use GB/s, not TB/s: {gpu.mem_bw_gb_s:g} TB/s is {gpu.mem_bw_gb_s * 1e3:g}.")
    if flops_per_byte < _PLAUSIBLE_FLOPS_PER_BYTE[0] and not gpu.is_cpu:
        raise InputError(f"{origin}: {both} Use GB/s and TFLOP/s: one PFLOP/s is 1000.")
    for key in ("fp8_tflops", "fp4_tflops", "int8_tops"):
        if 0 < getattr(gpu, key) < gpu.bf16_tflops / 100:
            raise InputError(f"{origin}: {key} is far below bf16_tflops, which looks like another unit. Use TFLOP/s.")
    if gpu.intra_node_gb_s < _SLOWEST_USUAL_LINK_GB_S:
        _logger.warning("%s: intra_node_gb_s is only %g. Its unit is GB/s, not TB/s.", origin, gpu.intra_node_gb_s)


def _read_spec_file(path: Path) -> Gpu:
    gpu = gpu_from_mapping({"name": path.stem, **read_mapping(path)}, str(path))
    _check_units(gpu, str(path))
    if gpu.sm_version < _FIRST_SM_VERSION:  # written as NVIDIA does, such as 8.9
        gpu = replace(gpu, sm_version=float(round(10 * gpu.sm_version)))
    # A copy of a catalogue's row follows the catalogue.
    return replace(gpu, builtin=replace(gpu, builtin=True) in _catalogue().values())


def _lookup_key(label: str) -> str:
    key = re.sub(r"[^a-z0-9]", "", label.lower())
    return _BRAND_WORDS.sub("", key) or key


def _read_rows(file_name: str) -> list[dict[str, str]]:
    with Path(__file__).with_name(file_name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@cache
def _catalogue() -> dict[str, Gpu]:
    by_key: dict[str, Gpu] = {}
    for row in _read_rows("gpus.csv"):
        gpu = replace(gpu_from_mapping(row, "gpus.csv"), builtin=True)
        by_key |= {_lookup_key(label): gpu for label in (gpu.name, *row["aliases"].split("|")) if label}
    return by_key


@cache
def _first_release() -> frozenset[Gpu]:
    """Exports of the first release do not mark the catalogue's GPUs, so their figures have to tell."""
    return frozenset(gpu_from_mapping(row, "a GPU") for row in _read_rows("gpus_first_release.csv"))


def builtin_gpus() -> list[Gpu]:
    return list(dict.fromkeys(_catalogue().values()))


def current_spec(stored: Gpu) -> Gpu:
    """Today's figures for a GPU that an export stored: the catalogue's if it came from there, else the user's own."""
    if stored.builtin or stored in _first_release():
        return _catalogue().get(_lookup_key(stored.name), stored)
    return stored


def is_spec_path(label: str) -> bool:
    return label.lower().endswith(_SPEC_SUFFIXES)


def find_gpu(label: str | Path | Gpu, known: Iterable[Gpu] = ()) -> Gpu:
    """Resolve a name, an alias, a device string or a spec file. A user's own GPU in `known` wins its name."""
    if isinstance(label, Gpu):
        return label
    text = str(label).strip()
    by_key = _catalogue() | {_lookup_key(gpu.name): current_spec(gpu) for gpu in known}
    if gpu := by_key.get(_lookup_key(text)):
        return by_key[_lookup_key(gpu.name)]
    if is_spec_path(text) or Path(text).is_file():
        return _read_spec_file(Path(text))
    names = sorted({gpu.name for gpu in by_key.values()})
    raise unknown_name("GPU", text, names, "See `opcost list gpus`, or give a spec file.")
