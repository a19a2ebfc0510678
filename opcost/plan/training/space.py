"""The training configurations worth trying: those that the stack offers and the flags leave open."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from opcost.architectures.layers import Architecture
from opcost.errors import InputError
from opcost.hardware.gpus import Gpu
from opcost.plan.training.launch import stack_refusal
from opcost.plan.training.request import TrainingRequest
from opcost.spec.cases import TrainingCase
from opcost.spec.recipe import CHOICES
from opcost.training.setup import set_up, stack_of

_MAX_TP = 16
_MAX_PP = 64
_MAX_EP = 64
_MAX_VIRTUAL_STAGES = 8
# Below this many tokens of a sequence on each GPU, attention is too short to hide the ring.
_MIN_CONTEXT_SHARE = 4096
_USUAL_MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_MICRO_BATCH = 1024


def _divisors(number: int, limit: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0]


class TrainingSpace:
    """The search space on one GPU kind."""

    def __init__(self, request: TrainingRequest, base: TrainingCase, architecture: Architecture, gpu: Gpu) -> None:
        self._request = request
        self._architecture = architecture
        self._gpu = gpu
        self._offers = dict(stack_of(base).offers)
        self._base = replace(base, precision=self._options("precision", ("mixed", "pure"))[0])
        # Why the stack would not run the first configuration that it turned down.
        self.first_refusal: str | None = None
        if base.lora_rank and not stack_of(base).splits_adapters:
            self._offers |= {"tp": (1,), "cp": (1,)}

    def _options(self, name: str, values: Iterable[Any]) -> list[Any]:
        if name in self._request.given:
            return [self._request.pinned(name)]
        return [value for value in values if value in self._offers.get(name, (value,))]

    def _kernels(self) -> list[dict[str, Any]]:
        """From the leanest down. A leaner loss and fused kernels are never slower or larger."""
        if self._base.stack is None:
            return [{}]
        losses = self._options("loss", CHOICES["loss"])
        fused = self._options("fused_kernels", [False] if self._base.compile else [False, True]) or [None]
        return [{"loss": loss, "fused_kernels": each} for loss, each in product(losses[::-1], fused[::-1])]

    def _accepted(self, ladder: list[TrainingCase]) -> list[TrainingCase]:
        """Those of the cases that the stack runs, with the leanest kernels that it runs any with."""
        refusals: list[str | None] = []
        for kernels in self._kernels():
            cases = [replace(case, **kernels) for case in ladder]
            refusals = [stack_refusal(set_up(self._architecture, self._gpu, case)) for case in cases]
            if None in refusals:
                return [case for case, refusal in zip(cases, refusals, strict=True) if refusal is None]
        self.first_refusal = self.first_refusal or next(iter(refusals), None)
        return []

    def _layouts(self) -> list[TrainingCase]:
        base = self._base
        experts = self._architecture.experts
        layouts = []
        first_refusal = None
        for tp, pp, cp, ep in product(
            self._options("tp", _divisors(base.gpus, _MAX_TP)),
            self._options("pp", _divisors(base.gpus, _MAX_PP)),
            self._options("cp", _divisors(base.gpus, max(1, base.seq_len // _MIN_CONTEXT_SHARE))),
            self._options("ep", _divisors(experts.count, _MAX_EP) if experts else [1]),
        ):
            layout = replace(base, tp=tp, pp=pp, cp=cp, ep=ep)
            try:
                # Whether a batch is deep enough to interleave is checked when it is chosen.
                set_up(self._architecture, self._gpu, replace(layout, grad_accum=pp))
            except InputError as error:
                first_refusal = first_refusal or error
            else:
                layouts.append(layout)
        if not layouts and first_refusal:
            raise first_refusal
        return layouts

    def _batches(self, replicas: int) -> list[tuple[int, int]]:
        """Pairs of (micro-batch, accumulation steps), by rising micro-batch."""
        global_batch = self._request.options.global_batch
        accumulation = self._request.pinned("grad_accum")
        if global_batch is None:
            return [(size, accumulation or 1) for size in self._options("micro_batch", _USUAL_MICRO_BATCHES)]
        share, left_over = divmod(global_batch, replicas)
        sizes = [] if left_over else self._options("micro_batch", _divisors(share, _MAX_MICRO_BATCH))
        return [(size, share // size) for size in sizes if share % size == 0 and accumulation in (None, share // size)]

    def _virtual_stages(self, pp: int) -> list[int]:
        """None, the fewest and the most that give even chunks. The embedding and the loss can count as layers."""
        layers = self._architecture.layer_count
        counts = range(2, _MAX_VIRTUAL_STAGES + 1) if pp > 1 else ()
        even = [count for count in counts if layers % (pp * count) == 0 or (layers + 2) % (pp * count) == 0]
        return self._options("virtual_stages", sorted({1, *even[:1], *even[-1:]}))

    def _shardings(self, layout: TrainingCase) -> list[str]:
        if layout.gpus == layout.tp * layout.pp:
            return [self._request.pinned("sharding") or "none"]
        # Scattering a stage's gradients again for each micro-batch defeats a pipeline.
        # Megatron's overlap was fitted to runs with whole gradients, and would flatter its own full sharding.
        whole_gradients = layout.pp > 1 or stack_of(layout).transformer_engine
        return self._options("sharding", ["none", "zero1"] if whole_gradients else CHOICES["sharding"])

    def ladders(self) -> Iterator[list[TrainingCase]]:
        """Lists of cases that differ only in their batch, by rising memory."""
        for layout in self._layouts():
            batches = self._batches(layout.gpus // (layout.tp * layout.pp * layout.cp))
            for virtual_stages, sharding, recompute in product(
                self._virtual_stages(layout.pp),
                self._shardings(layout),
                self._options("recompute", CHOICES["recompute"]),
            ):
                choices: dict[str, Any] = {
                    "virtual_stages": virtual_stages,
                    "sharding": sharding,
                    "recompute": recompute,
                }
                ladder = [
                    replace(layout, micro_batch=size, grad_accum=steps, **choices)
                    for size, steps in batches
                    if virtual_stages == 1 or steps % layout.pp == 0
                ]
                if accepted := self._accepted(ladder):
                    yield accepted
