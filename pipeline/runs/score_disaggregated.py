"""Predict the measured disaggregated runs. No cost is fitted to them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from opcost.context import Context
from opcost.errors import DoesNotFitError, InputError
from opcost.models.ranges import covering_quantile
from opcost.serving.steady.admission import Loads, admit, explain_failure
from opcost.serving.steady.batch import ServingBatch, assemble
from opcost.serving.steady.disaggregated import closed_loop, decode_workers, prefill_workers
from opcost.serving.step.costs import EngineProfile
from opcost.serving.step.sureness import range_factors
from opcost.spec.cases import ServingCase

_SHARED = ("model", "gpu", "engine", "weights", "kv_cache", "input_len", "output_len")
_MOST_CLIENTS = 2**15
_LOAD_POINTS = 400


def _pool(context: Context, run: Mapping[Any, Any], pool: str) -> ServingBatch:
    """A decode worker at every load that it can hold; a prefill worker at its recorded batch."""
    layout = {name: run[f"{pool}_{name}"] for name in ("tp", "pp", "ep", "attention_dp")}
    if context.architecture(run["model"]).experts is None:
        layout["ep"] = 1
    version = run["engine_version"] if isinstance(run["engine_version"], str) else ""
    case = ServingCase(**{name: run[name] for name in _SHARED}, **layout, engine_version=version)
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
    """Its ranges are those of an aggregated deployment, as log half-widths."""
    try:
        prefillers = prefill_workers(_pool(context, run, "prefill"))
        decode = _pool(context, run, "decode")
    except (InputError, DoesNotFitError) as error:
        return {"error": str(error)}
    decoders = decode_workers(decode)
    ttft_ms, tpot_ms = closed_loop(
        prefillers, run["prefill_workers"], decoders, run["decode_workers"], run["output_len"], run["concurrency"]
    )
    profile = decode.profiles[0]
    result = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms}
    for name, log_range in (("ttft_ms", profile.ttft_range), ("tpot_ms", profile.tpot_range)):
        low, high = range_factors(log_range, decoders.log_width.mean())
        result[f"{name}_below"] = -float(np.log(low))
        result[f"{name}_above"] = float(np.log(high))
    return result


def added_width(scored: pd.DataFrame) -> float:
    """The log half-width that, added in quadrature, brings nine in ten of the measured TPOTs into range."""
    answered = scored[scored.tpot_ms.notna()]
    if answered.empty:
        return EngineProfile.disaggregated_width
    error = np.log(answered.measured_tpot_ms / answered.tpot_ms)
    covered = np.where(error > 0, answered.tpot_ms_above, answered.tpot_ms_below)
    return round(covering_quantile(np.sqrt(np.maximum(error**2 - covered**2, 0)).to_numpy()), 4)


def score_disaggregated(context: Context, runs: pd.DataFrame) -> pd.DataFrame:
    """A family's ranges take their added width from the other families, so that their coverage is out of fold."""
    answers = pd.DataFrame([_predict(context, run) for run in runs.to_dict("records")], index=runs.index)
    always = [name + end for name in ("ttft_ms", "tpot_ms") for end in ("", "_below", "_above")]
    scored = runs.join(answers.reindex(columns=answers.columns.union(always)))
    widths = scored.family.map({name: added_width(scored[scored.family != name]) for name in set(scored.family)})
    for name in ("ttft_ms", "tpot_ms"):
        scored[f"{name}_low"] = scored[name] * np.exp(-np.hypot(scored[f"{name}_below"], widths))
        scored[f"{name}_high"] = scored[name] * np.exp(np.hypot(scored[f"{name}_above"], widths))
    return scored
