"""What a serving search is asked."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from opcost.errors import InputError
from opcost.features.engine_names import ENGINES, engine_name
from opcost.serving.simulate.case import SimulationCase
from opcost.spec.cases import check_choice, check_count, check_positive
from opcost.spec.limits import Limit, parse_slo, slo_texts

MODES = ("aggregated", "disaggregated")
LAYOUT_NAMES = ("tp", "pp", "ep", "attention_dp")
MAX_SERVING_GPUS = 4096
MAX_GPU_KINDS = 16
_MAX_CONCURRENCIES = 64
_MAX_RATE = 1e6
# These go to the simulator as they are. Giving any of them asks for a simulated search.
_TRAFFIC_NAMES = (
    *("burstiness", "requests", "seed", "input_len_std", "output_len_std", "lengths", "trace", "speed_up"),
    *("prefix_len", "prefix_count", "prefix_cache", "draft_method", "draft_tokens", "accepted_length"),
    "kv_cache_tokens",
)
_SHARED_NAMES = (
    *("model", "engine_version", "weights", "kv_cache", "chunked_prefill"),
    *("input_len", "output_len", "memory_fraction"),
)
_DEFAULTS = SimulationCase(model="", gpu="")


@dataclass(frozen=True, kw_only=True)
class ServingRequest:
    """A choice that is not None is pinned. The traffic's fields are those of `SimulationCase`."""

    model: str | Path
    gpus: Sequence[str | Path]
    max_gpus: int = 8
    input_len: int = _DEFAULTS.input_len
    output_len: int = _DEFAULTS.output_len
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    slo: Mapping[str, float] | Iterable[str] | str | None = None
    request_rate: float | None = None
    gpu_prices: Sequence[float] = ()
    pessimistic: bool = False
    top: int = 5
    mode: str | None = None
    engine: str | Sequence[str] | None = None
    engine_version: str = ""
    weights: str | None = None
    kv_cache: str | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    attention_dp: int | None = None
    chunked_prefill: bool | None = None
    # Of one replica.
    concurrency: int | Sequence[int] | None = None
    token_budget: int | None = None
    max_seqs: int | None = None
    memory_fraction: float | None = None
    replicas: int | None = None
    prefill_workers: int | None = None
    prefill_tp: int | None = None
    burstiness: float | None = None
    requests: int | None = None
    seed: int | None = None
    input_len_std: float | None = None
    output_len_std: float | None = None
    lengths: str | Path | None = None
    trace: str | Path | None = None
    speed_up: float | None = None
    prefix_len: int | None = None
    prefix_count: int | None = None
    prefix_cache: bool | None = None
    draft_method: str | None = None
    draft_tokens: int | None = None
    accepted_length: float | None = None
    kv_cache_tokens: int | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_choices()
        self.case(gpu="", request_rate=self.request_rate, token_budget=self.token_budget, max_seqs=self.max_seqs)
        if len({limit.metric for limit in self.limits}) < len(self.limits):
            raise InputError("--slo repeats a limit that --max-ttft-ms or --max-tpot-ms sets; keep one.")

    def _check_numbers(self) -> None:
        check_count("max_gpus", self.max_gpus, MAX_SERVING_GPUS)
        check_count("the number of GPU kinds", len(self.gpus), MAX_GPU_KINDS)
        for name in ("top", *LAYOUT_NAMES, "replicas", "prefill_tp"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.prefill_workers:
            check_count("prefill_workers", self.prefill_workers)
        for concurrency in self.concurrencies:
            check_count("concurrency", concurrency)
        if len(self.concurrencies) > _MAX_CONCURRENCIES:
            raise InputError(
                f"concurrency lists {len(self.concurrencies):,} values; the limit is {_MAX_CONCURRENCIES}."
            )
        if self.request_rate == math.inf:
            raise InputError(
                "request_rate is inf, which no deployment keeps up with. Leave it out to find the highest."
            )
        check_positive("request_rate", self.request_rate, _MAX_RATE)
        for name in ("max_ttft_ms", "max_tpot_ms"):
            check_positive(name, getattr(self, name))
        for price in self.gpu_prices:
            check_positive("gpu_price", price)
        if self.gpu_prices and len(self.gpu_prices) != len(self.gpus):
            raise InputError(f"{len(self.gpu_prices)} prices were given for {len(self.gpus)} GPUs; give one each.")

    def _check_choices(self) -> None:
        if self.mode is not None:
            check_choice("mode", self.mode, MODES)
        if not self.modes:
            raise InputError(f"mode is {self.mode}, which contradicts prefill_workers or prefill_tp.")
        if self.modes == ("disaggregated",) and not self._can_separate:
            raise InputError(
                "separate workers need more than one output token, and their concurrency cannot be pinned."
            )
        if self.engine_version and len(self.engines) > 1 and self.engine:
            raise InputError("engine_version belongs to one engine, but several were given.")
        if self.kv_cache_tokens and not (self.tp and len(self.engines) == len(self.gpus) == 1):
            raise InputError(
                "kv_cache_tokens is from one engine's log; give that run's single --gpu, --engine and --tp."
            )

    @cached_property
    def engines(self) -> tuple[str, ...]:
        labels = self.engine.split(",") if isinstance(self.engine, str) and self.engine else self.engine or ENGINES
        return tuple(dict.fromkeys(engine_name(label) for label in labels))

    @property
    def concurrencies(self) -> tuple[int, ...]:
        if self.concurrency is None:
            return ()
        return tuple(dict.fromkeys(self.concurrency)) if isinstance(self.concurrency, Iterable) else (self.concurrency,)

    @property
    def _can_separate(self) -> bool:
        return not self.concurrencies and (self.output_len > 1 or bool(self.trace or self.lengths))

    @property
    def modes(self) -> tuple[str, ...]:
        modes = (self.mode,) if self.mode else MODES
        if self.prefill_workers or self.prefill_tp:
            return tuple(mode for mode in modes if mode == "disaggregated")
        if self.prefill_workers == 0 or (not self.mode and not self._can_separate):
            return tuple(mode for mode in modes if mode == "aggregated")
        return modes

    @cached_property
    def slo_texts(self) -> tuple[str, ...]:
        return slo_texts(self.slo)

    @cached_property
    def limits(self) -> tuple[Limit, ...]:
        means = (("ttft_ms", self.max_ttft_ms), ("tpot_ms", self.max_tpot_ms))
        return (*(Limit(metric, value) for metric, value in means if value), *parse_slo(self.slo_texts))

    def flag_of(self, limit: Limit) -> str:
        """The limit as the user wrote it."""
        if limit in parse_slo(self.slo_texts):
            return f"--slo {limit}"
        return f"--max-{limit.metric.replace('_', '-')} {limit.value:g}"

    @property
    def has_load(self) -> bool:
        """Whether the load is given, so that the search is for the least that serves it."""
        return bool(self.request_rate or self.trace)

    @property
    def is_simulated(self) -> bool:
        """The closed form alone answers for clients in a closed loop, with one length and limits on means."""
        names = (*_TRAFFIC_NAMES, "prefill_tp")
        if self.slo_texts or self.prefill_workers or any(getattr(self, name) is not None for name in names):
            return True
        return bool(self.request_rate and not self.concurrencies)

    def case(self, **choices: Any) -> SimulationCase:
        """The user's traffic and limits, on what the search chose."""
        given = {name: getattr(self, name) for name in (*_SHARED_NAMES, *_TRAFFIC_NAMES)}
        given = {name: value for name, value in given.items() if value is not None}
        given["slo"] = tuple(map(str, self.limits))
        return SimulationCase(**given | choices)

    def to_dict(self) -> dict[str, Any]:
        """In a form that JSON can hold."""
        values = {field.name: getattr(self, field.name) for field in fields(self)} | {"slo": list(self.slo_texts)}
        return {name: str(v) if isinstance(v, Path) or v == math.inf else v for name, v in values.items()}
