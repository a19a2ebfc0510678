"""What a serving search is asked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from opcost.engines.placement import LAYOUT_NAMES
from opcost.errors import InputError
from opcost.features.engine_names import ENGINES
from opcost.money import HOURS_PER_MONTH
from opcost.serving.workloads.drawing import session_pool
from opcost.serving.workloads.periods import Period
from opcost.spec.api_price import ApiSpec
from opcost.spec.cases import ALL_FLAGS, ServingCase, SimulationCase
from opcost.spec.deployment import EXPERT_FLAGS, SpeculationSpec
from opcost.spec.fields import listed, option_of, plain_values
from opcost.spec.fleet import PREFILL_FLAGS, FleetSpec
from opcost.spec.limits import BUDGET_ROUNDING, Limit
from opcost.spec.search import MODES, ServingSearch, gpu_kinds, pins_of
from opcost.values import amount

_MAX_CONCURRENCIES = 64
_MAX_RATE = 1e6
# The search chooses these, unless they are given.
SEARCHED = (*LAYOUT_NAMES, *EXPERT_FLAGS, "engine", "token_budget", "max_seqs", "offload_gb", *FleetSpec.FLAGS)
_MEAN_LATENCIES = ("ttft_ms", "tpot_ms", "request_latency_ms")
_READ_IN_CLOSED_FORM = {*ServingCase.FLAGS, *FleetSpec.FLAGS, "request_rate", "slo"} - {
    *SpeculationSpec.FLAGS,
    "requests",
    "router",
    "cache_threshold",
}


@dataclass(frozen=True, kw_only=True)
class ServingRequest:
    options: ServingSearch
    # The flags of a simulation that were given, but for the three that take lists.
    pins: Mapping[str, Any]
    # Each with its `gpu` and `gpu_price`.
    kinds: Sequence[Mapping[str, Any]]
    engines: Sequence[str]
    # Of one replica.
    concurrencies: Sequence[int]
    # Prices change no trial, so these are kept out of the pins.
    budgets: Sequence[Limit] = ()
    api: ApiSpec
    daily_load: Sequence[Period] = ()

    def pinned(self, name: str) -> Any:
        """None where the search may choose."""
        return self.pins.get(name)

    @cached_property
    def base(self) -> SimulationCase:
        """The user's traffic and limits, on one replica."""
        return SimulationCase(**{name: value for name, value in self.pins.items() if name not in FleetSpec.FLAGS})

    def case(self, **choices: Any) -> SimulationCase:
        return replace(self.base, **choices)

    @cached_property
    def limits(self) -> tuple[Limit, ...]:
        return self.base.limits

    @cached_property
    def hourly_budget(self) -> float | None:
        """The tightest of the budgets that a fleet's size alone decides."""
        hours = {"cost_per_hour": 1}
        if not (self.daily_load or self.is_replay):
            hours["cost_per_month"] = HOURS_PER_MONTH
        return min((each.value / hours[each.metric] for each in self.budgets if each.metric in hours), default=None)

    def most_gpus(self, gpu_price: Any) -> Any:
        """Within --max-gpus and the budget. The price may be an array."""
        if not self.hourly_budget:
            return self.options.max_gpus
        return np.minimum(self.hourly_budget * BUDGET_ROUNDING // gpu_price, self.options.max_gpus).astype(np.int64)

    @property
    def has_prices(self) -> bool:
        return self.kinds[0]["gpu_price"] is not None

    @cached_property
    def draws_sessions(self) -> bool:
        return session_pool(self.base) is not None

    @property
    def is_replay(self) -> bool:
        """Whether a trace gives the arrivals. One of sessions alone takes any load."""
        return bool(self.base.trace) and not self.draws_sessions

    @property
    def has_load(self) -> bool:
        """Whether the load is given, so that the search is for the least that serves it."""
        return bool(self.base.request_rate or self.is_replay)

    @property
    def pins_prefill(self) -> bool:
        return any(map(self.pinned, PREFILL_FLAGS))

    @property
    def can_disaggregate(self) -> bool:
        decodes = self.base.output_len > 1 or self.base.trace or self.base.lengths
        return bool(decodes and not (self.concurrencies or self.base.pooling))

    @cached_property
    def modes(self) -> tuple[str, ...]:
        modes = (self.options.mode,) if self.options.mode else MODES
        if self.pins_prefill:
            return tuple(mode for mode in modes if mode == "disaggregated")
        if self.pinned("prefill_workers") == 0 or not (self.options.mode or self.can_disaggregate):
            return tuple(mode for mode in modes if mode == "aggregated")
        return modes

    @property
    def lacks_slots(self) -> bool:
        return self.base.lora_adapters > (self.base.lora_slots or 0)

    @property
    def is_simulated(self) -> bool:
        if self.options.search:
            return self.options.search == "simulate"
        unread = self.pins.keys() - _READ_IN_CLOSED_FORM
        return bool(self.limits or self.budgets or self.has_load or self.pins_prefill or self.lacks_slots or unread)

    @property
    def inputs(self) -> dict[str, Any]:
        """A searched flag that was not given is None."""
        inputs = vars(self.base) | {name: self.pinned(name) for name in SEARCHED} | vars(self.options)
        del inputs["gpu"], inputs["gpu_price"]
        inputs |= vars(self.api) | {"slo": tuple(map(str, (*self.limits, *self.budgets)))}
        inputs["search"] = "simulate" if self.is_simulated else "closed-form"
        inputs["gpu_prices"] = [kind["gpu_price"] for kind in self.kinds if self.has_prices]
        for name, values in (("engine", self.engines), ("concurrency", self.concurrencies)):
            inputs[name] = values[0] if len(values) == 1 else values or None
        return plain_values(inputs)


def _check_closed_form(request: ServingRequest) -> None:
    unread = [option_of(name) for name in request.base.given() if name not in _READ_IN_CLOSED_FORM]
    unread += [f"--slo {limit}" for limit in request.limits if limit.metric not in _MEAN_LATENCIES]
    unread += ["the wait for an adapter's slot"] * request.lacks_slots
    if unread:
        raise InputError(
            f"the closed form knows equal requests and mean latencies, but not {' or '.join(unread)}."
            " Give --search simulate."
        )


def _check(request: ServingRequest) -> None:
    base = request.base
    if base.request_rate == math.inf:
        raise InputError("request_rate is inf, which no deployment keeps up with. Leave it out to find the highest.")
    if base.request_rate:
        amount(_MAX_RATE).parse("request_rate", base.request_rate)
    if len(request.concurrencies) > _MAX_CONCURRENCIES:
        raise InputError(f"concurrency lists {len(request.concurrencies):,} values; the limit is {_MAX_CONCURRENCIES}.")
    if not request.modes:
        raise InputError(f"mode is {request.options.mode}, which contradicts prefill_workers or another of its flags.")
    if request.modes == ("disaggregated",) and not request.can_disaggregate:
        raise InputError(
            "disaggregated serving needs more than one output token, and its concurrency cannot be pinned."
        )
    if base.kv_cache_tokens and not (request.pinned("tp") and len(request.engines) == len(request.kinds) == 1):
        raise InputError("kv_cache_tokens is from one engine's log; give that run's single --gpu, --engine and --tp.")
    if not request.is_simulated:
        _check_closed_form(request)


def _each_once(name: str, values: object) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(map(ALL_FLAGS[name].parse, listed(values))))


