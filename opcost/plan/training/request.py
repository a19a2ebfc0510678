"""What a training search is asked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opcost.architectures.loading import adapter_flags
from opcost.spec.cases import TrainingCase
from opcost.spec.search import TrainingSearch, gpu_kinds, pins_of
from opcost.values import count

MAX_TRAINING_GPUS = 2**17
SEARCHED = ("micro_batch", "grad_accum", "tp", "pp", "cp", "ep", "virtual_stages", "sharding", "recompute")


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    # One for each GPU kind, with its price and the given flags.
    cases: tuple[TrainingCase, ...]
    given: frozenset[str]
    options: TrainingSearch

    def pinned(self, name: str) -> Any:
        """None where the search may choose."""
        return getattr(self.cases[0], name) if name in self.given else None

    def on_stack(self, stack: str | None) -> TrainingRequest:
        return replace(self, cases=tuple(replace(case, stack=stack) for case in self.cases))


def training_request(flags: Mapping[str, Any]) -> TrainingRequest:
    """`flags` are those of a training estimate and of the search. None means not given."""
    pins = pins_of(flags, TrainingCase, TrainingSearch)
    kinds = gpu_kinds(pins.pop("gpu"), pins.pop("gpu_price", None))
    model = pins.pop("model")
    pins = {"model": model} | adapter_flags(model) | pins
    cases = tuple(TrainingCase(**pins, **kind) for kind in kinds)
    count(MAX_TRAINING_GPUS).parse("gpus", cases[0].gpus)
    return TrainingRequest(cases=cases, given=frozenset(pins), options=TrainingSearch.of(flags))
