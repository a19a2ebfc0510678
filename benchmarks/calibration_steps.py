"""Calibrate on a random half of each deployment's engine steps, and predict the other half.

python benchmarks/calibration_steps.py [STEPS.csv]
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from opcost.context import Context, open_context
from opcost.engines.resolve import deployment_key
from opcost.pipeline.runs.calibration_runs import read_measured_runs
from opcost.pipeline.runs.kept_runs import MeasuredRun
from opcost.pipeline.runs.step_calibration import step_problem

STEPS = Path(__file__).parents[1] / "data" / "runs" / "steps.csv"
DRAWS = 10


def errors_pct(context: Context, steps: list[MeasuredRun]) -> dict[str, float]:
    """The median error of the unseen half, as a mean over seeded draws."""
    problem = step_problem(context, "", steps)
    measured_ms = np.array([step.measured[0] for step in steps])
    draws = []
    for seed in range(DRAWS):
        unseen = np.random.default_rng(seed).permutation(len(steps)) % 2 == 0
        predicted_ms = (problem.predict(each, unseen)[:, 0] for each in (problem.start, problem.fit(~unseen)))
        draws.append([100 * np.median(np.abs(ms / measured_ms - 1)[unseen]) for ms in predicted_ms])
    return dict(zip(("before_pct", "after_pct"), np.mean(draws, axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="?", type=Path, default=STEPS)
    context = open_context()
    deployments = defaultdict(list)
    for step in read_measured_runs([parser.parse_args().steps], {})["steps"]:
        deployments[deployment_key(step.case)].append(step)
    shown = ("model", "engine", "tp", "attention_dp", "ep")
    table = pd.DataFrame(
        {name: getattr(steps[0].case, name) for name in shown} | {"steps": len(steps)} | errors_pct(context, steps)
        for steps in deployments.values()
    )
    print(table.round(1).to_string(index=False))
    print(f"\nThe median deployment goes from {table.before_pct.median():.1f} to {table.after_pct.median():.1f}.")


if __name__ == "__main__":
    main()
