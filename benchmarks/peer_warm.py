"""Print aiconfigurator's warm time per estimate in ms. `against_peer.py` runs this in the peer's environment."""

import json
import statistics
import sys
import time

from aiconfigurator.sdk import config, inference_session, models, perf_database
from aiconfigurator.sdk.backends.factory import get_backend


def main() -> None:
    request = json.loads(sys.argv[1])
    layout = config.ModelConfig(tp_size=request["cases"][0]["tp"])
    session = inference_session.InferenceSession(
        models.get_model(request["model"], layout, request["engine"]),
        perf_database.get_database(request["gpu"], request["engine"], request["version"]),
        get_backend(request["engine"]),
    )
    times_ms = []
    for case in request["cases"]:
        load = config.RuntimeConfig(isl=case["input_len"], osl=case["output_len"], batch_size=case["concurrency"])
        started = time.perf_counter()
        session.run_agg(load, ctx_tokens=case["input_len"])
        times_ms.append(1000 * (time.perf_counter() - started))
    print(statistics.median(times_ms))  # the median leaves out the first call's loading


if __name__ == "__main__":
    main()
