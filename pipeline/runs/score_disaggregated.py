"""Predict the measured disaggregated runs. No cost is fitted to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from opcost.context import Context
from opcost.doubt import log_range
from opcost.engines.exchange import MOST_LOW_LATENCY_TOKENS
from opcost.engines.launching import nodes_of
from opcost.errors import DoesNotFitError, InputError
from opcost.pipeline.runs.conformal import deployment_weights, fit_widths
from opcost.pipeline.runs.serving_folds import MISLABELLED_ERROR
from opcost.pipeline.runs.serving_ranges import AllWidths, steady_ends
from opcost.serving.steady.admission import Loads, admit, explain_failure
from opcost.serving.steady.batch import ServingBatch, assemble
from opcost.serving.steady.disaggregated import closed_loop, decode_workers, prefill_workers
from opcost.serving.step.widths import DEFAULT_WIDTHS
from opcost.spec.cases import ServingCase

_SHARED = ("model", "gpu", "engine", "weights", "kv_cache", "input_len", "output_len")
_MOST_CLIENTS = 2**15
_LOAD_POINTS = 400
_REASON = "disaggregated"
_FLEET = ["model", "gpu", "engine"]


def _pool(context: Context, run: Mapping[Any, Any], pool: str) -> ServingBatch:
    """A decode worker at every load that it can hold; a prefill worker at its recorded batch."""
    layout = {name: run[f"{pool}_{name}"] for name in ("tp", "pp", "ep", "attention_dp")}
    if context.architecture(run["model"]).experts is None:
        layout["ep"] = 1
    version = run["engine_version"] if isinstance(run["engine_version"], str) else ""
    case = ServingCase(**{name: run[name] for name in _SHARED}, **layout, engine_version=version)
    # The runs record no exchange. Across nodes, SGLang's recipes all use DeepEP.
    placement = context.placement(case)
    if case.engine == "sglang" and placement.layout.is_wide and nodes_of(placement) > 1:
        case = replace(case, expert_exchange="deepep", max_seqs=min(run[f"{pool}_batch"], MOST_LOW_LATENCY_TOKENS))
    deployment = context.resolve(case)
    load = Loads.of([case])
    most = admit(deployment, load.at(np.array([_MOST_CLIENTS * case.attention_dp]))).work.admitted[0]
    if most < 1:
        raise explain_failure(deployment, case)
    per_rank = np.unique(np.geomspace(1, most, _LOAD_POINTS).round())
    if pool == "prefill":
        per_rank = np.array([run["prefill_batch"] * case.pp])
    return assemble(context, [(deployment, admit(deployment, load.at(per_rank * case.attention_dp)))])


def _predict(context: Context, run: Mapping[Any, Any]) -> dict[str, Any]:
    """With the reasons to doubt its decode workers."""
    try:
        prefillers = prefill_workers(_pool(context, run, "prefill"))
        decode = _pool(context, run, "decode")
    except (InputError, DoesNotFitError) as error:
        return {"error": str(error)}
    decoders = decode_workers(decode)
    ttft_ms, tpot_ms = closed_loop(
        prefillers, run["prefill_workers"], decoders, run["decode_workers"], run["output_len"], run["concurrency"]
    )
    reasons = {reason: float(amounts.mean()) for reason, amounts in decoders.evidence.items()}
    return {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, **reasons}


def _widths(scored: pd.DataFrame, aggregated: AllWidths) -> AllWidths:
    """Disaggregation's own widths are what it takes, beside all others, to cover these runs."""
    widths = dict(aggregated)
    deployments = scored.groupby([*_FLEET, "weights", "prefill_tp", "decode_tp"]).ngroup()
    is_mislabelled = np.abs(np.log(scored.measured_tpot_ms / scored.tpot_ms)) > MISLABELLED_ERROR
    known = (0.0, 0.0)
    for name, metric in (("step", "tpot_ms"), ("ttft", "ttft_ms")):
        others = {reason: ends for reason, ends in widths[name].items() if reason != _REASON}
        errors = np.log(scored[f"measured_{metric}"] / scored[metric]).to_numpy(copy=True)
        errors[is_mislabelled] = np.nan
        start = {_REASON: DEFAULT_WIDTHS[name][_REASON]}
        # Nearly all these runs are of one kind of fleet, so the side to which they err says little of another.
        settled = log_range(others, scored, known)
        own = fit_widths(errors, scored, deployment_weights(deployments), start, settled, symmetric=True)
        widths[name] = others | own
        known = log_range(widths[name], scored)
    return widths


def score_disaggregated(context: Context, runs: pd.DataFrame, aggregated: AllWidths) -> tuple[AllWidths, pd.DataFrame]:
    """Return all widths, and the runs with their predictions. A fleet's ranges come from the other fleets."""
    answers = pd.DataFrame([_predict(context, run) for run in runs.to_dict("records")], index=runs.index)
    scored = runs.join(answers.reindex(columns=answers.columns.union(["ttft_ms", "tpot_ms"])))
    ends = [steady_ends(own, _widths(scored.drop(own.index), aggregated)) for _, own in scored.groupby(_FLEET)]
    kept = scored[[*runs.columns, "ttft_ms", "tpot_ms"]]
    return _widths(scored, aggregated), kept.join(pd.concat(ends))
