"""From a case to the workers that serve it: each one's limits, cache and step times."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from opcost.context import Context
from opcost.engines.deploy import deploy
from opcost.engines.interface import Role, SchedulerRules
from opcost.engines.memory import GB, cache_layout, weight_bytes
from opcost.engines.placement import Placement
from opcost.engines.refusals import Need, check_starts, no_room
from opcost.engines.rules import default_scheduler
from opcost.engines.whole_prompts import roomy_budget
from opcost.errors import DoesNotFitError, InputError
from opcost.features.ops.declaration import Ints
from opcost.serving.simulate.case import SimulationCase
from opcost.serving.simulate.request import CacheShape, StepLimits
from opcost.serving.simulate.schedulers import SCHEDULERS
from opcost.serving.simulate.speculation import Drafter, drafter_architecture
from opcost.serving.simulate.step_prices import StepPrices
from opcost.serving.simulate.worker import WorkerSpec
from opcost.serving.step.costs import EngineCosts
from opcost.serving.step.table import build_step_table

# SGLang's factor on its guess at the output to come, with attention groups.
_GROUPS_CAUTION = 0.3
# A search or a load curve starts the same engine many times.
_step_table = lru_cache(maxsize=32)(build_step_table)


@dataclass(frozen=True, kw_only=True)
class StartedEngine:
    """One worker as it would stand after start-up. Limits and cache are one attention group's."""

    placement: Placement
    rules: SchedulerRules
    limits: StepLimits
    prices: StepPrices
    kv_cache_tokens: int

    def with_room_beside(self, longest_prompt: int) -> StartedEngine:
        """An engine that does not chunk gets the budget to run its longest prompt while others decode."""
        if self.rules.chunks_prompts:
            return self
        limits = self.limits
        others = min(limits.cache.pool_bytes // limits.cache.sequence_bytes(longest_prompt), limits.max_seqs) - 1
        token_budget = roomy_budget(limits.token_budget, longest_prompt, others * limits.step_width)
        return replace(self, limits=replace(limits, token_budget=token_budget))

    def worker_spec(self, longest_request: int) -> WorkerSpec:
        """A pipeline's micro-batches divide the cache and the cap, as far as each still holds the longest request."""
        cache = self.limits.cache
        fitting = cache.pool_bytes // cache.sequence_bytes(longest_request)
        micro_batches = max(min(self.placement.layout.pp, fitting, self.limits.max_seqs), 1)
        limits = replace(
            self.limits,
            cache=replace(cache, pool_bytes=cache.pool_bytes // micro_batches),
            max_seqs=self.limits.max_seqs // micro_batches,
        )
        return WorkerSpec(
            scheduler=SCHEDULERS[self.rules.policy],
            limits=limits,
            prices=self.prices,
            overlaps_host=self.rules.overlaps_host and self.placement.layout.pp == 1,
            attention_groups=self.placement.layout.attention_dp,
            micro_batches=micro_batches,
        )


def _rules(placement: Placement, case: SimulationCase, need: Need) -> SchedulerRules:
    rules = default_scheduler(placement, need)
    return replace(
        rules,
        memory_fraction=case.memory_fraction or rules.memory_fraction,
        prefix_cache=rules.prefix_cache if case.prefix_cache is None else case.prefix_cache,
    )


def _with_wider_graphs(rules: SchedulerRules, width: int) -> SchedulerRules:
    """Verify steps are captured for whole numbers of sequences, so their graphs reach further in tokens."""
    top = max(rules.graph_sizes, default=0)
    sizes = {*rules.graph_sizes, *(size * width for size in rules.graph_sizes if size * width > top)}
    return replace(rules, graph_sizes=tuple(sorted(sizes)))


def _drafter_deployment(context: Context, target: Placement, case: SimulationCase) -> Placement | None:
    if case.draft_method not in ("eagle", "mtp"):
        return None
    architecture = drafter_architecture(target.architecture, case.draft_method)
    own = replace(case, pp=1, kv_cache=target.formats.kv_cache, ep=case.ep if architecture.experts else 1)
    if case.draft_method == "eagle":
        own = replace(own, weights="bf16")
    return deploy(architecture, context.gpu(case.gpu), own)


def _drafter_bytes(drafter: Placement | None, case: SimulationCase) -> float:
    """On one GPU. It shares the target's embedding, and an MTP layer its output head too."""
    if drafter is None:
        return 0.0
    shared_tables = 1 if drafter.architecture.tied_embeddings or case.draft_method == "eagle" else 2
    return weight_bytes(drafter) - 2 * shared_tables * drafter.architecture.embedding_parameters / case.tp


def _cache(
    placement: Placement, drafter: Placement | None, rules: SchedulerRules, case: SimulationCase, mean_tokens: float
) -> tuple[CacheShape, int, int]:
    """Return the cache, its size in tokens, and the sequences that fixed state slots allow."""
    layout = cache_layout(placement, rules.token_budget, rules.max_seqs, rules.memory_fraction, mean_tokens=mean_tokens)
    pool_bytes = layout.pool_bytes - _drafter_bytes(drafter, case)
    token_bytes = layout.full_bytes_per_token
    window_token_bytes = sum(each_bytes for _, each_bytes in layout.windows)
    if drafter:
        token_bytes += cache_layout(drafter).full_bytes_per_token
    token_bytes = round(token_bytes)
    window_token_bytes = round(window_token_bytes)
    # An engine with several pools does not log all its bytes as tokens.
    logged_token_bytes = float(token_bytes + window_token_bytes)
    if layout.tokens > 0 and (layout.windows or layout.state_bytes):
        logged_token_bytes = layout.pool_bytes / layout.tokens + token_bytes - layout.full_bytes_per_token
    if case.kv_cache_tokens:
        pool_bytes = case.kv_cache_tokens * logged_token_bytes
        _check_given_cache(placement, pool_bytes, case.kv_cache_tokens)
    shape = CacheShape(
        pool_bytes=max(int(pool_bytes), 0),
        block_tokens=rules.block_tokens,
        token_bytes=token_bytes,
        window=max((window for window, _ in layout.windows), default=0),
        window_token_bytes=window_token_bytes,
        state_bytes=round(layout.state_bytes),
        lookahead=case.draft_tokens or 0,
    )
    tokens = case.kv_cache_tokens or int(shape.pool_bytes / max(logged_token_bytes, 1))
    slots = layout.max_sequences
    if case.kv_cache_tokens:  # the other pools are larger or smaller in proportion
        slots = max(slots * tokens // layout.tokens, 1) if layout.tokens > 0 else rules.max_seqs
    return shape, tokens, slots


def _check_given_cache(placement: Placement, pool_bytes: float, tokens: int) -> None:
    """A log may differ from our figures by some percent, but not exceed the GPU."""
    needed_bytes = weight_bytes(placement) + pool_bytes
    if needed_bytes > 1.1 * placement.gpu.memory_bytes:
        raise DoesNotFitError(
            f"kv_cache_tokens is {tokens:,}, which with the weights needs {needed_bytes / GB:,.1f} GB on each"
            f" {placement.gpu.name}; it has {placement.gpu.memory_bytes / GB:,.1f} GB. Is the log from another"
            " layout or cache dtype?"
        )


def start_engine(
    context: Context, case: SimulationCase, costs: EngineCosts, request_tokens: Ints, role: Role
) -> StartedEngine:
    """`request_tokens` is what each request will come to hold here."""
    shortest_request = int(request_tokens.min())
    placement = context.placement(case)
    check_starts(placement, role, case.draft_method)
    need = Need(
        tokens=shortest_request,
        token_budget=case.token_budget,
        max_seqs=case.max_seqs,
        memory_fraction=case.memory_fraction,
        role=role,
        draft_method=case.draft_method,
    )
    rules = _rules(placement, case, need)
    width = 1 + (case.draft_tokens or 0)
    if rules.token_budget < max(width, rules.block_tokens if SCHEDULERS[rules.policy].CUTS_AT_BLOCKS else 1):
        raise InputError(f"token_budget is {rules.token_budget}; a step needs more than that.")
    drafter_placement = _drafter_deployment(context, placement, case)
    cache, tokens, slots = _cache(placement, drafter_placement, rules, case, float(request_tokens.mean()))
    if slots < 1 or cache.sequence_bytes(shortest_request) > cache.pool_bytes:
        if case.kv_cache_tokens:
            raise DoesNotFitError(f"kv_cache_tokens is {tokens:,}; the shortest request needs {shortest_request:,}.")
        raise no_room(placement, replace(need, drafter_bytes=case.tp * _drafter_bytes(drafter_placement, case)))
    graphs = _with_wider_graphs(rules, width) if case.draft_tokens else rules
    table = _step_table(context.curve_cache, placement, costs, graphs)
    drafter = None
    if case.draft_tokens:
        # Its passes are part of the target's step, which already pays for scheduling.
        in_step = replace(costs, step_host_ms=0.0, sequence_host_ms=0.0)
        own_table = _step_table(context.curve_cache, drafter_placement, in_step, graphs) if drafter_placement else None
        drafter = Drafter(case.draft_tokens, own_table)
    max_seqs = min(rules.max_seqs, slots)
    limits = StepLimits(
        cache=replace(cache, window=max(cache.window, table.window)),
        token_budget=rules.token_budget,
        max_seqs=min(max_seqs, rules.token_budget // width) if rules.mixes_steps else max_seqs,
        prefix_cache=rules.prefix_cache,
        chunks_prompts=rules.chunks_prompts,
        step_width=width,
        accepted_length=case.accepted_length or 1.0,
        caution=_GROUPS_CAUTION if placement.layout.attention_dp > 1 else 1.0,
    )
    prices = StepPrices(table, drafter)
    return StartedEngine(placement=placement, rules=rules, limits=limits, prices=prices, kv_cache_tokens=tokens)


def prefill_case(case: SimulationCase) -> SimulationCase:
    """A prefill worker has the replicas' layout, or with `prefill_tp` plain tensor parallelism.

    Limits are each attention group's, so it takes the replicas' only if it has as many groups.
    """
    own = replace(case, draft_method=None, draft_tokens=None, accepted_length=None, kv_cache_tokens=None)
    if case.prefill_tp:
        own = replace(own, tp=case.prefill_tp, pp=1, attention_dp=1, ep=case.prefill_tp if case.ep > 1 else 1)
    if own.attention_dp != case.attention_dp:
        own = replace(own, token_budget=None, max_seqs=None)
    return replace(
        own, token_budget=case.prefill_token_budget or own.token_budget, max_seqs=case.prefill_max_seqs or own.max_seqs
    )
