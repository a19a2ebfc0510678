"""The engines' costs fitted to all measured runs, and again with each family or source left out."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from opcost.cases.kinds import KINDS
from opcost.cases.tables import parse_cases
from opcost.context import Context
from opcost.features.ops.declaration import Floats
from opcost.files.sheet import Sheet
from opcost.pipeline.runs.engine_fitting import Measurements, excess_range, fit_costs, to_costs, to_vector
from opcost.progress import progress
from opcost.serving.closed_loop import schedule_of
from opcost.serving.steady.batch import ServingBatch, prepare
from opcost.serving.steady.case_arrays import Flags
from opcost.serving.step.costs import EngineCosts
from opcost.serving.step.sureness import range_factors, sureness
from opcost.spec.cases import ServingCase

METRICS = ("tpot_ms", "ttft_ms")
_PULL = 0.45
_MIN_RUNS_FOR_RANGE = 40


class EngineFit:
    """Runs with the columns of a serving case, their measurements, and the `weight` that each has in a fit."""

    def __init__(self, context: Context, batch: ServingBatch, cases: list[ServingCase], runs: pd.DataFrame) -> None:
        self.runs = runs
        self._context = context
        self._cases = cases
        self._batch = batch
        self._group, self._engines = pd.factorize(runs.engine, sort=True)
        self._measured = Measurements(
            ttft_ms=runs.measured_ttft_ms.to_numpy(),
            tpot_ms=runs.measured_tpot_ms.to_numpy(),
            weight=runs.weight.to_numpy(),
            knows_arrivals=~batch.work.is_endless,
        )

    def vectors(self, used: pd.Series[bool]) -> Floats:
        """One vector of costs per engine, fitted to the runs that are `used`."""
        return fit_costs(self._batch, self._measured, used.to_numpy(), self._group, to_vector(EngineCosts()), _PULL)

    def costs(self, vectors: Floats) -> dict[str, dict[str, float]]:
        return {str(engine): asdict(to_costs(vector)) for engine, vector in zip(self._engines, vectors, strict=True)}

    def left_out(self, column: str, values: list[str]) -> dict[str, Floats]:
        """For each of a column's values, the vectors fitted without its runs."""
        steps = progress(values, len(values), f"Leaving each {column} out")
        return {value: self.vectors(self.runs[column] != value) for value in steps}

    def predict(self, vectors: Floats | None, prefix: str = "", wanted: Flags | bool = True) -> pd.DataFrame:
        """The `wanted` runs, with the ops' own log half-width. Without `vectors`, the costs are the defaults."""
        costs = EngineCosts() if vectors is None else to_costs(vectors[self._group])
        result = schedule_of(self._context, self._batch, self._cases.__getitem__, costs, wanted)
        width = sureness(self._batch.stack, [result.cycle.mixed, result.cycle.decode]).log_width
        columns = {"tpot_ms": result.tpot_ms, "ttft_ms": result.ttft_ms, "op_width": width}
        return pd.DataFrame(columns, index=self.runs.index).add_prefix(prefix)[np.broadcast_to(wanted, len(width))]

    def predict_unseen(self, column: str, vectors: dict[str, Floats]) -> pd.DataFrame:
        """The runs of each of a column's values, from the vectors fitted without them."""
        values = self.runs[column].to_numpy()
        return pd.concat([self.predict(each, wanted=values == value) for value, each in vectors.items()])


def prepare_fit(context: Context, runs: pd.DataFrame) -> tuple[EngineFit | None, pd.DataFrame]:
    """Return the fit to the runs that have an answer, and the others with their `error`."""
    settings = runs.drop(columns=["weight", "family", "source"], errors="ignore")
    cases = parse_cases(KINDS["serving"], Sheet("measured runs", settings), {})
    batch, failures = prepare(context, cases)
    unanswered = runs.iloc[list(failures)].assign(error=[str(failure) for failure in failures.values()])
    if batch is None:
        return None, unanswered
    return EngineFit(context, batch, [cases[each] for each in batch.positions], runs.iloc[batch.positions]), unanswered


def engine_ranges(scored: pd.DataFrame, engine: str) -> dict[str, Any]:
    """An engine's `tpot_range` and `ttft_range`, from its own errors if there are enough, else from all."""
    own = scored[scored.engine == engine]
    rows = own if len(own) >= _MIN_RUNS_FOR_RANGE else scored
    return {
        f"{metric.removesuffix('_ms')}_range": excess_range(
            rows[f"measured_{metric}"].to_numpy(), rows[metric].to_numpy(), rows.op_width.to_numpy()
        )
        for metric in METRICS
    }


def with_ranges(rows: pd.DataFrame, scored: pd.DataFrame) -> pd.DataFrame:
    """A family's ranges come from the other families' errors in `scored`, so that coverage is out of fold as well."""
    parts = []
    for (family, engine), part in rows.groupby(["family", "engine"]):
        ranges = engine_ranges(scored[scored.family != family], str(engine))
        ends = {}
        for metric in METRICS:
            low, high = range_factors(ranges[f"{metric.removesuffix('_ms')}_range"], part.op_width)
            ends[f"{metric}_low"] = part[metric] * low
            ends[f"{metric}_high"] = part[metric] * high
        parts.append(part.assign(**ends))
    return pd.concat(parts).sort_index()
