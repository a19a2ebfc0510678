"""Compare the verdict of a default simulation with that of one ten times as long, on a seeded sample of fleets.

python benchmarks/settling.py [--cases 60] [--seed 0]
"""

from __future__ import annotations

import argparse
import math
import time
from typing import Any

import numpy as np

import opcost

METRICS = ("ttft_ms", "ttft_p95_ms", "ttft_p99_ms", "tpot_ms", "tpot_p95_ms", "tpot_p99_ms", "request_latency_p99_ms")
NEAR = 0.05


def draw_case(predictor: opcost.Predictor, generator: np.random.Generator) -> dict[str, Any]:
    """From a third of the capacity to beyond it, with a limit within 30% of what a first run shows."""
    input_len, output_len = [(1024, 256), (4000, 100), (500, 500), (2000, 50)][generator.integers(4)]
    spread = generator.choice([0, 0.5])
    case: dict[str, Any] = {
        "model": generator.choice(["meta-llama/Llama-3.1-8B", "Qwen/Qwen3-32B-FP8"]),
        "gpu": "h100",
        "engine": generator.choice(["vllm", "vllm", "sglang"]),
        "input_len": input_len,
        "input_len_std": spread * input_len,
        "output_len": output_len,
        "output_len_std": spread * output_len,
    }
    capacity = predictor.simulate(**case, request_rate=1000).capacity_per_s
    case["replicas"] = round(64 ** generator.random())
    case["request_rate"] = case["replicas"] * capacity * generator.uniform(0.3, 1.1)
    metric = generator.choice(METRICS)
    limit_ms = getattr(predictor.simulate(**case, seed=1), metric) * math.exp(generator.uniform(-0.3, 0.3))
    return case | {"slo": {metric: limit_ms}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    predictor = opcost.load()
    generator = np.random.default_rng(arguments.seed)
    outcomes = []
    for _ in range(arguments.cases):
        case = draw_case(predictor, generator)
        ((metric, limit_ms),) = case["slo"].items()
        started = time.process_time()
        default = predictor.simulate(**case)
        seconds = time.process_time() - started
        long = predictor.simulate(**case, requests=min(10 * default.completed, 2_000_000))
        agrees = (default.meets_limits, default.saturated) == (long.meets_limits, long.saturated)
        distances = (getattr(long, metric) / limit_ms, case["request_rate"] / (long.capacity_per_s or math.inf))
        outcomes.append("equal" if agrees else "near" if min(abs(each - 1) for each in distances) < NEAR else "DIFFERS")
        print(
            f"{outcomes[-1]:7} {case['engine']:6} {case['replicas']:2} replicas at {case['request_rate']:5.0f}/s,"
            f" {default.completed:7,} requests in {seconds:4.1f} s: {metric} {getattr(default, metric):,.1f}, then"
            f" {getattr(long, metric):,.1f}; limit {limit_ms:,.1f}",
            flush=True,
        )
    print(", ".join(f"{name}: {outcomes.count(name)}" for name in ("equal", "near", "DIFFERS")))


if __name__ == "__main__":
    main()
