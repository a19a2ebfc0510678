"""The simulator's question. Field names are the flags' and the runs files' column names."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path

from opcost.errors import InputError
from opcost.spec.cases import ScheduledCase, ServingCase, check_choice, check_count, check_positive
from opcost.spec.limits import parse_slo

DRAFT_METHODS = ("eagle", "mtp", "ngram")
DEFAULT_REQUESTS = 1000
REQUESTS_PER_CLIENT = 10
MAX_REQUESTS = 2_000_000
MAX_WORKERS = 4096
MAX_DRAFT_TOKENS = 64
_MAX_SEED = 2**32
_MAX_CACHE_TOKENS = 2**40
_SLOWEST_RATE = 1e-4
_PREFILL_SETTINGS = ("prefill_tp", "prefill_token_budget", "prefill_max_seqs")
# A part of a fleet gets its share of the prefill workers and clients rounded down, which must not lose more than this.
_LEAST_KEPT = 0.97
_STEADY = ServingCase(model="", gpu="")


def replicas_of_part(fewest: int, replicas: int, *shared_counts: int) -> int:
    """The smallest part of a fleet, from `fewest` replicas up, that gets a fair share of each of these counts."""
    return next(
        part
        for part in range(min(fewest, replicas), replicas + 1)
        if all(part * count // replicas >= _LEAST_KEPT * part * count / replicas for count in shared_counts)
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulationCase(ScheduledCase):
    """None takes the default of the engine, or of the kind of traffic."""

    request_rate: float | None = None
    burstiness: float = 1.0
    concurrency: int | None = None
    requests: int | None = None
    seed: int = 0
    input_len: int = _STEADY.input_len
    input_len_std: float = 0.0
    output_len: int = _STEADY.output_len
    output_len_std: float = 0.0
    lengths: str | Path | None = None
    trace: str | Path | None = None
    speed_up: float = 1.0
    prefix_len: int = 0
    prefix_count: int = 1
    prefix_cache: bool | None = None
    draft_method: str | None = None
    draft_tokens: int | None = None
    accepted_length: float | None = None
    replicas: int = 1
    prefill_workers: int = 0
    prefill_tp: int | None = None
    prefill_token_budget: int | None = None
    prefill_max_seqs: int | None = None
    token_budget: int | None = None
    max_seqs: int | None = None
    memory_fraction: float | None = None
    kv_cache_tokens: int | None = None
    slo: tuple[str, ...] = ()
    gpu_price: float | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_traffic()
        self._check_speculation()
        parse_slo(self.slo)
        for name in _PREFILL_SETTINGS:
            if getattr(self, name) and not self.prefill_workers:
                raise InputError(f"{name} is for separate prefill workers; give prefill_workers too.")

    def _check_numbers(self) -> None:
        for name in (
            "input_len",
            "output_len",
            "prefix_count",
            "concurrency",
            "token_budget",
            "max_seqs",
            *_PREFILL_SETTINGS,
        ):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        counts = (("requests", MAX_REQUESTS), ("replicas", MAX_WORKERS), ("kv_cache_tokens", _MAX_CACHE_TOKENS))
        for name, limit in counts:
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), limit)
        for name, limit in (("seed", _MAX_SEED), ("prefix_len", _MAX_SEED), ("prefill_workers", MAX_WORKERS)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or not 0 <= int(value) <= limit:
                raise InputError(f"{name} is {value}; it must be a whole number from 0 to {limit:,}.")
        for name in ("input_len_std", "output_len_std"):
            if getattr(self, name) != 0:
                check_positive(name, getattr(self, name), 1e7)
        check_positive("request_rate", self.request_rate, math.inf)
        check_positive("burstiness", self.burstiness, math.inf)
        check_positive("speed_up", self.speed_up)
        check_positive("memory_fraction", self.memory_fraction, 1)
        check_positive("gpu_price", self.gpu_price)
        for name in ("request_rate", "burstiness", "speed_up"):
            value = getattr(self, name)
            if value is not None and value < _SLOWEST_RATE:
                raise InputError(f"{name} is {value}; it must be at least {_SLOWEST_RATE}.")

    def _check_traffic(self) -> None:
        if self.trace and (self.request_rate or self.lengths):
            raise InputError(
                "a trace has its own arrivals and lengths. Change its pace with speed_up, or give it as lengths"
                " to draw only its lengths at a request_rate."
            )
        if self.speed_up != 1 and not self.trace:
            raise InputError("speed_up changes the pace of a trace; give a trace too, or use request_rate.")
        if self.prefix_len > self.input_len and not (self.trace or self.lengths):
            raise InputError(f"prefix_len is {self.prefix_len:,}, but input_len, {self.input_len:,}, includes it.")

    def _check_speculation(self) -> None:
        if self.draft_method is None:
            if self.draft_tokens is not None or self.accepted_length is not None:
                raise InputError(f"speculation needs a draft_method: {', '.join(DRAFT_METHODS)}.")
            return
        check_choice("draft_method", self.draft_method, DRAFT_METHODS)
        if self.draft_tokens is None or self.accepted_length is None:
            raise InputError(
                "speculation needs draft_tokens and accepted_length. The second depends on your prompts:"
                " the engine logs it as the mean acceptance length."
            )
        check_count("draft_tokens", self.draft_tokens, MAX_DRAFT_TOKENS)
        if not (isinstance(self.accepted_length, Real) and 1 <= self.accepted_length <= self.draft_tokens + 1):
            raise InputError(
                f"accepted_length is {self.accepted_length}; it counts the target's own token, so with"
                f" {self.draft_tokens} draft tokens it lies from 1 to {self.draft_tokens + 1}."
            )

    @property
    def request_count(self) -> int:
        """How many requests are made up, when no trace gives them."""
        if self.requests:
            return self.requests
        if self.concurrency and not self.request_rate:
            return min(REQUESTS_PER_CLIENT * max(self.concurrency, REQUESTS_PER_CLIENT), MAX_REQUESTS)
        return DEFAULT_REQUESTS

    @property
    def is_sustained(self) -> bool:
        """Whether the question is about a rate that goes on, and not about a run of some length."""
        return not self.requests and (self.request_rate or math.inf) < math.inf

    def part(self, fewest_replicas: int) -> SimulationCase:
        """Some of the replicas, with their share of the load and of the prefill workers."""
        replicas = replicas_of_part(fewest_replicas, self.replicas, self.prefill_workers, self.concurrency or 0)
        if replicas == self.replicas:
            return self
        return replace(
            self,
            replicas=replicas,
            prefill_workers=replicas * self.prefill_workers // self.replicas,
            concurrency=self.concurrency and replicas * self.concurrency // self.replicas,
            request_rate=self.request_rate and max(self.request_rate * replicas / self.replicas, _SLOWEST_RATE),
        )
