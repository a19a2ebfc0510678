"""The corpus predicted with each source and each model family left out, with and without a fit of the costs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from opcost.context import Context
from opcost.features.ops.declaration import Floats
from opcost.pipeline.runs.conformal import deployment_weights
from opcost.pipeline.runs.corpus import cases_of
from opcost.pipeline.runs.engine_fitting import Belief, fit_costs, take_slopes
from opcost.pipeline.runs.estimators import Answers, Costs, Estimators
from opcost.progress import progress
from opcost.serving.step.costs import EngineCosts

SPLITS = ("source", "family")
# What the runs identify. Kernels are the same in every engine, while each has its own Python around them.
_BELIEFS = {
    "step_host_ms": Belief(0.5, 0.2),
    "sequence_host_ms": Belief(0.5, 0.2),
    "unoverlapped_host_factor": Belief(0.3),
    "eager_launch_ms": Belief(0.1, 0.3),
    "compound_call_ms": Belief(0.1, 0.7),
    "graph_piece_ms": Belief(0.3),
    "small_kernel_ms": Belief(0.3, 0.15),
    "glue_kernel_ms": Belief(0.5),
    "rank_wait_ms": Belief(0.5, 0.7),
    "routing_share": Belief(0.1, 0.2),
    "prefill_scale": Belief(0.03),
    "blackwell_prefill_scale": Belief(0.15),
    "attention_scale": Belief(0.1),
    # `request_ms` would take up the waits of closed loops, and pass them on to requests that arrive at a rate.
    "front_end_share": Belief(0.7),
}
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
    # By how much each run's TPOT magnifies an error in step times.
    feedback: Floats
    unfitted: Answers
    # By split, and empty if nothing was fitted.
    fitted: dict[str, Answers]
    # By engine: the costs to export, and whether they are fitted ones.
    costs: Costs
    is_fitted: dict[str, bool]

    def exported(self, split: str) -> Answers:
        """Each run's answer under the kind of costs that its engine gets."""
        fitted = np.array([self.is_fitted[engine] for engine in self.estimators.engines])
        return Answers.join([self.unfitted.take(~fitted), *([self.fitted[split].take(fitted)] if fitted.any() else [])])


def _weights(context: Context, runs: pd.DataFrame, feedback: Floats, unfitted: Answers) -> Floats:
    """Of TPOT and TTFT. Each says nothing where it would only absorb another error."""
    lanes = {(entry.gpu, entry.engine) for entry in context.export.entries if entry.op == "gemm"}
    has_tables = [(context.gpu(gpu).name, engine) in lanes for gpu, engine in zip(runs.gpu, runs.engine, strict=True)]
    assumed = runs.assumed.str.split()
    trust = _TRUST_PER_ASSUMPTION ** assumed.map(len).to_numpy() * has_tables / feedback**2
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


def fit_folds(context: Context, runs: pd.DataFrame, policy: str, jobs: int) -> Folds:
    """By `policy`, an engine's fit is exported always, never, or if its error is lower on both splits."""
    estimators = Estimators(context, cases_of(runs), jobs)
    start = dict.fromkeys(sorted(set(estimators.engines.tolist())), EngineCosts())
    every_run = np.ones(len(runs), dtype=bool)
    measured_ms = runs[["measured_tpot_ms", "measured_ttft_ms"]].to_numpy()
    feedback = estimators.feedback(start, measured_ms[:, 0])
    unfitted = estimators.answers(start, every_run)
    is_fitted = dict.fromkeys(start, False)
    fitted = {}
    costs = start
    if policy != "never":
        weights = _weights(context, runs, feedback, unfitted)
        slopes = take_slopes(estimators, start, _BELIEFS, weights.sum(axis=1) > 0, unfitted.times_ms(len(runs)))
        for split in SPLITS:
            folds = [(runs[split] == name).to_numpy() for name in runs[split].unique()]
            parts = []
            for left_out in progress(folds, len(folds), f"Leaving each {split} out"):
                without = fit_costs(slopes, measured_ms, weights * ~left_out[:, None], _OUTLIER_ERRORS, start)
                parts.append(estimators.answers(without, left_out))
            fitted[split] = Answers.join(parts)
        for engine, own in runs.groupby(estimators.engines):
            is_better = all(_mean_error(own, each) < _mean_error(own, unfitted) for each in fitted.values())
            is_fitted[str(engine)] = is_better or policy == "always"
        of_all = fit_costs(slopes, measured_ms, weights, _OUTLIER_ERRORS, start)
        costs = {engine: (of_all if is_fitted[engine] else start)[engine] for engine in start}
    return Folds(
        estimators=estimators, feedback=feedback, unfitted=unfitted, fitted=fitted, costs=costs, is_fitted=is_fitted
    )
