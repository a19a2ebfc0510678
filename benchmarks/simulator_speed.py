"""Time `opcost simulate` beside aisimulate on the same traffic, its growth with the requests, and the step timer.

python benchmarks/simulator_speed.py PEER_ENVIRONMENT
"""

from __future__ import annotations

import argparse
import sys
import timeit
from pathlib import Path

import numpy as np
from against_peer import in_turns, time_process

import opcost
from opcost.context import open_context
from opcost.engines.deployment import Deployment
from opcost.serving.forward.curves import CurveStack
from opcost.serving.step.costs import engine_profile
from opcost.serving.step.time import StepLoad, step_parts
from opcost.spec.deployment import PlacementSpec

MODEL = "meta-llama/Llama-3.1-8B"
OURS = f"simulate {MODEL} --gpu h100 --input-len 1000 --output-len 250 --request-rate 10 --requests"
# The peer is driven through its Python interface, which spares it its command line's start-up.
PEER = """
import sys
from aisimulate.config.cli import CorePredictionConfig
from aisimulate.predict import run_prediction
from aisimulate.stack import resolve_runner_factory

count = int(sys.argv[1])
lengths = {"type": "synthetic", "input_tokens": 1000, "output_tokens": 250}
traffic = {"source": lengths, "load": {"type": "poisson", "requests_per_second": 10}, "stop": {"requests": count}}
engine = {"model": "meta-llama/Meta-Llama-3.1-8B", "hardware": "h100_sxm", "backend": "vllm"}
engine["workers"] = {"aggregated": {"parallelism": {"tensor": 1}}}
config = CorePredictionConfig.model_validate({"traffic": traffic, "engine": engine})
result = run_prediction(config, stack="engine", runner_factory=resolve_runner_factory("engine"))
assert result.summary["completed_requests"] == count
"""


def our_command(requests: int) -> list[str]:
    return [sys.executable, "-m", "opcost", *OURS.split(), str(requests)]


def compare_commands(peer_python: Path) -> None:
    for requests, repeats in ((10_000, 5), (100_000, 3)):
        ours, theirs = in_turns([our_command(requests), [str(peer_python), "-c", PEER, str(requests)]], repeats)
        print(
            f"{requests:>9,} requests: {ours.seconds:.2f} s in {ours.peak_mb:.0f} MB, the peer {theirs.seconds:.2f} s"
            f" in {theirs.peak_mb:.0f} MB; ratio {ours.seconds / theirs.seconds:.3f}",
            flush=True,
        )
    million = time_process(our_command(1_000_000))
    print(
        f"1,000,000 requests: {million.seconds:.1f} s in {million.peak_mb:.0f} MB;"
        f" {million.seconds / ours.seconds:.1f} times 100,000"
    )


def compare_step_prices() -> None:
    """One chunk of 512 tokens beside 32 decoding sequences."""
    context = open_context()
    placement = context.placement(PlacementSpec(model=MODEL, gpu="h100"))
    stack = CurveStack([context.curve_cache.curves(placement)], np.zeros(1, dtype=np.int64))
    costs = engine_profile(context.export, placement.runtime).costs
    rules = Deployment(placement).rules
    prompt = np.array([512.0])
    load = StepLoad(decoding=np.array([32.0]), context_len=np.array([1100.0]), prompt_tokens=prompt, prompt_len=prompt)
    timer = opcost.load().step_timer(MODEL, gpu="h100")
    lengths = [1100] * 32
    parts_us = 1e6 * min(timeit.repeat(lambda: step_parts(stack, load, costs, rules), number=200)) / 200
    timer_us = 1e6 * min(timeit.repeat(lambda: timer([(512, 0)], lengths), number=5000)) / 5000
    print(f"one step: step_timer {timer_us:.1f} us, step_parts {parts_us:.0f} us; ratio 1/{parts_us / timer_us:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_environment", type=Path, help="a virtual environment with aisimulate installed")
    peer_python = parser.parse_args().peer_environment / "bin" / "python"
    compare_step_prices()
    compare_commands(peer_python)


if __name__ == "__main__":
    main()
