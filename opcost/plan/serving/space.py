"""The serving deployments and loads that a search covers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from opcost.context import Context
from opcost.engines.deployment import Deployment
from opcost.engines.launchers import LAUNCHERS
from opcost.engines.obstacles import cuts_a_group, obstacle
from opcost.engines.placement import LAYOUT_NAMES, Layout, check_layout
from opcost.engines.refusals import holds_logged_cache
from opcost.engines.whole_prompts import DECODING_ROOM, roomy_budget, whole_tokens
from opcost.errors import DoesNotFitError, InputError
from opcost.plan.serving.choice import Choice, in_role
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.request import ServingRequest
from opcost.progress import progress
from opcost.serving.steady.admission import explain_failure
from opcost.spec.cases import ServingCase
from opcost.spec.deployment import EngineSpec, SpeculationSpec

# Lengths do not count the chat template.
TEMPLATE_TOKENS = 256
_PROMPT_ROOM = 1.25
_BUDGET_STEP = 1024
_MAX_WORKER_GPUS = 64
_MAX_PIPELINE = 8
_TENSOR_WAYS = (*range(1, 9), 16)


@dataclass(frozen=True)
class Space:
    choices: list[Choice]
    # The choices that might be prefill workers. `--prefill-tp` and `--tp` pin them apart.
    prefillers: list[Choice]
    notes: list[str]

    def by_runtime(self) -> Iterator[tuple[list[Choice], list[Choice]]]:
        """The choices and the prefillers of one GPU and engine after another, so that few curves are held at once."""
        runtimes = dict.fromkeys(each.placement.runtime for each in self.choices)
        for runtime in progress(runtimes, len(runtimes), "Pricing GPUs and engines"):
            choices = [each for each in self.choices if each.placement.runtime == runtime]
            yield choices, [each for each in self.prefillers if each.placement.runtime == runtime]


def _powers_of_two(limit: int) -> list[int]:
    return [2**power for power in range(limit.bit_length())]


def _layouts(request: ServingRequest, *, has_experts: bool) -> Iterator[Layout]:
    pins = {name: [size] for name in LAYOUT_NAMES if (size := request.pinned(name))}
    limit = min(request.options.max_gpus, _MAX_WORKER_GPUS)
    most_gpus = request.options.max_gpus if pins.keys() - {"ep"} else limit
    # For a dense model, DP attention is the same as more replicas.
    dps = pins.get("attention_dp", _powers_of_two(limit if has_experts else 1))
    for tp, pp, dp in product(pins.get("tp", _TENSOR_WAYS), pins.get("pp", _powers_of_two(_MAX_PIPELINE)), dps):
        # Engines do not combine pipelines with DP attention.
        is_mixed = pp > 1 and dp > 1 and not pins.keys() >= {"pp", "attention_dp"}
        if not is_mixed and tp * pp * dp <= most_gpus:
            yield from (Layout(tp, pp, ep, dp) for ep in pins.get("ep", _powers_of_two(tp * dp if has_experts else 1)))


def _valid_layouts(context: Context, request: ServingRequest) -> list[Layout]:
    architecture = context.architecture(request.base.model)
    pinned = ", ".join(f"{name} {request.pinned(name)}" for name in LAYOUT_NAMES if request.pinned(name))
    reason = InputError(f"no layout with {pinned} can be launched on {request.options.max_gpus} GPUs.")
    valid = []
    for layout in _layouts(request, has_experts=architecture.experts is not None):
        try:
            check_layout(architecture, layout)
        except InputError as error:
            reason = error
        else:
            valid.append(layout)
    if not valid:
        raise reason
    return valid


def _token_budget(deployment: Deployment, request: ServingRequest, demand: Demand) -> int | None:
    """An engine that does not chunk turns away any prompt above its budget, so it gets room for the longest."""
    scheduler = deployment.rules
    if scheduler.chunked_prefill:
        return request.base.token_budget
    longest = whole_tokens(scheduler, demand.longest_prompt, demand.longest_output)
    longest = min(longest, deployment.placement.architecture.max_positions)
    if request.base.token_budget and request.base.token_budget >= longest:
        return roomy_budget(request.base.token_budget, longest, DECODING_ROOM)
    roomy = _BUDGET_STEP * int(np.ceil((_PROMPT_ROOM * longest + TEMPLATE_TOKENS) / _BUDGET_STEP))
    return max(roomy, request.base.token_budget or scheduler.token_budget)


def _obstacle(deployment: Deployment, request: ServingRequest) -> str | None:
    placement = deployment.placement
    cause = obstacle(deployment.started_with(**vars(SpeculationSpec.of(request.base))))
    if not cause and not request.pinned("ep") and cuts_a_group(placement) and placement.formats.weights == "fp8_block":
        return "runs experts that are cut across their blocks with kernels that no table measures; pin --ep to try it"
    return cause


class _Survey:
    """Tries deployments one by one, and keeps the reasons against those that it turns down."""

    def __init__(self, context: Context, request: ServingRequest, demand: Demand) -> None:
        self._context = context
        self._request = request
        self._demand = demand
        self.obstacles: dict[tuple[str, str], str] = {}
        self.too_small: list[Choice] = []

    def _choice(self, kind: Mapping[str, Any], engine: str, layout: Layout) -> Choice | None:
        request = self._request
        lengths = {
            "input_len": max(round(self._demand.input_len), 1),
            "output_len": max(int(self._demand.output_len), 1),
        }
        case = ServingCase.of(request.base, gpu=kind["gpu"], engine=engine, requests=None, **asdict(layout), **lengths)
        deployment = Deployment(self._context.placement(case), EngineSpec.of(case))
        if cause := _obstacle(deployment, request):
            self.obstacles[deployment.placement.gpu.name, engine] = cause
            return None
        choice = Choice(deployment=deployment, case=case, gpu_price=kind["gpu_price"])
        if token_budget := _token_budget(deployment, request, self._demand):
            choice = choice.with_budget(token_budget)
        too_long = case.input_len + case.output_len > choice.placement.architecture.max_positions
        if too_long or not choice.holds_a_request or not holds_logged_cache(deployment):
            self.too_small.append(choice)
            return None
        return choice

    def choices(self, layouts: list[Layout]) -> list[Choice]:
        kinds = {self._context.gpu(kind["gpu"]): kind for kind in self._request.kinds}
        tried = product(kinds.values(), self._request.engines, layouts)
        return [choice for each in tried if (choice := self._choice(*each))]

    def failure(self) -> Exception:
        if not self.too_small:
            reasons = dict.fromkeys(f"{engine} {cause}" for (_, engine), cause in self.obstacles.items())
            return InputError(f"no engine can launch this: {'; '.join(reasons)}.")

        largest = max(
            self.too_small, key=lambda each: (each.gpus * each.placement.gpu.memory_gib, -each.case.attention_dp)
        )
        failure = explain_failure(largest.deployment, largest.case)
        if isinstance(failure, DoesNotFitError):
            return DoesNotFitError(f"{failure} The search stops at --max-gpus {self._request.options.max_gpus}.")
        return failure


def _ready_to_start(choices: list[Choice]) -> tuple[list[Choice], list[str]]:
    """Where some engines can make the weights' format from the user's checkpoint, only they are offered."""
    unready = [each for each in choices if LAUNCHERS[each.case.engine].needs_other_checkpoint(each.placement)]
    if len(unready) in (0, len(choices)):
        return choices, []
    engines = dict.fromkeys(each.case.engine for each in unready)
    note = (
        f"{' and '.join(engines)} is left out: it cannot turn this checkpoint into"
        f" {unready[0].placement.formats.weights}. Plan with a quantized checkpoint's id to include it."
    )
    return [each for each in choices if each.case.engine not in engines], [note]


def _pinned_prefillers(context: Context, request: ServingRequest, demand: Demand) -> list[Choice]:
    architecture = context.architecture(request.base.model)
    pins = {**request.pins, "kv_cache_tokens": None}
    layouts = _valid_layouts(context, request)
    if tp := request.pinned("prefill_tp"):
        check_layout(architecture, Layout(tp=tp))
        spreads = architecture.experts is not None and architecture.experts.count % tp == 0
        layouts = [Layout(tp=tp, ep=ep) for ep in sorted({1, tp if spreads else 1})]
        if request.base.attention_dp > 1:  # limits that were given for each of several ranks are not those of one
            pins |= {"token_budget": None, "max_seqs": None}
    pins["token_budget"] = request.pinned("prefill_token_budget") or pins.get("token_budget")
    return _Survey(context, replace(request, pins=pins), demand).choices(layouts)


def survey_space(context: Context, request: ServingRequest, demand: Demand) -> Space:
    """Every deployment that its engine can start and that holds a request. Raises the reason if there is none."""
    survey = _Survey(context, request, demand)
    choices = survey.choices(_valid_layouts(context, request))
    if not choices:
        raise survey.failure()
    offered = {(each.placement.gpu.name, each.case.engine) for each in choices}
    crowded = {(each.placement.gpu.name, each.case.engine) for each in survey.too_small}
    notes = [
        f"{engine} is left out on {gpu}: it {cause}."
        for (gpu, engine), cause in survey.obstacles.items()
        if (gpu, engine) not in offered | crowded
    ]
    choices, unready_notes = _ready_to_start(choices)
    has_own_settings = any(map(request.pinned, ("prefill_tp", "prefill_token_budget", "kv_cache_tokens")))
    prefillers = _pinned_prefillers(context, request, demand) if has_own_settings else choices
    return Space(choices, in_role(prefillers, "prefill"), notes + unready_notes)


def too_few_gpus(request: ServingRequest) -> DoesNotFitError:
    if request.modes == ("disaggregated",):
        return DoesNotFitError(
            f"disaggregated serving needs more than --max-gpus {request.options.max_gpus} here, or a layout whose"
            " KV cache the engine can move from prefill to decode workers."
        )
    return DoesNotFitError(
        f"{request.pinned('replicas')} replicas need more than the {request.options.max_gpus} GPUs of --max-gpus."
    )
