"""The search for real traffic: the closed form prunes, the simulator decides, and fresh seeds confirm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from opcost.context import Context
from opcost.errors import DoesNotFitError
from opcost.interruption import is_interrupted
from opcost.parallel import in_parallel
from opcost.plan.result import Row
from opcost.plan.serving.choice import Choice
from opcost.plan.serving.demand import Demand, in_stretch
from opcost.plan.serving.designer import Designer
from opcost.plan.serving.designs import Design, Ladders, usual_ways
from opcost.plan.serving.options import Findings, Option, curves_of, frontier_of
from opcost.plan.serving.outcomes import BACKLOG, FITS, KEEPS_UP, Outcome, worse_end
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import describe_fleet
from opcost.plan.serving.scaling import Scaling
from opcost.plan.serving.sizing import Sized, Sizing
from opcost.plan.serving.space import Space, too_few_gpus
from opcost.plan.serving.stretches import slowest_stretch
from opcost.plan.serving.traffic_curves import curve_points
from opcost.plan.serving.traffic_rows import Reporter, unrun_row, user_speed
from opcost.plan.serving.trials import FULL, Trials
from opcost.progress import progress
from opcost.serving.simulate.result import Simulation

# A plan must hold at this many times its load, so that one run's luck does not decide.
LOAD_FACTOR = 1.1
_HEADROOM_PRECISION = 1.05
_MOST_HEADROOM = 2**14
_MOST_HEADROOM_IN_CLIENTS = 16
_LIGHTER_LOADS = (0.3, 0.65)
_HEAVIER_LOAD = 1.12
_RETRIED_LEADERS = 3
_CURVE_ENDINGS = ("_ms", "hit_rate", "live_sessions")
# Each row of a trace's plan replays all of it. Past this many requests, only the best of each GPU kind is shown.
_MOST_LISTED_REQUESTS = 200_000


def _breaking_point(trials: Trials, winner: Sized, holds_at: float) -> tuple[float, float]:
    """Return factors on the load that lie close together: one at which the winner holds, and one at which not."""
    design = winner.design
    if not (trials.is_paced(design) or trials.limits):  # more clients only wait longer
        return holds_at, 2 * holds_at
    most = _MOST_HEADROOM if trials.is_paced(design) else _MOST_HEADROOM_IN_CLIENTS
    stride = 1.1
    breaks_at = holds_at * stride
    while trials.outcome(design, winner.rung, breaks_at, FULL).holds and breaks_at < most:
        holds_at = breaks_at
        stride = min(stride**2, 4)
        breaks_at *= stride
    while breaks_at / holds_at > _HEADROOM_PRECISION:
        middle = math.sqrt(holds_at * breaks_at)
        if trials.outcome(design, winner.rung, middle, FULL).holds:
            holds_at = middle
        else:
            breaks_at = middle
    return holds_at, breaks_at


def _load_curve(reporter: Reporter, winner: Sized, winner_row: Row, holds_at: float, breaks_at: float) -> list[Row]:
    """Of a trace, it is that of the stretch that set the size."""
    trials = reporter.trials
    request = reporter.request
    design = winner.design
    is_paced = trials.is_paced(design)
    load = winner.rung.rate_per_s if is_paced else winner_row["concurrency"]
    lighter = {share * holds_at for share in _LIGHTER_LOADS}
    rows: dict[float, Row] = {}
    for factor in sorted({*lighter, 1.0, holds_at, breaks_at, _HEAVIER_LOAD * breaks_at}):
        is_known = factor == 1 and not reporter.demand.is_part_of_trace
        outcome = Outcome({}, winner_row) if is_known else trials.thorough_outcome(design, winner.rung, factor)
        if outcome.results:
            shown = {name: value for name, value in outcome.results.items() if name.endswith(_CURVE_ENDINGS)}
            saturated = max(outcome.strains.get(name, 0) for name in (KEEPS_UP, BACKLOG)) > 1
            grows = saturated and not (request.is_replay or request.base.requests or design.clients)
            verdict = {"saturated": saturated, "queue_grows": grows, "meets_limits": outcome.holds}
            # A paced run's rates were scaled to the rung's load.
            per_gpu = outcome.results["tokens_per_s_per_gpu"] * (factor if is_paced else 1)
            speeds = {} if saturated else {**user_speed(outcome.results), "tokens_per_s_per_gpu": per_gpu}
            rows[factor] = {"load": load * factor, **shown, **speeds, **verdict}
    return list(rows.values())


def _cause(request: ServingRequest, miss: Outcome) -> str:
    if FITS in miss.strains:
        return miss.refusal
    causes = [
        f"--slo {limit} binds (it is {worse_end(limit, miss.results):,.4g})"
        for limit in request.limits
        if miss.strains.get(limit.metric, 0) > 1
    ]
    if miss.strains.get(KEEPS_UP, 0) > 1:
        load = (
            f"--request-rate {request.base.request_rate:g}"
            if request.base.request_rate
            else "the trace's busiest stretch"
        )
        causes.insert(0, f"{load} binds ({1 / miss.strains[KEEPS_UP]:.0%} of it can be served)")
    elif miss.strains.get(BACKLOG, 0) > 1:
        causes.insert(0, "a queue builds up in the trace's busiest stretch")
    return " and ".join(causes) or "a limit holds on one seed but not on the next"


def _untried(count: int) -> str:
    return f"the search ended with {count:,} designs untried; pin some choices to cover them."


def _nothing_qualifies(reporter: Reporter, designs: Sequence[Design], sizing: Sizing) -> DoesNotFitError:
    """Name what the nearest miss breaks. The closed form may have ruled out all, so a few more are simulated."""
    request = reporter.request
    ladders = reporter.ladders
    sizes = [(design, size) for design in designs if (size := ladders.largest(design))]
    if not sizes:
        return too_few_gpus(request)

    plain = [pair for pair in sizes if pair[0].doubt == 1] or sizes
    strongest = max(plain, key=lambda pair: pair[1][0] * pair[0].ceiling.rate_per_s.max())
    strongest_in_limits = max(plain, key=lambda pair: pair[1][0] * pair[0].ceiling.most_per_s)
    quickest = max(plain, key=lambda pair: pair[0].ceiling.rate_per_s[0])
    misses = list(sizing.misses)
    for design, size in dict.fromkeys([strongest, strongest_in_limits, quickest]):
        nearly_idle_per_s = 0.1 * design.ceiling.rate_per_s[0]
        rung = ladders.rung(design, *size, reporter.demand.rate_per_s or nearly_idle_per_s)
        misses.append((reporter.trials.thorough_outcome(design, rung, 1.0), design, rung))
    miss, design, rung = min(misses, key=lambda each: each[0].strain)
    row = unrun_row(request, design, rung).flat
    untried = sizing.unexamined
    message = f"none of {len(designs) - untried:,} designs qualifies: {_cause(request, miss)}."
    message += f" Nearest miss: {describe_fleet(row)}."
    return DoesNotFitError(f"{message} Note that {_untried(untried)}" if untried else message)


def _shown(reporter: Reporter, found: Sequence[Sized]) -> list[Sized]:
    """The list, the best of each GPU, and the one that looks best on paper."""
    listed = min(reporter.request.options.top, _affordable_rows(reporter.demand))
    best_of_gpus = {each.design.gpu: each for each in reversed(found)}.values()
    kept = {*found[:listed], *best_of_gpus, min(found, key=lambda each: each.rung.score)}
    return [each for each in found if each in kept]


def _affordable_rows(demand: Demand) -> int:
    return _MOST_LISTED_REQUESTS // (len(demand.trace) if demand.trace else 1)


def _ranked_by(request: ServingRequest) -> str:
    if request.has_load:
        return "cost_per_hour" if request.has_prices else "total_gpus"
    return "cost_per_million_tokens" if request.has_prices else "requests_per_s"


def _fails_in_full(request: ServingRequest, row: Row) -> DoesNotFitError:
    broken = [limit for limit in request.limits if not limit.is_met(row[limit.metric])]
    causes = [f"--slo {limit} binds (it is {row[limit.metric]:,.4g})" for limit in broken]
    cause = " and ".join(causes) or "a limit holds in short runs, but not in a long one"
    return DoesNotFitError(f"no design qualifies: {cause}. Nearest miss: {describe_fleet(row)}.")


def _search(reporter: Reporter, designer: Designer, sizing: Sizing) -> list[Design]:
    """Sure layouts first. With a load, the bar that they set spares pricing the workers that alone cost more."""

    def budget(choice: Choice, doubt: float) -> float:
        if doubt == 1:
            return 0.0
        return sizing.cutoff(choice.placement.gpu.name, doubt) if reporter.demand.rate_per_s else math.inf

    sure = designer.designs(lambda _, doubt: math.inf if doubt == 1 else 0.0)
    sizing.search(sure, reporter.describe)
    doubtful = designer.designs(budget)
    sizing.search(doubtful, reporter.describe)
    designs = sure + doubtful
    if reporter.demand.needs_affinity:  # where even the host overflows, another router spreads the load better
        leaders = [each.design for each in sizing.found[:_RETRIED_LEADERS]] or designs
        ways = (way for design in leaders for way in usual_ways(reporter.request, reporter.demand, design)[1:])
        sizing.search(list(ways), reporter.describe)
    return designs


def _size(reporter: Reporter, designer: Designer, failed: Sequence[Sized]) -> tuple[Sizing, int]:
    """With the number of designs that it weighed."""
    request = reporter.request
    # The worse end of a range is margin enough, and a closed loop has no more load to come.
    is_exact = request.options.pessimistic or (request.concurrencies and not request.has_load)
    for load_factor in (1.0,) if is_exact else (LOAD_FACTOR, 1.0):
        sizing = Sizing(request, reporter.ladders, reporter.trials, load_factor, failed)
        designs = _search(reporter, designer, sizing)
        if sizing.found:
            return sizing, len(designs)
        if is_interrupted():
            raise KeyboardInterrupt
    raise _nothing_qualifies(reporter, designs, sizing)


def _is_mendable(reporter: Reporter, row: Row) -> bool:
    """Whether a row fails in a way that more GPUs, or less load, could put right."""
    floors = [limit for limit in reporter.request.limits if limit.is_floor and limit not in reporter.trials.limits]
    return not row["meets_limits"] and all(limit.is_met(row[limit.metric]) for limit in floors)


def _where_it_fails(demand: Demand, request: ServingRequest, simulation: Simulation) -> range:
    assert demand.trace is not None and simulation.request_times is not None
    broken = [limit for limit in request.limits if not limit.is_met(getattr(simulation, limit.metric))]
    is_decoding = bool(broken) and not any(limit.counts_waiting for limit in broken)
    times = simulation.request_times
    return slowest_stretch(demand.trace, times.tpot_ms if is_decoding else times.ttft_ms, demand.stretch)


def _notes(reporter: Reporter, sizing: Sizing, winner: Row) -> Iterator[str]:
    request = reporter.request
    demand = reporter.demand
    if demand.trace and demand.is_part_of_trace:
        first_s, last_s = demand.trace.arrival_ms[[demand.stretch[0], demand.stretch[-1]]] / 1000
        yield (
            f"the fleet is sized for the stretch from {first_s:,.0f} s to {last_s:,.0f} s, which the load curve shows."
            " Every other figure is of the whole trace."
        )
    if demand.outgrown.count:
        yield f"{demand.outgrown}. The model cannot serve their longer turns, and the plan is for all the others."
    if sizing.load_factor == 1 and not request.options.pessimistic and "request_rate" in winner:
        yield f"nothing holds at {LOAD_FACTOR - 1:.0%} more load, so this plan has next to no room for error."
    if sizing.unexamined and not is_interrupted():
        yield _untried(sizing.unexamined)
    if winner["simulated_replicas"] < winner["replicas"]:
        yield (
            f"{winner['simulated_replicas']} of the {winner['replicas']:,} replicas are simulated, with their"
            " share of the load. The whole fleet absorbs bursts a little better."
        )


def _all_of(reporter: Reporter, designer: Designer, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    def run(task: Callable[[], Any]) -> Any:
        with reporter.trials.apart():
            return task()

    return list(progress(in_parallel(run, tasks, designer.space.members), len(tasks), "Simulating what is shown"))


def _loads_of(reporter: Reporter, winner: Sized, row: Row, load_factor: float) -> tuple[float, list[Row]]:
    holds_at, breaks_at = _breaking_point(reporter.trials, winner, load_factor)
    return holds_at - 1, _load_curve(reporter, winner, row, holds_at, breaks_at)


def _findings(
    context: Context, reporter: Reporter, designer: Designer, sizing: Sizing, leader: Option, searched: int
) -> Findings:
    shown = _shown(reporter, sizing.found)[1:]
    rows = _all_of(reporter, designer, [partial(reporter.listed_row, each.design, each.rung) for each in shown])
    others = [(reporter.option(each, row), each) for each, row in zip(shown, rows, strict=True)]
    options = sorted([(leader, sizing.found[0]), *others], key=lambda pair: pair[0].order)
    qualified = [(option, sized) for option, sized in options if option.row.meets_limits]
    if not qualified:
        raise KeyboardInterrupt if is_interrupted() else _fails_in_full(reporter.request, options[0][0].row.flat)
    first, winner = qualified[0]
    has_time = not is_interrupted()
    rungs = reporter.neighbours(winner) if has_time and _affordable_rows(reporter.demand) > len(options) else []
    points = curve_points(designer, reporter.ladders, sizing.found) if has_time else []
    tasks: list[Callable[[], Any]] = [
        partial(reporter.reuse_options, sizing, winner) if has_time else list,
        *(partial(reporter.glance, *point) for point in points),
        partial(_loads_of, reporter, winner, first.row.flat, sizing.load_factor),
        *(partial(reporter.listed_row, winner.design, rung) for rung in rungs),
    ]
    reuse_options, *rest = _all_of(reporter, designer, tasks)
    glances, ((headroom, load_curve), *neighbours) = rest[: len(points)], rest[len(points) :]
    scaling = Scaling(
        context=context,
        request=reporter.request,
        demand=reporter.demand,
        design=winner.design,
        winner=first.row,
        load_factor=sizing.load_factor,
        headroom=headroom,
    )
    return Findings(
        ranked=[option for option, _ in qualified],
        frontier=frontier_of([option.row.flat for option, _ in options] + [row.flat for row in neighbours]),
        throughput_curves=curves_of([*(option.row.flat for option, _ in qualified), *filter(None, glances)]),
        load_curve=load_curve,
        reuse_options=reuse_options,
        headroom=headroom,
        sizes_by_period=scaling.sizes_by_period(),
        ranked_by=_ranked_by(reporter.request),
        searched=searched,
        qualified=len(sizing.found),
        is_complete=has_time and not sizing.unexamined,
        demand=reporter.demand,
        notes=list(_notes(reporter, sizing, first.row.flat)),
    )


def traffic_search(context: Context, request: ServingRequest, demand: Demand, space: Space) -> Findings:
    """With a load, the least that serves it within the limits. Without, the highest load that meets them.

    The search runs on short stretches of traffic. Its leader must then hold in full, or the search is repeated.
    """
    designer = Designer(context, request, demand, space)
    reporter = Reporter(request, demand, Trials(context, request, demand), Ladders(request, demand))
    failed: list[Sized] = []
    while True:
        sizing, searched = _size(reporter, designer, failed)
        leader = sizing.found[0]
        row, simulation = reporter.row(leader.design, leader.rung, in_full=True)
        assert simulation is not None
        if is_interrupted() or not _is_mendable(reporter, row.flat):
            return _findings(
                context, reporter, designer, sizing, reporter.option(leader, row, simulation.notes), searched
            )
        if demand.is_part_of_trace:
            harder = in_stretch(demand, _where_it_fails(demand, request, simulation))
            return traffic_search(context, request, harder, space)
        failed.append(leader)
