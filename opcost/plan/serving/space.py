"""The serving deployments and loads that a search covers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from opcost.context import Context
from opcost.engines.interface import Role
from opcost.engines.launchers import LAUNCHERS
from opcost.engines.obstacles import can_hand_over, cuts_a_group, obstacle
from opcost.engines.placement import Layout, Placement, check_layout
from opcost.engines.rules import default_scheduler, engine_of
from opcost.engines.whole_prompts import DECODING_ROOM, roomy_budget, whole_tokens
from opcost.errors import DoesNotFitError, InputError
from opcost.features.ops.declaration import Floats
from opcost.plan.serving.demand import Demand
from opcost.plan.serving.request import LAYOUT_NAMES, ServingRequest
from opcost.progress import progress
from opcost.serving.steady.admission import Admission, Loads, admit, explain_failure
from opcost.spec.cases import ServingCase

# Lengths do not count the chat template.
TEMPLATE_TOKENS = 256
_PROMPT_ROOM = 1.25
_BUDGET_STEP = 1024
_MAX_WORKER_GPUS = 64
_MAX_PIPELINE = 8
_TENSOR_WAYS = (*range(1, 9), 16)
_EVERY_LOAD_UP_TO = 256
_MAX_LOAD = 2**15


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A deployment that its engine can start and that holds a request. `case` has the mean lengths."""

    placement: Placement
    case: ServingCase
    loads: Loads
    gpu_price: float | None

    @property
    def gpus(self) -> int:
        return self.placement.layout.gpus

    @property
    def token_budget(self) -> int:
        return int(self.loads.token_budget[0])

    def in_role(self, role: Role) -> Choice | None:
        """As a separate worker, whose cache may be smaller. None if that does not start or holds no request."""
        loads = Loads.of(self.placement, [self.case], role)
        if obstacle(self.placement, role) or admit(self.placement, loads).work.admitted[0] < 1:
            return None
        return replace(self, loads=loads)

    def with_budget(self, token_budget: int) -> Choice:
        case = replace(self.case, token_budget=token_budget)
        return replace(self, case=case, loads=Loads.of(self.placement, [case]))

    def startable_cap(self, wanted: int) -> int:
        return min(wanted, engine_of(self.placement).largest_cap(self.placement, self.token_budget, self._pool_bytes))

    @cached_property
    def _pool_bytes(self) -> float:
        return float(admit(self.placement, self.loads).memory.cache_pool[0])

    def can_hand_over_to(self, decode: Choice) -> bool:
        return can_hand_over(self.placement.layout, decode.placement.layout)


def in_role(choices: Sequence[Choice], role: Role) -> list[Choice]:
    return [worker for each in choices if (worker := each.in_role(role))]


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
    is_pinned = request.tp or request.pp or request.attention_dp
    limit = min(request.max_gpus, _MAX_WORKER_GPUS)
    tps = [request.tp] if request.tp else _TENSOR_WAYS
    pps = [request.pp] if request.pp else _powers_of_two(_MAX_PIPELINE)
    # For a dense model, attention-data parallelism is the same as more replicas.
    dps = [request.attention_dp] if request.attention_dp else _powers_of_two(limit if has_experts else 1)
    for tp, pp, dp in product(tps, pps, dps):
        # Engines do not combine pipelines with data-parallel attention.
        is_mixed = pp > 1 and dp > 1 and not (request.pp and request.attention_dp)
        if is_mixed or tp * pp * dp > (request.max_gpus if is_pinned else limit):
            continue
        eps = [request.ep] if request.ep else _powers_of_two(tp * dp if has_experts else 1)
        yield from (Layout(tp, pp, ep, dp) for ep in eps)


def _valid_layouts(context: Context, request: ServingRequest) -> list[Layout]:
    architecture = context.architecture(request.model)
    pinned = ", ".join(f"{name} {getattr(request, name)}" for name in LAYOUT_NAMES if getattr(request, name))
    reason = InputError(f"no layout with {pinned} can be launched on {request.max_gpus} GPUs.")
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


def _token_budget(placement: Placement, request: ServingRequest, demand: Demand) -> int | None:
    """An engine that does not chunk turns away any prompt above its budget, so it gets room for the longest."""
    scheduler = default_scheduler(placement)
    if scheduler.chunks_prompts:
        return request.token_budget
    longest = whole_tokens(scheduler, demand.longest_prompt, demand.longest_output)
    longest = min(longest, placement.architecture.max_positions)
    if request.token_budget and request.token_budget >= longest:
        return roomy_budget(request.token_budget, longest, DECODING_ROOM)
    roomy = _BUDGET_STEP * int(np.ceil((_PROMPT_ROOM * longest + TEMPLATE_TOKENS) / _BUDGET_STEP))
    return max(roomy, request.token_budget or scheduler.token_budget)


def _obstacle(placement: Placement, request: ServingRequest) -> str | None:
    cause = obstacle(placement, draft_method=request.draft_method)
    if not cause and not request.ep and cuts_a_group(placement) and placement.formats.weights == "fp8_block":
        return "runs experts that are cut across their blocks with kernels that no table measures; pin --ep to try it"
    return cause


