"""The serving deployments and loads that a search covers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields
from itertools import product
from pathlib import Path

import numpy as np

from opcost.errors import DoesNotFitError, InputError
from opcost.estimate.cases import ServingCase
from opcost.estimate.context import Context
from opcost.estimate.forward.deployment import Deployment, Layout, check_layout
from opcost.estimate.steady.admission import Admission, Loads, admit, explain_failure
from opcost.features.engines import ENGINES, engine_name
from opcost.features.ops.declaration import Floats
from opcost.plan.request import ServingRequest

_MAX_WORKER_GPUS = 64
_MAX_PIPELINE = 8
_EVERY_LOAD_UP_TO = 256
_MAX_LOAD = 2**15
_LAYOUT_NAMES = ("tp", "pp", "ep", "attention_dp")


def _powers_of_two(limit: int) -> list[int]:
    return [2**power for power in range(limit.bit_length())]


def _layouts(context: Context, request: ServingRequest, gpu: str | Path) -> Iterator[Layout]:
    architecture, device = context.architecture(request.model), context.gpu(gpu)
    limit = min(request.max_gpus, _MAX_WORKER_GPUS)
    node = int(device.gpus_per_node)
    tps = (
        [request.tp] if request.tp else [tp for tp in range(1, min(limit, 2 * max(node, 8)) + 1) if tp <= 8 or tp == 16]
    )
    pps = [request.pp] if request.pp else _powers_of_two(min(limit, _MAX_PIPELINE))
    # For a dense model, attention-data parallelism is the same as more replicas.
    dps = [request.attention_dp] if request.attention_dp else _powers_of_two(limit if architecture.experts else 1)
    for tp, pp, dp in product(tps, pps, dps):
        # Engines do not combine pipelines with data-parallel attention.
        if tp * pp * dp > request.max_gpus or (pp > 1 and dp > 1 and not (request.pp and request.attention_dp)):
            continue
        if tp * pp * dp <= limit or request.tp or request.pp or request.attention_dp:
            eps = [request.ep] if request.ep else _powers_of_two(tp * dp if architecture.experts else 1)
            yield from (Layout(tp, pp, ep, dp) for ep in eps)


def _can_launch(engine: str, layout: Layout) -> bool:
    """vLLM's expert parallelism takes all GPUs or none; TensorRT-LLM's data-parallel attention does too."""
    if engine == "vllm":
        return layout.ep in (1, layout.stage_gpus)
    return engine != "trtllm" or layout.attention_dp == 1 or layout.tp == 1


def base_case(request: ServingRequest, gpu: str | Path, engine: str, layout: Layout) -> ServingCase:
    shared = ("model", "engine_version", "weights", "kv_cache", "input_len", "output_len")
    limits = ("token_budget", "max_seqs", "memory_fraction")
    given = {name: getattr(request, name) for name in (*shared, *limits)}
    return ServingCase(gpu=gpu, engine=engine, **given, **{f.name: getattr(layout, f.name) for f in fields(layout)})


def deployments(context: Context, request: ServingRequest) -> list[tuple[Deployment, Loads]]:
    """Those that hold at least one request, each with the load asked for. Raises the reason if there are none."""
    architecture, found = context.architecture(request.model), []
    engines = [engine_name(request.engine)] if request.engine else ENGINES
    invalid: list[InputError] = []
    too_small: list[tuple[Deployment, ServingCase]] = []
    for gpu in request.gpus:
        for layout in _layouts(context, request, gpu):
            try:
                check_layout(architecture, layout)
            except InputError as error:
                invalid.append(error)
                continue
            for engine in (engine for engine in engines if _can_launch(engine, layout)):
                case = base_case(request, gpu, engine, layout)
                deployment = context.deployment(case)
                row = Loads.of(deployment, [case])
                too_long = case.input_len + case.output_len > architecture.max_positions
                if too_long or admit(deployment, row).work.admitted[0] < 1:
                    too_small.append((deployment, case))
                else:
                    found.append((deployment, row))
    if found:
        return found
    if too_small:
        failure: InputError | DoesNotFitError = explain_failure(
            *max(
                too_small, key=lambda pair: (pair[0].layout.gpus * pair[0].gpu.memory_gib, -pair[0].layout.attention_dp)
            )
        )
        raise failure
    pinned = ", ".join(f"{name} {getattr(request, name)}" for name in _LAYOUT_NAMES if getattr(request, name))
    raise invalid[-1] if invalid else InputError(f"no layout with {pinned} can be launched on {request.max_gpus} GPUs.")


def at_loads(deployment: Deployment, row: Loads, concurrencies: Floats) -> Admission:
    """What one deployment admits at each concurrency."""
    return admit(deployment, row.at(concurrencies))


def unqueued_loads(deployment: Deployment, row: Loads, growth: float, every_up_to: int = _EVERY_LOAD_UP_TO) -> Floats:
    """Concurrencies up to the most that run at once: each small one, then steps of `growth`, on graph sizes."""
    groups = deployment.layout.attention_dp
    most = at_loads(deployment, row, np.array([_MAX_LOAD * groups])).work.admitted[0]
    large = np.round(every_up_to * growth ** np.arange(np.log(_MAX_LOAD / every_up_to) / np.log(growth)) / 8) * 8
    per_group = np.unique(np.concatenate([np.arange(1, every_up_to), large, [most]]))
    return np.asarray(per_group[(per_group >= 1) & (per_group <= most)] * groups)
