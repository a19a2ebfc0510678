"""Fit the serving ranges to the errors of runs left out, and give each such run the range of the other folds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from opcost.context import Context
from opcost.doubt import Widths, log_range
from opcost.models.training import run_parallel
from opcost.pipeline.runs.conformal import deployment_weights, fit_widths
from opcost.pipeline.runs.corpus import METRICS, ONLY_SCORED
from opcost.pipeline.runs.estimators import Answers
from opcost.pipeline.runs.serving_folds import MISLABELLED_ERROR, Folds
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.ranges import (
    LogRange,
    StepDoubt,
    result_ranges,
    run_evidence,
    step_doubt,
    step_sensitivity,
)
from opcost.serving.simulate.scenario import Scenario

AllWidths = Mapping[str, Widths]
_Sensitivity = tuple[StepDoubt, dict[str, LogRange]]


def _outcomes(runs: pd.DataFrame, folds: Folds, answers: Answers) -> pd.DataFrame:
    """The answered runs, each with its predictions, log errors and reasons for doubt."""
    results = answers.results.reindex(columns=[*METRICS, "saturated"])
    rows = runs.loc[results.index, ["set", "deployment", *folds.priors.splits]].join(answers.evidence.fillna(0))
    rows = rows.join(results[list(METRICS)].astype(float))
    for metric in METRICS:
        rows[f"error_{metric}"] = np.log(runs[f"measured_{metric}"] / rows[metric])
    return rows.assign(
        is_mislabelled=(rows.error_tpot_ms.abs() > MISLABELLED_ERROR) & runs.assumed.str.contains("token_budget"),
        is_saturated=results.saturated.eq(True),
        is_simulated=rows.index.isin(answers.simulated),
        error_step=rows.error_tpot_ms / folds.feedback[rows.index],
    )


def _fit(start: Widths, rows: pd.DataFrame, error: str, known: Sequence[Any] | None = None) -> Widths:
    weights = deployment_weights(rows.deployment.astype("str") + rows.set)
    return fit_widths(rows[f"error_{error}"].to_numpy(), rows, weights, start, known)


def _steady_widths(start: AllWidths, rows: pd.DataFrame) -> dict[str, Widths]:
    rows = rows[~rows.is_mislabelled]
    steady = rows[~rows.is_saturated]
    kernels = {"kernels": start["step"]["kernels"]}
    step = {**_fit(start["step"], steady.drop(columns="kernels"), "step", log_range(kernels, steady)), **kernels}
    loops = rows[~rows.is_simulated & rows.error_ttft_ms.notna()]
    return {**start, "step": step, "ttft": _fit(start["ttft"], loops, "ttft_ms", log_range(step, loops))}


def _simulated_widths(start: AllWidths, rows: pd.DataFrame) -> dict[str, Widths]:
    rows = rows[rows.is_simulated]
    fits = {f"simulated_{metric.removesuffix('_ms')}": (rows[~rows.is_saturated], metric) for metric in METRICS}
    fits["saturated"] = (rows[rows.is_saturated], "tpot_ms")
    return {
        name: _fit(start[name], its_rows, metric, (its_rows[f"falls_{metric}"], its_rows[f"rises_{metric}"]))
        for name, (its_rows, metric) in fits.items()
        if len(its_rows)
    }


def _with_doubt(context: Context, answers: Answers, row: int, widths: AllWidths) -> tuple[Scenario, Log, StepDoubt]:
    scenario, log = answers.simulated[row]
    scenario = replace(scenario, profile=replace(scenario.profile, widths=widths))
    return scenario, log, step_doubt(context, scenario, log)


def steady_ends(rows: pd.DataFrame, widths: AllWidths) -> pd.DataFrame:
    step = log_range(widths["step"], rows)
    ends: dict[str, pd.Series] = {}
    for metric, (below, above) in (("tpot_ms", step), ("ttft_ms", log_range(widths["ttft"], rows, step))):
        ends |= {f"{metric}_low": rows[metric] * np.exp(-below), f"{metric}_high": rows[metric] * np.exp(above)}
    return pd.DataFrame(ends)


def _simulated_ends(
    answers: Answers, row: int, found: _Sensitivity, widths: AllWidths, saturated: bool
) -> dict[str, float]:
    scenario, log = answers.simulated[row]
    doubt, shifts = found
    ranges = result_ranges(
        scenario.measure(log), shifts, doubt, replace(scenario.profile, widths=widths), saturated=saturated
    )
    return {f"{metric}_{end}": getattr(ranges[metric], end) for metric in METRICS for end in ("low", "high")}


def fit_ranges(context: Context, runs: pd.DataFrame, folds: Folds) -> tuple[AllWidths, dict[str, pd.DataFrame]]:
    """Return the widths from all runs, and by split each answered run with its predictions and their ranges.

    A simulation's range is first the effect of other step times, so those are settled before the rest.
    """
    answers = folds.exported
    start = folds.priors.widths
    outcomes = {split: _outcomes(runs, folds, each) for split, each in answers.items()}
    unseen = pd.concat(outcomes.values(), ignore_index=True)
    widths = {
        (split, name): _steady_widths(start, unseen[unseen[split] != name])
        for split in answers
        for name in runs[split].unique()
    }
    found: dict[tuple[str, int], _Sensitivity] = {}
    simulated = [(split, row) for split in answers for row in answers[split].simulated]
    tasks = [_with_doubt(context, answers[split], row, widths[split, runs[split][row]]) for split, row in simulated]
    shifted = run_parallel(step_sensitivity, tasks, len(tasks), "Simulating other step times", folds.estimators.jobs)
    for (split, row), (_, _, doubt), shifts in zip(simulated, tasks, shifted, strict=True):
        found[split, row] = doubt, shifts
        more = run_evidence(doubt, shifts, answers[split].results.ttft_p99_ms[row])
        more |= {
            f"{way}_{metric}": abs(end)
            for metric in METRICS
            for way, end in zip(("falls", "rises"), shifts[metric], strict=True)
        }
        outcomes[split].loc[row, list(more)] = list(more.values())
    unseen = pd.concat(outcomes.values(), ignore_index=True)

    scored = {}
    for split, rows in outcomes.items():
        parts = []
        for name, own in rows.groupby(split):
            its_widths = widths[split, str(name)]
            parts.append(steady_ends(own[~own.is_simulated], its_widths))
            if own.is_simulated.any():
                its_widths = its_widths | _simulated_widths(start, unseen[unseen[split] != name])
                ends = {
                    row: _simulated_ends(answers[split], row, found[split, row], its_widths, own.is_saturated[row])
                    for row in own.index[own.is_simulated]
                }
                parts.append(pd.DataFrame.from_dict(ends, orient="index"))
        scored[split] = rows[[*METRICS, "is_saturated", "is_simulated", "has_experts"]].join(pd.concat(parts))
        scored[split] = scored[split].join(answers[split].results.reindex(columns=ONLY_SCORED).astype(float))
    return _steady_widths(start, unseen) | _simulated_widths(start, unseen), scored
