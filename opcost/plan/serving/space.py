"""The serving deployments and loads that a search covers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from opcost.context import Context
from opcost.engines.deployment import Deployment
from opcost.engines.interface import Role
from opcost.engines.launchers import LAUNCHERS
from opcost.engines.obstacles import cuts_a_group, handover_obstacle, obstacle
from opcost.engines.placement import Layout, positions_taken
from opcost.engines.prefill_workers import expert_flags
from opcost.engines.refusals import holds_logged_cache
from opcost.engines.whole_prompts import DECODING_ROOM, roomy_budget, whole_tokens
from opcost.errors import DoesNotFitError, InputError
from opcost.plan.serving.choice import Choice, by_expert_flags
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.layouts import other_expert_flags, prefill_layouts, valid_layouts
from opcost.plan.serving.request import ServingRequest
from opcost.serving.steady.admission import explain_failure
from opcost.spec.cases import ServingCase
from opcost.spec.deployment import EngineSpec, SpeculationSpec

# Lengths do not count the chat template.
TEMPLATE_TOKENS = 256
_PROMPT_ROOM = 1.25
_BUDGET_STEP = 1024


@dataclass(frozen=True)
class Offer:
    """What one engine can run on one kind of GPU, and the workers that might prefill for it if they hold a request."""

    choices: list[Choice]
    prefillers: list[Choice]


@dataclass(frozen=True)
class Space:
    offers: list[Offer]
    notes: list[str]
    # All that were asked about, with an offer or without.
    gpu_names: list[str]

    @property
    def members(self) -> Iterator[object]:
        """What a result from another process must refer to, since they are told apart by identity."""
        for offer in self.offers:
            for choice in (*offer.choices, *offer.prefillers):
                yield from (choice, choice.placement)


def _token_budget(deployment: Deployment, request: ServingRequest, demand: Demand) -> int | None:
    """An engine that does not chunk turns away any prompt above its budget, so it gets room for the longest."""
    scheduler = deployment.rules
    if scheduler.chunked_prefill:
        return request.base.token_budget
    longest = whole_tokens(scheduler, demand.longest_prompt + demand.image_tokens, demand.longest_output)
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

    def __init__(self, context: Context, request: ServingRequest, demand: Demand, role: Role = "replica") -> None:
        self._context = context
        self._role = role
        self._request = request
        self._demand = demand
        self.obstacles: dict[tuple[str, str], str] = {}
        self.too_small: list[Choice] = []

    def _deployment(self, kind: Mapping[str, Any], **flags: Any) -> Choice:
        lengths = {
            "input_len": max(round(self._demand.input_len), 1),
            "output_len": max(int(self._demand.output_len), 1),
        }
        case = ServingCase.of(self._request.base, gpu=kind["gpu"], requests=None, **flags, **lengths)
        deployment = Deployment(self._context.placement(case), EngineSpec.of(case), self._role)
        return Choice(deployment=deployment, case=case, gpu_price=kind["gpu_price"])

    def _started(self, choice: Choice, *, is_usual: bool = True) -> Choice | None:
        deployment, case = choice.deployment, choice.case
        if cause := _obstacle(deployment, self._request):
            if is_usual:
                self.obstacles[deployment.placement.gpu.name, case.engine] = cause
            return None
        if token_budget := _token_budget(deployment, self._request, self._demand):
            choice = choice.with_budget(token_budget)
        if self._role == "prefill" and not self._request.pins_prefill:  # most are never needed, and this is slow
            return choice
        architecture = choice.placement.architecture
        positions = positions_taken(architecture, case.input_len + choice.placement.image_tokens, case.output_len)
        if positions > architecture.max_positions or not choice.holds_a_request or not holds_logged_cache(deployment):
            self.too_small.append(choice)
            return None
        return choice

    def choices(self, kind: Mapping[str, Any], engine: str, layouts: Iterable[Layout]) -> list[Choice]:
        choices = []
        for layout in layouts:
            usual = self._deployment(kind, engine=engine, **asdict(layout))
            choices.append(self._started(usual))
            for flags in other_expert_flags(self._request, usual.placement):
                other = self._deployment(kind, engine=engine, **asdict(layout), **flags)
                choices.append(self._started(other, is_usual=False))
        return list(filter(None, choices))

    def prefillers(self, kind: Mapping[str, Any], decoders: list[Choice], layouts: list[Layout]) -> list[Choice]:
        """Each layout with the flags for its experts that it would take from some decode worker."""
        architecture = decoders[0].placement.architecture
        ways = dict.fromkeys(
            (layout, tuple(expert_flags(architecture, group[0].placement.spec, layout).items()))
            for layout, group in product(layouts, by_expert_flags(decoders))
        )
        engine = decoders[0].case.engine
        tried = (self._deployment(kind, engine=engine, **asdict(layout), **dict(flags)) for layout, flags in ways)
        return list(filter(None, map(self._started, tried)))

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


def _ready_to_start(offers: list[list[Choice]]) -> tuple[list[list[Choice]], list[str]]:
    """Where some engines can make the weights' format from the user's checkpoint, only they are offered."""
    firsts = [choices[0] for choices in offers]
    unready = [each for each in firsts if LAUNCHERS[each.case.engine].needs_other_checkpoint(each.placement)]
    if len(unready) in (0, len(offers)):
        return offers, []
    engines = dict.fromkeys(each.case.engine for each in unready)
    note = (
        f"{' and '.join(engines)} is left out: it cannot turn this checkpoint into"
        f" {unready[0].placement.formats.weights}. Plan with a quantized checkpoint's id to include it."
    )
    return [choices for choices in offers if choices[0].case.engine not in engines], [note]


def _prefill_survey(context: Context, request: ServingRequest, demand: Demand) -> _Survey:
    pins = {**request.pins, "kv_cache_tokens": None}
    has_own_layout = request.pinned("prefill_tp") or request.pinned("prefill_attention_dp")
    if has_own_layout and (request.pinned("prefill_attention_dp") or 1) != request.base.attention_dp:
        pins |= {"token_budget": None, "max_seqs": None}  # they were given for each of another number of ranks
    pins["token_budget"] = request.pinned("prefill_token_budget") or pins.get("token_budget")
    return _Survey(context, replace(request, pins=pins), demand, "prefill")


def _prefill_kind(context: Context, request: ServingRequest, decode: Choice) -> Mapping[str, Any]:
    gpu = request.pinned("prefill_gpu") or decode.case.gpu
    listed = (kind["gpu_price"] for kind in request.kinds if context.gpu(kind["gpu"]) == context.gpu(gpu))
    price = request.pinned("prefill_gpu_price") or next(listed, None)
    if bool(price) != request.has_prices:
        raise InputError("give both gpu_price and prefill_gpu_price, or neither.")
    return {"gpu": gpu, "gpu_price": price}


def _with_prefillers(
    context: Context, request: ServingRequest, demand: Demand, offers: list[list[Choice]], layouts: list[Layout]
) -> list[Offer]:
    if "disaggregated" not in request.modes:
        return [Offer(choices, []) for choices in offers]
    survey = _prefill_survey(context, request, demand)
    layouts = prefill_layouts(offers[0][0].placement.architecture, request, layouts)
    paired = [
        Offer(each, survey.prefillers(_prefill_kind(context, request, each[0]), each, layouts)) for each in offers
    ]
    if request.pins_prefill:
        pairs = [pair for offer in paired for pair in product(offer.prefillers, offer.choices)]
        if not pairs:
            failure = survey.failure()
            raise type(failure)(f"on the prefill workers, {failure}")
        if not any(prefill.can_hand_over_to(decode) for prefill, decode in pairs):
            raise InputError(f"{handover_obstacle(*(each.placement for each in pairs[0]))}.")
    return paired


def survey_space(context: Context, request: ServingRequest, demand: Demand) -> Space:
    """Every deployment that its engine can start and that holds a request. Raises the reason if there is none."""
    survey = _Survey(context, request, demand)
    layouts = valid_layouts(context.architecture(request.base.model), request)
    kinds = {context.gpu(kind["gpu"]): kind for kind in request.kinds}
    offers = [survey.choices(kind, engine, layouts) for kind, engine in product(kinds.values(), request.engines)]
    offers = list(filter(None, offers))
    if not offers:
        raise survey.failure()
    seen = {(each.placement.gpu.name, each.case.engine) for each in (*(each[0] for each in offers), *survey.too_small)}
    notes = [
        f"{engine} is left out on {gpu}: it {cause}."
        for (gpu, engine), cause in survey.obstacles.items()
        if (gpu, engine) not in seen
    ]
    offers, unready_notes = _ready_to_start(offers)
    gpu_names = list(dict.fromkeys(gpu.name for gpu in kinds))
    return Space(_with_prefillers(context, request, demand, offers, layouts), notes + unready_notes, gpu_names)


def too_few_gpus(request: ServingRequest) -> DoesNotFitError:
    if request.modes == ("disaggregated",):
        return DoesNotFitError(
            f"disaggregated serving needs more than --max-gpus {request.options.max_gpus} here, or a layout whose"
            " KV cache the engine can move from prefill to decode workers."
        )
    return DoesNotFitError(
        f"{request.pinned('replicas')} replicas need more than the {request.options.max_gpus} GPUs of --max-gpus."
    )
