"""The committed runs of other sources, as cases of the closed form."""

from __future__ import annotations

from importlib.resources import files

import numpy as np
import pandas as pd

from opcost.spec.deployment import DeploymentSpec

# By Little's law over a handful of requests, the rounded count would be far off.
_FEWEST_IN_FLIGHT = 8
_SETTINGS = [*DeploymentSpec.FLAGS, "input_len", "output_len"]


def _committed(name: str) -> pd.DataFrame:
    with (files("opcost.runs") / name).open() as file:
        return pd.read_csv(file, dtype={"engine_version": str})


def closed_loop_runs() -> pd.DataFrame:
    return _committed("serving_other_labs.csv")


def steady_traffic_runs() -> pd.DataFrame:
    """Runs at a steady rate, each as the closed loop that keeps as many requests in flight.

    That number follows from the measured latency, so these rows may be fitted to but never scored. Their TTFT
    is dropped: it depends on how the requests arrive.
    """
    traffic = _committed("traffic.csv")
    in_flight = traffic.request_rate * traffic.measured_request_latency_ms / 1000
    steady = np.isfinite(in_flight) & (in_flight >= _FEWEST_IN_FLIGHT)
    runs: pd.DataFrame = traffic.loc[steady, [*traffic.columns.intersection(_SETTINGS), "measured_tpot_ms", "source"]]
    # A request shares its steps with as many others as are in flight on average.
    return runs.assign(concurrency=in_flight[steady].round().astype(int) + 1, measured_ttft_ms=np.nan)