def _daily_load(options: ServingSearch, case: SimulationCase) -> list[Period]:
    if not options.daily_load:
        return []
    from opcost.serving.workloads.daily_load import read_daily_load

    if case.request_rate:
        raise InputError("request_rate is the peak of daily_load. Give one of the two.")
    if case.trace and not session_pool(case):
        raise InputError(
            "daily_load is not needed: a trace gives its own. For its lengths alone, give it as --lengths."
        )
    return read_daily_load(Path(options.daily_load))


def serving_request(flags: Mapping[str, Any]) -> ServingRequest:
    """`flags` are those of a simulation and of the search. None means not given."""
    pins = pins_of(flags, SimulationCase, ServingSearch)
    options = ServingSearch.of(flags)
    kinds = gpu_kinds(pins["gpu"], pins.pop("gpu_price", None))
    engine = pins.pop("engine", None)
    engines = _each_once("engine", engine.split(",") if isinstance(engine, str) and engine else engine or None)
    concurrencies = _each_once("concurrency", pins.pop("concurrency", None))
    # A plan may pin the prefill workers' settings and leave their number open.
    case = SimulationCase(**{"prefill_workers": 1, **pins, **kinds[0]})
    if case.engine_version and len(engines) > 1:
        raise InputError("engine_version belongs to one engine, but several were given.")
    checked = {name: value for name in pins if (value := getattr(case, name)) is not None and name not in ApiSpec.FLAGS}
    checked["slo"] = tuple(str(limit) for limit in case.limits if not limit.is_budget)
    if daily_load := _daily_load(options, case):
        checked["request_rate"] = max(period.request_rate for period in daily_load)
    request = ServingRequest(
        options=options,
        pins=checked,
        kinds=kinds,
        engines=engines or ENGINES,
        concurrencies=concurrencies,
        budgets=[limit for limit in case.limits if limit.is_budget],
        api=ApiSpec.of(case),
        daily_load=daily_load,
    )
    _check(request)
    return request
