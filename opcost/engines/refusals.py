"""The errors for a deployment that would not start or not fit. Each remedy in them has been tried for both."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import numpy as np

from opcost.engines.interface import Given, Role
from opcost.engines.memory import GB, cache_room, limits_of, weight_bytes
from opcost.engines.obstacles import obstacle
from opcost.engines.placement import Layout, Placement, check_layout
from opcost.engines.rules import ENGINE_RULES, default_scheduler, engine_of
from opcost.errors import DoesNotFitError, InputError

NONE_SERVED = "no request can be served: all are"
_MAX_SUGGESTED_GPUS = 256
_LEAST_SUGGESTED_BUDGET = 256


@dataclass(frozen=True, kw_only=True)
class Need(Given):
    """One request of `tokens`, on an engine with these limits. None takes its default."""

    tokens: int = 1
    memory_fraction: float | None = None
    # A drafter's weights, on all of a replica's GPUs together.
    drafter_bytes: float = 0.0

    def starts(self, placement: Placement) -> bool:
        return not obstacle(placement, self.role, self.draft_method)

    def spare_bytes(self, placement: Placement) -> float:
        """What the fullest GPU has left. A pool with bytes to spare may still lack a slot for the recurrent state."""
        limits = limits_of(placement, self, self.memory_fraction)
        room = cache_room(placement, limits, np.array([float(self.tokens)]))
        spare_bytes = float(np.ravel(room.footprint.cache_pool)[0] - room.sequence_bytes[0])
        spare_bytes -= self.drafter_bytes / placement.layout.tp
        return spare_bytes if room.sequences[0] >= 1 else min(spare_bytes, -1.0)

    def is_met_by(self, placement: Placement) -> bool:
        return self.starts(placement) and self.spare_bytes(placement) >= 0


def _layouts(placement: Placement, gpus: int) -> Iterator[Layout]:
    """Of exactly this many GPUs: attention groups like the user's, then those with the least pipelining first."""
    own = placement.layout
    if own.attention_dp > 1 and gpus > own.tp and gpus % own.tp == 0:
        yield Layout(tp=own.tp, attention_dp=gpus // own.tp, ep=gpus if own.ep > 1 else 1)
    for tp in range(min(gpus, max(8, int(placement.gpu.gpus_per_node))), 0, -1):
        if gpus % tp == 0:
            yield from (Layout(tp=tp, pp=gpus // tp, ep=ep) for ep in ((tp, 1) if own.ep > 1 else (1, tp)))


def _rearranged(placement: Placement, fewest_gpus: int) -> Iterator[Placement]:
    gpus = fewest_gpus
    while gpus <= _MAX_SUGGESTED_GPUS:
        for layout in _layouts(placement, gpus):
            with suppress(InputError):
                check_layout(placement.architecture, layout)
                yield replace(placement, layout=layout, pool_correction_bytes=0)
        gpus *= 2


def _flags(layout: Layout, given: Layout) -> str:
    """Those that the user gave and that must go are set back to 1, so that the words can be appended."""
    given_sizes = asdict(given)
    sizes = {name: size for name, size in asdict(layout).items() if name == "tp" or max(size, given_sizes[name]) > 1}
    flags = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in sizes.items())
    return f"{flags} ({layout.gpus} GPU{'s' if layout.gpus > 1 else ''})"


def _engine_name(placement: Placement, given_engine: str) -> str:
    engine = placement.runtime.engine
    return f"{engine} {engine_of(placement).version(placement)}" if engine == given_engine else engine


def check_starts(placement: Placement, role: Role = "replica", draft_method: str | None = None) -> None:
    cause = obstacle(placement, role, draft_method)
    if cause is None:
        return
    need = Need(role=role, draft_method=draft_method)
    runtime = placement.runtime
    name = f"{ENGINE_RULES[runtime.engine].title} {runtime.version}".strip()
    assumed = (replace(placement, runtime=replace(runtime, engine=engine, version="")) for engine in ENGINE_RULES)
    engines = [_engine_name(each, runtime.engine) for each in assumed if need.is_met_by(each)]
    rearranged = next(filter(need.is_met_by, _rearranged(placement, placement.layout.gpus)), None)
    remedy = ""
    if rearranged and role != "prefill":
        remedy = f" It starts with {_flags(rearranged.layout, placement.layout)}."
    elif engines:
        remedy = f" Use {' or '.join(engines)}."
    raise InputError(f"{name} {cause}.{remedy}")


def does_not_fit(
    placement: Placement, spare_bytes: float, what: str, fits: Callable[[Placement], bool], remedy_here: str = ""
) -> DoesNotFitError:
    """`spare_bytes` is what the deployment has left with `what` in memory. `fits` judges another layout."""
    gpu = placement.gpu
    fitting = next(filter(fits, _rearranged(placement, 1)), None)
    remedy = f"No layout of up to {_MAX_SUGGESTED_GPUS} GPUs fits."
    if fitting:
        remedy = f"The smallest layout that fits is {_flags(fitting.layout, placement.layout)}."
    return DoesNotFitError(
        f"{placement.architecture.name} does not fit in memory on {placement.layout.gpus} x {gpu.name}: each GPU"
        f" needs {(gpu.memory_bytes - spare_bytes) / GB:,.1f} GB ({weight_bytes(placement) / GB:,.1f} GB of"
        f" {placement.formats.weights} weights, {what}, activations and the engine's reserve) and has"
        f" {gpu.memory_bytes / GB:,.1f} GB. {remedy_here}{remedy}"
    )


def _setting_at_fault(placement: Placement, need: Need) -> str:
    """A limit of the engine that leaves the cache no room, and the nearest value that does."""
    rules = default_scheduler(placement, need)
    if need.memory_fraction and replace(need, memory_fraction=None).is_met_by(placement):
        return f"The memory fraction is the cause: it fits with --memory-fraction {rules.memory_fraction:g}. "
    budget = rules.token_budget
    usual_budget = default_scheduler(placement).token_budget
    needs_chunks = not rules.chunks_prompts and need.tokens > usual_budget
    if needs_chunks and replace(need, token_budget=usual_budget).is_met_by(placement):
        flags = f"--token-budget {usual_budget} --chunked-prefill"
        return f"The activations of a whole prompt are the cause: it fits with {flags}. "
    smaller = budget // 2
    while smaller >= (_LEAST_SUGGESTED_BUDGET if rules.chunks_prompts else need.tokens):
        max_seqs = min(rules.max_seqs, smaller)  # vLLM refuses a cap above the budget
        if replace(need, token_budget=smaller, max_seqs=max_seqs).is_met_by(placement):
            groups = placement.layout.attention_dp
            return (
                f"The activations of a token budget of {budget:,}"
                f"{f' in each of {groups} attention groups' if groups > 1 else ''} are the cause: it fits with"
                f" --token-budget {smaller}{f' --max-seqs {max_seqs}' if max_seqs < rules.max_seqs else ''}. "
            )
        smaller //= 2
    return ""


def no_room(placement: Placement, need: Need) -> DoesNotFitError:
    """Why an engine holds not even one request, and what would."""
    what = f"the cache of one {need.tokens:,}-token sequence"
    at_fault = _setting_at_fault(placement, need)
    return does_not_fit(placement, need.spare_bytes(placement), what, need.is_met_by, at_fault)
