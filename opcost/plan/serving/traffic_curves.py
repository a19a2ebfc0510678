"""The points that a simulated search runs to draw throughput per GPU against speed per user."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opcost.features.ops.declaration import Floats
from opcost.plan.frontier import evenly_thinned, pareto_rows
from opcost.plan.serving.choice import Choice
from opcost.plan.serving.designer import Designer
from opcost.plan.serving.designs import PREFILL_USE, Design, Ladders, Rung
from opcost.plan.serving.sizing import Sized
from opcost.plan.serving.space import Offer
from opcost.spec.fleet import MAX_WORKERS

_POINTS_A_LINE = 4
# Of a ceiling, which no worker quite reaches.
_LOAD_SHARE = 0.7
# A group of workers may be this many times the fleet that was found, and get as much more load.
_REACH = 2
_DECODE_COUNTS = np.arange(1, 5)[:, None]
# A design, its size, and the factor on that rung's load.
CurvePoint = tuple[Design, Rung, float]


def _is_plain(choice: Choice) -> bool:
    layout = choice.placement.layout
    splits_alike = layout.ep in (1, layout.tp) if layout.attention_dp == 1 else layout.is_wide and layout.tp == 1
    return layout.pp == 1 and splits_alike


def _designs(designer: Designer, found: Sequence[Sized]) -> list[Design]:
    """On each kind of GPU, the layouts that were found and the plain ones, with the engine that did best."""
    best = {each.design.gpu: each for each in reversed(found)}
    chosen = {each.design.choice.placement for each in found}
    offers: dict[str, Offer] = {}
    for offer in designer.space.offers:
        runtime = offer.choices[0].placement.runtime
        leader = best.get(runtime.gpu.name, found[0])
        most_gpus = _REACH * leader.rung.total_gpus
        choices, prefillers = (
            [each for each in workers if each.placement in chosen or (_is_plain(each) and each.gpus <= most_gpus)]
            for workers in (offer.choices, offer.prefillers)
        )
        if choices and (runtime.gpu.name not in offers or runtime.engine == leader.design.choice.case.engine):
            offers[runtime.gpu.name] = Offer(choices, prefillers)
    # With prompts in its steps, DP attention stays far below its ceiling.
    designs = designer.designs(offers=list(offers.values()))
    return [
        replace(each, clients=None)
        for each in designs
        if each.prefill or each.choice.case.attention_dp == 1 or each.choice.placement in chosen
    ]


def _groups(design: Design, most_gpus: int, most_per_s: float) -> Floats:
    """By load, the thriftiest group: speed per user, requests a second for each GPU and in all, and both pools."""
    each_per_s = _LOAD_SHARE * design.ceiling.rate_per_s
    replicas = (_DECODE_COUNTS if design.prefill else _DECODE_COUNTS[:1]) * np.ones_like(each_per_s)
    rate_per_s = replicas * each_per_s
    prefillers = np.ceil(rate_per_s / max(PREFILL_USE * design.prefill_per_s, 1e-9))
    gpus = replicas * design.choice.gpus + prefillers * (design.prefill.gpus if design.prefill else 0)
    thrift = np.where((gpus <= most_gpus) & (rate_per_s <= most_per_s), rate_per_s / gpus, 0)
    speed = each_per_s / design.ceiling.running * np.ones_like(thrift)
    loads = np.flatnonzero(thrift.max(axis=0))
    return np.stack([speed, thrift, rate_per_s, replicas, prefillers])[:, thrift.argmax(axis=0)[loads], loads]


def curve_points(designer: Designer, ladders: Ladders, found: Sequence[Sized]) -> list[CurvePoint]:
    """For each GPU kind and mode, a few along the best that the ceilings promise."""
    lines: defaultdict[tuple[str, bool], list[Design]] = defaultdict(list)
    for design in _designs(designer, found):
        lines[design.gpu, design.prefill is None].append(design)
    fleet_per_s = found[0].rung.rate_per_s
    points = []
    for designs in lines.values():
        groups = [_groups(each, ladders.request.options.max_gpus, _REACH * fleet_per_s) for each in designs]
        owners = [design for design, columns in zip(designs, groups, strict=True) for _ in columns.T]
        speed, thrift, rate_per_s, replicas, prefillers = np.hstack(groups)
        for row in evenly_thinned(pareto_rows(speed, thrift).tolist(), _POINTS_A_LINE) if owners else ():
            # A trace's load cannot be divided, so there are as many groups as it takes.
            copies = max(round(fleet_per_s / rate_per_s[row]), 1) if ladders.request.is_replay else 1
            size = copies * int(replicas[row]), copies * int(prefillers[row])
            rung = ladders.rung(owners[row], *size, fleet_per_s)
            if max(size) <= MAX_WORKERS:
                points.append((owners[row], rung, float(copies * rate_per_s[row] / fleet_per_s)))
    return points
