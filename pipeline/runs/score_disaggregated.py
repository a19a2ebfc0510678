"""Predict the measured runs on separate prefill and decode workers. No parameter is fitted to them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.cases import ServingCase
from opcost.estimate.context import Context
from opcost.estimate.engine.sureness import range_factors
from opcost.estimate.steady.admission import Loads, explain_failure
from opcost.estimate.steady.batch import ServingBatch, assemble
from opcost.estimate.steady.disaggregated import DISAGGREGATED_WIDTH, closed_loop, decode_workers, prefill_workers
from opcost.plan.space import at_loads, unqueued_loads

_SHARED = ("model", "gpu", "engine", "weights", "input_len", "output_len")


def _pool(context: Context, run: Mapping[Any, Any], pool: str) -> ServingBatch:
    """A decode worker at every load that it can hold; a prefill worker at its recorded batch."""
    layout = {name: run[f"{pool}_{name}"] for name in ("tp", "pp", "ep", "attention_dp")}
    if context.architecture(run["model"]).experts is None:
        layout["ep"] = 1
    version = run["engine_version"] if isinstance(run["engine_version"], str) else ""
    case = ServingCase(**{name: run[name] for name in _SHARED}, **layout, engine_version=version)
    deployment = context.deployment(case)
    row = Loads.of(deployment, [case])
    loads = unqueued_loads(deployment, row, 1.02)
    if not len(loads):
        raise explain_failure(deployment, case)
    if pool == "prefill":
        loads = np.array([run["prefill_batch"] * case.attention_dp * case.pp])
    return assemble(context, [(deployment, at_loads(deployment, row, loads))])


def _predict(context: Context, run: Mapping[Any, Any]) -> dict[str, Any]:
    try:
        prefill, decode = prefill_workers(_pool(context, run, "prefill")), _pool(context, run, "decode")
    except (InputError, DoesNotFitError) as error:
        return {"error": str(error)}
    decoders, profile = decode_workers(decode), decode.profiles[0]
    ttft_ms, tpot_ms = closed_loop(
        prefill, run["prefill_workers"], decoders, run["decode_workers"], run["output_len"], run["concurrency"]
    )
    width = np.hypot(decoders.log_width.mean(), DISAGGREGATED_WIDTH)
    result: dict[str, Any] = {}
    for name, value, log_range in (("ttft_ms", ttft_ms, profile.ttft_range), ("tpot_ms", tpot_ms, profile.tpot_range)):
        low, high = range_factors(log_range, width)
        result |= {name: value, f"{name}_low": value * low, f"{name}_high": value * high}
    return result


def score_disaggregated(context: Context, runs: pd.DataFrame) -> pd.DataFrame:
    answers = pd.DataFrame([_predict(context, run) for run in runs.to_dict("records")], index=runs.index)
    return runs.join(answers.reindex(columns=answers.columns.union(["ttft_ms", "tpot_ms"])))
