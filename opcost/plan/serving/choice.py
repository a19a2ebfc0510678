"""One deployment that a search may choose, and the loads that it can take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opcost.engines.deployment import Deployment
from opcost.engines.interface import Role
from opcost.engines.obstacles import handover_obstacle, obstacle
from opcost.engines.placement import Placement
from opcost.features.ops.declaration import Floats
from opcost.serving.steady.admission import Admission, Loads, admit
from opcost.spec.cases import ServingCase

_EVERY_LOAD_UP_TO = 256
_MAX_LOAD = 2**15


@dataclass(frozen=True, kw_only=True, eq=False)
class Choice:
    """It starts, and holds a request. `case` has the mean lengths."""

    deployment: Deployment
    case: ServingCase
    gpu_price: float | None

    @property
    def placement(self) -> Placement:
        return self.deployment.placement

    @property
    def gpus(self) -> int:
        return self.placement.layout.gpus

    @property
    def token_budget(self) -> int:
        return self.deployment.rules.token_budget

    @cached_property
    def _loads(self) -> Loads:
        return Loads.of([self.case])

    @cached_property
    def _alone(self) -> Admission:
        return admit(self.deployment, self._loads)

    @property
    def holds_a_request(self) -> bool:
        return bool(self._alone.work.admitted[0] >= 1)

    @property
    def cost(self) -> float:
        """Of one worker for an hour. Without prices, its GPUs."""
        return self.gpus * (self.gpu_price or 1.0)

    def at_loads(self, concurrencies: Floats) -> Admission:
        return admit(self.deployment, self._loads.at(concurrencies))

    def flooded(self, input_len: float | None = None) -> Admission:
        """What it admits from more clients than it could ever run."""
        loads = self._loads.at(np.array([_MAX_LOAD * self.case.attention_dp]))
        return admit(self.deployment, replace(loads, input_len=np.array([input_len])) if input_len else loads)

    def unqueued_loads(self, growth: float, every_up_to: int = _EVERY_LOAD_UP_TO) -> Floats:
        """Concurrencies that neither queue nor preempt: each small one, then steps of `growth`, on graph sizes."""
        ranks = self.case.attention_dp
        full = self.flooded()
        most = min(full.work.admitted[0], full.max_sequences[0] // ranks)
        large = np.round(every_up_to * growth ** np.arange(np.log(_MAX_LOAD / every_up_to) / np.log(growth)) / 8) * 8
        per_rank = np.unique(np.concatenate([np.arange(1, every_up_to), large, [most]]))
        return np.asarray(per_rank[(per_rank >= 1) & (per_rank <= most)] * ranks)

    def in_role(self, role: Role) -> Choice | None:
        """Disaggregated, its KV cache may be smaller. None if it then does not start or holds no request."""
        worker = replace(self, deployment=replace(self.deployment, role=role))
        return worker if not obstacle(worker.deployment) and worker.holds_a_request else None

    def with_budget(self, token_budget: int) -> Choice:
        deployment = self.deployment.started_with(token_budget=token_budget)
        return replace(self, deployment=deployment, case=replace(self.case, token_budget=token_budget))

    def startable_cap(self, wanted: int) -> int:
        pool_bytes = float(self._alone.memory.cache_pool[0])
        return min(wanted, self.deployment.engine.largest_cap(self.placement, self.token_budget, pool_bytes))

    def can_hand_over_to(self, decode: Choice) -> bool:
        return not handover_obstacle(self.placement, decode.placement)


def in_role(choices: Sequence[Choice], role: Role) -> list[Choice]:
    return [worker for each in choices if (worker := each.in_role(role))]


def by_expert_flags(choices: Sequence[Choice]) -> list[list[Choice]]:
    groups: dict[tuple[object, ...], list[Choice]] = {}
    for each in choices:
        groups.setdefault(tuple(each.placement.spec.expert_flags.values()), []).append(each)
    return list(groups.values())