class _Survey:
    """Tries deployments one by one, and keeps the reasons against those that it turns down."""

    def __init__(self, context: Context, request: ServingRequest, demand: Demand) -> None:
        self._context = context
        self._request = request
        self._demand = demand
        self.obstacles: dict[tuple[str, str], str] = {}
        self.too_small: list[tuple[Placement, ServingCase]] = []

    def _case(self, gpu: str | Path, engine: str, layout: Layout, token_budget: int | None = None) -> ServingCase:
        request = self._request
        return ServingCase(
            model=request.model,
            gpu=gpu,
            engine=engine,
            engine_version=request.engine_version,
            weights=request.weights,
            kv_cache=request.kv_cache,
            chunked_prefill=request.chunked_prefill,
            **asdict(layout),
            input_len=max(round(self._demand.input_len), 1),
            output_len=max(int(self._demand.output_len), 1),
            token_budget=token_budget,
            max_seqs=request.max_seqs,
            memory_fraction=request.memory_fraction,
        )

    def _choice(self, gpu: str | Path, price: float | None, engine: str, layout: Layout) -> Choice | None:
        placement = self._context.unchecked_placement(self._case(gpu, engine, layout))
        if cause := _obstacle(placement, self._request):
            self.obstacles[placement.gpu.name, engine] = cause
            return None
        case = self._case(gpu, engine, layout, _token_budget(placement, self._request, self._demand))
        loads = Loads.of(placement, [case])
        too_long = case.input_len + case.output_len > placement.architecture.max_positions
        if too_long or admit(placement, loads).work.admitted[0] < 1:
            self.too_small.append((placement, case))
            return None
        return Choice(placement=placement, case=case, loads=loads, gpu_price=price)

    def choices(self, layouts: list[Layout]) -> list[Choice]:
        request = self._request
        prices: Sequence[float | None] = request.gpu_prices or [None] * len(request.gpus)
        kinds = {self._context.gpu(gpu): (gpu, price) for gpu, price in zip(request.gpus, prices, strict=True)}
        tried = product(kinds.values(), request.engines, layouts)
        return [
            choice for (gpu, price), engine, layout in tried if (choice := self._choice(gpu, price, engine, layout))
        ]

    def failure(self) -> Exception:
        if not self.too_small:
            reasons = dict.fromkeys(f"{engine} {cause}" for (_, engine), cause in self.obstacles.items())
            return InputError(f"no engine can launch this: {'; '.join(reasons)}.")

        def size(pair: tuple[Placement, ServingCase]) -> tuple[float, int]:
            layout = pair[0].layout
            return layout.gpus * pair[0].gpu.memory_gib, -layout.attention_dp

        failure = explain_failure(*max(self.too_small, key=size))
        if isinstance(failure, DoesNotFitError):
            return DoesNotFitError(f"{failure} The search stops at --max-gpus {self._request.max_gpus}.")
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
    """They have one attention group, so limits that were given for each of several are not theirs."""
    if (request.attention_dp or 1) > 1:
        request = replace(request, token_budget=None, max_seqs=None)
    survey = _Survey(context, request, demand)
    tp = request.prefill_tp or 1
    architecture = context.architecture(request.model)
    check_layout(architecture, Layout(tp=tp))
    spreads = architecture.experts is not None and architecture.experts.count % tp == 0
    return survey.choices([Layout(tp=tp, ep=ep) for ep in sorted({1, tp if spreads else 1})])


def survey_space(context: Context, request: ServingRequest, demand: Demand) -> Space:
    """Every deployment that its engine can start and that holds a request. Raises the reason if there is none."""
    survey = _Survey(context, request, demand)
    choices = survey.choices(_valid_layouts(context, request))
    if not choices:
        raise survey.failure()
    offered = {(each.placement.gpu.name, each.case.engine) for each in choices}
    crowded = {(placement.gpu.name, case.engine) for placement, case in survey.too_small}
    notes = [
        f"{engine} is left out on {gpu}: it {cause}."
        for (gpu, engine), cause in survey.obstacles.items()
        if (gpu, engine) not in offered | crowded
    ]
    choices, unready_notes = _ready_to_start(choices)
    prefillers = _pinned_prefillers(context, request, demand) if request.prefill_tp else choices
    return Space(choices, in_role(prefillers, "prefill"), notes + unready_notes)


def too_few_gpus(request: ServingRequest) -> DoesNotFitError:
    if request.modes == ("disaggregated",):
        return DoesNotFitError(
            f"separate prefill and decode workers need more than {request.max_gpus} GPUs here, or a layout whose"
            " cache the engine can move between them."
        )
    return DoesNotFitError(f"{request.replicas} replicas need more than the {request.max_gpus} GPUs of --max-gpus.")


def at_loads(placement: Placement, row: Loads, concurrencies: Floats) -> Admission:
    """What one deployment admits at each concurrency."""
    return admit(placement, row.at(concurrencies))


def flooded(placement: Placement, row: Loads) -> Admission:
    """What it admits from more clients than it could ever run."""
    return at_loads(placement, row, np.array([_MAX_LOAD * placement.layout.attention_dp]))


def unqueued_loads(placement: Placement, row: Loads, growth: float, every_up_to: int = _EVERY_LOAD_UP_TO) -> Floats:
    """Concurrencies that neither queue nor preempt: each small one, then steps of `growth`, on graph sizes."""
    groups = placement.layout.attention_dp
    full = flooded(placement, row)
    most = min(full.work.admitted[0], full.max_sequences[0] // groups)
    large = np.round(every_up_to * growth ** np.arange(np.log(_MAX_LOAD / every_up_to) / np.log(growth)) / 8) * 8
    per_group = np.unique(np.concatenate([np.arange(1, every_up_to), large, [most]]))
    return np.asarray(per_group[(per_group >= 1) & (per_group <= most)] * groups)
