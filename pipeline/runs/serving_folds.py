"""The corpus predicted with each source and each model family left out, with and without a fit of the costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from opcost.context import Context
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.conformal import deployment_weights
from opcost.pipeline.runs.corpus import cases_of
from opcost.pipeline.runs.engine_fitting import fit_costs, take_slopes
from opcost.pipeline.runs.estimators import Answers, Costs, Estimators
from opcost.pipeline.runs.priors import Priors
from opcost.progress import progress
from opcost.serving.steady.case_arrays import Flags
from opcost.serving.step.costs import EngineCosts

# The usual log errors of TPOT and TTFT, and those beyond which a run hardly steers.
_NOISE = np.array([0.05, 0.1])
_OUTLIER_ERRORS = (0.1, 0.2)
# What a run counts for, for each of its settings that is only assumed.
_TRUST_PER_ASSUMPTION = 0.75
# Beyond this log error, a run that leaves settings unstated is taken to have had others. It is still scored.
MISLABELLED_ERROR = 0.7


@dataclass(frozen=True, kw_only=True)
class Folds:
    estimators: Estimators
    priors: Priors
    # By how much each run's TPOT magnifies an error in step times.
    feedback: Floats
    unfitted: Answers
    # By split: with every cost fitted, if any was; and with those that are exported.
    fitted: dict[str, Answers]
    exported: dict[str, Answers]
    # By group: the costs to export, and the names of those that are fitted.
    costs: Costs
    fitted_names: dict[str, tuple[str, ...]]

    def exporting(self, group: str, names: tuple[str, ...], costs: Costs, trials: dict[str, Answers]) -> Folds:
        own = self.estimators.groups == group
        return replace(
            self,
            exported={
                split: Answers.join([self.exported[split].take(~own), each.take(own)]) for split, each in trials.items()
            },
            costs={**self.costs, group: costs[group]},
            fitted_names=self.fitted_names | {group: names},
        )


def _weights(runs: pd.DataFrame, feedback: Floats, unfitted: Answers) -> Floats:
    """Of TPOT and TTFT. Each says nothing where it would only absorb another error."""
    assumed = runs.assumed.str.split()
    trust = _TRUST_PER_ASSUMPTION ** assumed.map(len).to_numpy() / feedback**2
    # A deployment's runs share much of their error, but each also shows another load.
    trust = trust * np.sqrt(deployment_weights(runs.deployment.astype("str") + runs.set))
    weights = trust[:, None] / _NOISE**2
    is_queued = unfitted.results.reindex(index=runs.index, columns=["saturated"]).saturated.eq(True)
    weights[is_queued | assumed.map(lambda names: "requests" in names), 1] = 0
    weights[assumed.map(lambda names: "lengths" in names)] = 0
    return np.asarray(weights)


def _mean_error(runs: pd.DataFrame, answers: Answers) -> float:
    errors = np.abs(np.log(answers.results.tpot_ms.reindex(runs.index) / runs.measured_tpot_ms))
    counted = errors.fillna(MISLABELLED_ERROR).clip(upper=MISLABELLED_ERROR)
    return float(np.average(counted, weights=deployment_weights(runs.deployment.astype("str") + runs.set)))


def _with_only(names: Sequence[str], fitted: Costs, start: EngineCosts) -> Costs:
    return {group: replace(start, **{name: getattr(own, name) for name in names}) for group, own in fitted.items()}


def fit_folds(context: Context, runs: pd.DataFrame, priors: Priors, policy: str, jobs: int) -> Folds:
    """By `policy`, a group's fit is exported always, never, or if its error is lower on every split."""
    estimators = Estimators(context, cases_of(runs), jobs)
    start = dict.fromkeys(sorted(set(estimators.groups.tolist())), priors.costs)
    measured_ms = runs[["measured_tpot_ms", "measured_ttft_ms"]].to_numpy()
    feedback = estimators.feedback(start, measured_ms[:, 0])
    unfitted = estimators.answers(start, np.ones(len(runs), dtype=bool))
    folds = Folds(
        estimators=estimators,
        priors=priors,
        feedback=feedback,
        unfitted=unfitted,
        fitted={},
        exported=dict.fromkeys(priors.splits, unfitted),
        costs=start,
        fitted_names=dict.fromkeys(start, ()),
    )
    if policy == "never":
        return folds
    weights = _weights(runs, feedback, unfitted)
    if priors.needs_tables:
        weights[~runs.is_measured_gpu] = 0
    slopes = take_slopes(estimators, start, priors.beliefs, weights.sum(axis=1) > 0, unfitted.times_ms(len(runs)))

    @cache
    def fit_without(split: str, name: str | None) -> Costs:
        kept = (runs[split] != name).to_numpy()
        return fit_costs(slopes, measured_ms, weights * kept[:, None], _OUTLIER_ERRORS, start)

    def left_out(split: str, names: Sequence[str], wanted: Flags) -> Answers:
        values = runs[split][wanted].unique()
        parts = []
        for name in progress(values, len(values), f"Leaving each {split} out"):
            costs = _with_only(names, fit_without(split, name), priors.costs)
            parts.append(estimators.answers(costs, wanted & (runs[split] == name).to_numpy()))
        return Answers.join(parts)

    for names in filter(None, (tuple(priors.beliefs), priors.separable)):
        is_open = np.array([not folds.fitted_names[group] for group in estimators.groups])
        if is_open.any():
            trials = {split: left_out(split, names, is_open) for split in priors.splits}
            of_all = _with_only(names, fit_without(priors.splits[0], None), priors.costs)
            folds = replace(folds, fitted=folds.fitted or trials)
            for group, own in runs[is_open].groupby(estimators.groups[is_open]):
                is_better = all(_mean_error(own, each) < _mean_error(own, unfitted) for each in trials.values())
                if is_better or policy == "always":
                    folds = folds.exporting(str(group), names, of_all, trials)
    return folds
