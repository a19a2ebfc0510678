"""One simulation, or a load curve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opcost.answers.answer import Answer
from opcost.context import Context
from opcost.errors import InputError
from opcost.results import flat_result
from opcost.spec.cases import SimulationCase
from opcost.spec.question import GivenFlags, Question, pairings

if TYPE_CHECKING:
    from opcost.serving.simulate.result import Simulation

# One of the flags that set the load may list several values, which gives a load curve.
SIMULATION = Question([SimulationCase], lists=("request_rate", "concurrency", "speed_up"))
_MAX_LOADS = 100


def _rows(results: Sequence[Simulation]) -> list[dict[str, object]]:
    return [{**result.inputs, "slo": " ".join(result.inputs["slo"]), **flat_result(result)} for result in results]


def simulation_answer(context: Context, flags: GivenFlags, *, in_detail: bool) -> tuple[Answer, Sequence[Simulation]]:
    """With a simulation for each load. Only a page that draws charts needs the detail."""
    from opcost.report.simulation_pages import load_curve_page, simulation_page
    from opcost.serving.simulate.cliff import hit_rate_curve
    from opcost.serving.simulate.run import simulate, simulate_curve

    shared, points = pairings(flags, _MAX_LOADS)
    if points and len(points[0]) > 1:
        raise InputError(f"only one flag can list loads, not both {' and '.join(points[0])}.")
    if points:
        (load,) = points[0]
        results = simulate_curve(context, [SimulationCase(**shared, **point) for point in points])
        curve = [result.to_dict() | {load: result.inputs[load]} for result in results]
        return Answer(load_curve_page(results, load), {"rows": curve}, _rows(results)), results
    case = SimulationCase(**shared)
    result = simulate(context, case)
    cliff = hit_rate_curve(context, case, result.live_sessions) if in_detail and result.live_sessions else []
    rows = _rows([result])
    return Answer(simulation_page(result, cliff), result.to_dict(), rows, rows[0]), [result]
