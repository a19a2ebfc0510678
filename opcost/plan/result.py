"""What a search returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

# One configuration: its flags, its results, and the `_low` and `_high` ends of their ranges.
Row = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Plan:
    inputs: Mapping[str, Any]
    best: tuple[Row, ...]
    # Serving: tokens/s per GPU, or their cost, against tokens/s per user. Training: tokens/s against memory.
    frontier: tuple[Row, ...]
    searched: int
    qualified: int
    commands: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # The winner and its workload, as the arguments of `simulate` or `training`. Empty if those cannot describe it.
    config: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _other_lists(self) -> dict[str, tuple[Row, ...]]:
        return {"frontier": self.frontier}

    def to_frame(self) -> pd.DataFrame:
        """The best configurations by `rank`, then the rows of each other `list`."""
        import pandas as pd

        rows = [{"list": "best", "rank": rank, **row} for rank, row in enumerate(self.best, start=1)]
        rows += [{"list": name, **row} for name, members in self._other_lists().items() for row in members]
        return pd.DataFrame(rows).convert_dtypes()


@dataclass(frozen=True, kw_only=True)
class WorkerGroup:
    """The winner's workers of one role: `replica`, `prefill` or `decode`. `command` starts the first of them."""

    role: str
    count: int
    gpus: int
    layout: str
    # Each one's host and port.
    addresses: tuple[str, ...]
    context_len: int
    # On each one's fullest GPU.
    memory_gb: Mapping[str, float]
    kv_cache_tokens: int
    command: str


@dataclass(frozen=True, kw_only=True)
class FleetPlan(Plan):
    """`commands` are those of `workers`. They read `config_files`, and `router` goes in front of them."""

    # The result that `best` is ordered by, after each row's `margin` for what is unsure about it.
    ranked_by: str
    best_per_gpu: tuple[Row, ...]
    # Better than the winner on paper, but by less than their uncertainty.
    worth_a_trial: tuple[Row, ...]
    # The engine's release that was priced, and that the commands are for.
    release: str
    workers: tuple[WorkerGroup, ...]
    router: str | None = None
    config_files: Mapping[str, str] = field(default_factory=dict)
    # With an `api_price`: the same requests there, and the rate from which the winner costs less, if it can serve it.
    api_cost_per_hour: float | None = None
    break_even_request_rate: float | None = None

    def _other_lists(self) -> dict[str, tuple[Row, ...]]:
        return {"frontier": self.frontier, "best_per_gpu": self.best_per_gpu, "worth_a_trial": self.worth_a_trial}


@dataclass(frozen=True, kw_only=True)
class BatchPlan(FleetPlan):
    """Its `frontier` is the winner at other sizes."""

    api_cost: float | None = None


@dataclass(frozen=True, kw_only=True)
class ServingPlan(FleetPlan):
    """The winner's row repeats the figures on money."""

    # The share of further load that the winner takes before a limit breaks.
    headroom: float
    # For each `gpu` and `mode`, the most `tokens_per_s_per_gpu` at each `tokens_per_s_per_user`, fastest first.
    throughput_curves: tuple[Row, ...]
    # The winner at other loads. Each row has its load under `load`.
    load_curve: tuple[Row, ...]
    # Where prompts repeat: the GPUs that the winner's layout needs, and the requests a second that it serves, with
    # each `router` and `offload_gb`. A row without them holds at no size.
    reuse_options: tuple[Row, ...] = ()
    # With a daily load or a trace: the winner's workers that each hour needs. The costs of a month follow them.
    by_hour: tuple[Row, ...] = ()
    cost_per_month: float | None = None
    cost_per_month_without_scaling: float | None = None
    api_cost_per_month: float | None = None
    # The load test that would check the prediction, then the calibration on its result.
    checks: tuple[str, ...] = ()
    # Whether the load test goes through the router, and not to one replica.
    check_covers_fleet: bool = False
    # The latencies that the load test should report, each with its `_low` and `_high` ends.
    check_expects: Mapping[str, float] = field(default_factory=dict)

    def _other_lists(self) -> dict[str, tuple[Row, ...]]:
        return super()._other_lists() | {"by_hour": self.by_hour}
