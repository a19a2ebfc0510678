"""The questions that can be asked. Field names are the flags' and the runs files' column names."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from opcost.errors import InputError, unknown_name
from opcost.features.dtypes import dtype_name

WEIGHT_DTYPES = ("bf16", "fp8", "fp8_block", "nvfp4", "mxfp4", "int4", "int8")
CACHE_DTYPES = ("bf16", "fp8")
MAX_COUNT = 2**24


def check_count(name: str, value: object, limit: int = MAX_COUNT) -> None:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    if not 1 <= int(value) <= limit:
        raise InputError(f"{name} is {value}; it must be at least 1 and at most {limit:,}.")


def check_positive(name: str, value: object, limit: float = 1e18) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) <= limit):
        raise InputError(f"{name} is {value}; it must be above 0 and at most {limit:g}.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise unknown_name(name, value, choices)


def checked_dtype(name: str, label: str, choices: Collection[str]) -> str:
    try:
        dtype = dtype_name(label)
    except InputError:
        dtype = label
    check_choice(name, dtype, choices)
    return dtype


def check_counts(case: Any, *names: str) -> None:
    for name in names:
        check_count(name, getattr(case, name))


@dataclass(frozen=True, slots=True, kw_only=True)
class DeploymentCase:
    model: str | Path
    gpu: str | Path
    engine: str = "vllm"
    engine_version: str = ""
    weights: str | None = None
    kv_cache: str | None = None
    tp: int = 1
    pp: int = 1
    ep: int = 1
    attention_dp: int = 1

    @property
    def deployment_key(self) -> tuple[object, ...]:
        software = (self.engine, self.engine_version, self.weights, self.kv_cache)
        return self.model, self.gpu, software, self.tp, self.pp, self.ep, self.attention_dp


@dataclass(frozen=True, slots=True, kw_only=True)
class StepCase(DeploymentCase):
    batch: int = 1
    input_len: int = 1024

    def __post_init__(self) -> None:
        check_counts(self, "batch", "input_len")


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduledCase(DeploymentCase):
    """A deployment whose engine forms the steps itself."""

    chunked_prefill: bool | None = None

    @property
    def deployment_key(self) -> tuple[object, ...]:
        return *super(ScheduledCase, self).deployment_key, self.chunked_prefill


@dataclass(frozen=True, slots=True, kw_only=True)
class ServingCase(ScheduledCase):
    concurrency: int = 1
    input_len: int = 1024
    output_len: int = 256
    token_budget: int | None = None
    max_seqs: int | None = None
    memory_fraction: float | None = None
    # In the whole run. None stands for a typical benchmark, in which each client sends about ten.
    requests: int | None = None
    # Of one GPU for an hour, in any currency.
    gpu_price: float | None = None

    def __post_init__(self) -> None:
        check_counts(self, "concurrency", "input_len", "output_len")
        check_counts(
            self, *(name for name in ("token_budget", "max_seqs", "requests") if getattr(self, name) is not None)
        )
        check_positive("memory_fraction", self.memory_fraction, 1)
        check_positive("gpu_price", self.gpu_price)
