"""Time opcost beside aiconfigurator on the same cases, in one run.

python benchmarks/against_peer.py PEER_ENVIRONMENT
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

MODEL, GPU, ENGINE, VERSION = "Qwen/Qwen3-32B-FP8", "h200_sxm", "trtllm", "1.3.0rc20"
# Each case as (our arguments, the peer's).
SEARCH = (
    f"plan serving {MODEL} --gpu {GPU} --max-gpus 8 --input-len 4000 --output-len 1000"
    " --max-ttft-ms 2000 --max-tpot-ms 30 --search closed-form",
    f"default --model-path {MODEL} --system {GPU} --total-gpus 8 --isl 4000 --osl 1000 --ttft 2000 --tpot 30",
)
TRAFFIC_SEARCH = (
    "plan serving meta-llama/Llama-3.3-70B-Instruct --weights fp8 --gpu h100,h200,b200 --gpu-price 2.5,3.5,5.5"
    " --max-gpus 64 --request-rate 40 --input-len 2500 --input-len-std 1000 --output-len 300 --output-len-std 200"
    " --prefix-len 1500 --slo ttft_p99_ms=1500 --slo tpot_p95_ms=40"
)
WIDE_SEARCH = (
    "plan serving deepseek-ai/DeepSeek-R1 --gpu h200,b200 --max-gpus 64 --request-rate 20",
    f"default --model-path deepseek-ai/DeepSeek-V3 --system {GPU} --total-gpus 32",
)
ESTIMATE = (
    f"estimate serving {MODEL} --gpu {GPU} --engine {ENGINE} --engine-version {VERSION}"
    " --tp 2 --concurrency 32 --input-len 4000 --output-len 500",
    f"estimate --model-path {MODEL} --system {GPU} --backend {ENGINE} --backend-version {VERSION}"
    " --tp 2 --bs 32 --isl 4000 --osl 500",
)
BATCH_CASES = 10_000
PEER_BATCH_CASES = 500


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    stdout: str


def time_process(command: list[str]) -> Timing:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Timing(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_mb, stdout)


def in_turns(commands: list[list[str]], repeats: int) -> list[Timing]:
    """Take turns, so that a busy machine slows all alike, and keep each command's median run."""
    rounds = [[time_process(command) for command in commands] for _ in range(repeats)]
    return [sorted(runs, key=lambda run: run.seconds)[repeats // 2] for runs in zip(*rounds, strict=True)]


def compare(title: str, ours: Timing, theirs: Timing) -> None:
    print(
        f"{title}: {ours.seconds:.2f} s in {ours.peak_mb:.0f} MB against {theirs.seconds:.2f} s in"
        f" {theirs.peak_mb:.0f} MB, ratio {ours.seconds / theirs.seconds:.3f}; CPU time {ours.cpu_seconds:.2f} s"
        f" against {theirs.cpu_seconds:.2f} s, ratio {ours.cpu_seconds / theirs.cpu_seconds:.3f}"
    )


def batch_ms_per_case(peer_python: Path) -> tuple[float, float, float]:
    """Return (ours with nothing loaded yet, ours warm, the peer's warm)."""
    import pandas as pd

    import opcost

    grid = itertools.product([1, 2, 4, 8], range(2, 52), range(500, 5500, 500), range(100, 1100, 200))
    cases = pd.DataFrame(grid, columns=["tp", "concurrency", "input_len", "output_len"])
    assert len(cases.drop_duplicates()) == BATCH_CASES
    predictor, passes_ms = opcost.load(), []
    for _ in range(4):
        started = time.perf_counter()
        answers = predictor.runs("serving", cases, model=MODEL, gpu=GPU, engine=ENGINE, engine_version=VERSION)
        passes_ms.append(1000 * (time.perf_counter() - started) / BATCH_CASES)
        assert answers.error.isna().all()
    rows = cases[cases.tp == 2].sample(PEER_BATCH_CASES, random_state=0).to_dict("records")
    request = json.dumps({"model": MODEL, "gpu": GPU, "engine": ENGINE, "version": VERSION, "cases": rows})
    output = time_process([str(peer_python), str(Path(__file__).with_name("peer_warm.py")), request]).stdout
    return passes_ms[0], statistics.median(passes_ms[1:]), float(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_environment", type=Path, help="a virtual environment with aiconfigurator==0.12.0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--searches-only", action="store_true")
    arguments = parser.parse_args()
    ours = [sys.executable, "-m", "opcost"]
    peer = [str(arguments.peer_environment / "bin" / "aiconfigurator"), "cli"]

    searches = [ours + SEARCH[0].split(), ours + TRAFFIC_SEARCH.split(), peer + SEARCH[1].split()]
    plain, simulated, peer_search = in_turns(searches, arguments.repeats)
    compare("8-GPU search", plain, peer_search)
    print(next(line for line in plain.stdout.splitlines() if "configurations" in line))
    compare("simulated search of 3 GPU kinds, against the same peer search", simulated, peer_search)
    wide_searches = [ours + WIDE_SEARCH[0].split(), peer + WIDE_SEARCH[1].split()]
    compare("simulated search for DeepSeek", *in_turns(wide_searches, arguments.repeats))
    if arguments.searches_only:
        return
    compare("cold estimate", *in_turns([ours + ESTIMATE[0].split(), peer + ESTIMATE[1].split()], arguments.repeats))
    first_ms, warm_ms, peer_ms = batch_ms_per_case(arguments.peer_environment / "bin" / "python")
    print(
        f"per estimate in a batch of {BATCH_CASES:,}: {first_ms:.3f} ms at first and {warm_ms:.3f} ms warm against"
        f" {peer_ms:.3f} ms warm, ratios {first_ms / peer_ms:.3f} and {warm_ms / peer_ms:.3f}"
    )


if __name__ == "__main__":
    main()
