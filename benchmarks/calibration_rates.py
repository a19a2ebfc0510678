"""Calibrate on one run at each of three request rates of each deployment, and simulate its other rates.

python benchmarks/calibration_rates.py [RUNS.csv] [--draws N]

The first choice of rates is the lowest, the middle and the highest. Each further draw is a seeded random one.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from opcost.context import Context, open_context
from opcost.engines.resolve import deployment_key
from opcost.pipeline.runs.calibrate import calibrate
from opcost.pipeline.runs.calibration_runs import read_measured_runs
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.serving.simulate.scenario import prepare
from opcost.spec.cases import SimulationCase

TRAFFIC = Path(__file__).parents[1] / "data" / "runs" / "traffic.csv"
CHOSEN_RATES = 3


def deployments(path: Path) -> list[list[MeasuredRun]]:
    """The runs of each deployment that has a rate to spare."""
    groups = defaultdict(list)
    for run in read_measured_runs([path], {})["serving"]:
        case = run.case
        if isinstance(case, SimulationCase) and (case.request_rate or math.inf) < math.inf:
            groups[deployment_key(case)].append(run)
    return [runs for runs in groups.values() if len({run.case.request_rate for run in runs}) > CHOSEN_RATES]


def chosen_rates(runs: list[MeasuredRun], draw: int) -> list[float]:
    rates = sorted({run.case.request_rate for run in runs})
    if draw == 0:
        return [rates[0], rates[len(rates) // 2], rates[-1]]
    return list(np.random.default_rng(draw).choice(rates, CHOSEN_RATES, replace=False))


def errors_pct(context: Context, runs: list[MeasuredRun]) -> pd.DataFrame:
    rows = []
    for run in runs:
        scenario = prepare(context, run.case)
        results = scenario.measure(scenario.run())
        rows.append(100 * np.abs(np.array([results["tpot_ms"], results["ttft_ms"]]) / run.measured - 1))
    return pd.DataFrame(rows, columns=["tpot", "ttft"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, default=TRAFFIC)
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    context = open_context()
    scores = []
    for runs in deployments(arguments.runs):
        case = runs[0].case
        before = errors_pct(context, runs)
        for draw in range(arguments.draws):
            rates = chosen_rates(runs, draw)
            is_other = np.array([run.case.request_rate not in rates for run in runs])
            chosen = [next(run for run in runs if run.case.request_rate == rate) for rate in rates]
            calibration = calibrate(context, {"serving": chosen})
            after = errors_pct(Context(calibration.export), [run for run in runs if run.case.request_rate not in rates])
            scores.append(
                {
                    "deployment": f"{case.model} on {case.tp} x {case.gpu}",
                    "draw": draw,
                    "scored_runs": int(is_other.sum()),
                    "recommended": not calibration.doubts,
                    **before[is_other].mean().add_suffix("_before_pct"),
                    **after.mean().add_suffix("_after_pct"),
                }
            )
            print(f"Scored draw {draw} of {scores[-1]['deployment']}.", file=sys.stderr)
    table = pd.DataFrame(scores)
    print(table.round(1).to_string(index=False))
    print("\nMean over deployments and draws:")
    print(table.filter(like="_pct").mean().round(1).to_string())


if __name__ == "__main__":
    main()
