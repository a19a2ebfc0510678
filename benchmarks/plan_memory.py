"""The time and peak memory of the largest serving searches.

python benchmarks/plan_memory.py
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from against_peer import time_process

MOE = "Qwen/Qwen3-235B-A22B-FP8"
SIXTEEN_GPUS = (
    "h100,h200,b200,b300,gb200,gb300,a100,l40s,h20,h800,h100_pcie,h100_nvl,h200_nvl,gh200,rtx_pro_6000_server,mi300x"
)
SEARCHES = {
    "2 GPU kinds, 128 GPUs": f"{MOE} --gpu h200,b200 --max-gpus 128",
    "the same, simulated": f"{MOE} --gpu h200,b200 --max-gpus 128 --request-rate 100 --slo tpot_p95_ms=50",
    "16 GPU kinds, 4,096 GPUs": f"{MOE} --gpu {SIXTEEN_GPUS} --max-gpus 4096",
}
TRACE_LENGTHS = {"input_len": 1024, "output_len": 256}
WINNER_FLAGS = ("engine", "tp", "pp", "replicas", "token_budget", "max_seqs")


def plan_a_long_trace(path: Path) -> None:
    """450,000 requests at 5 a second and then 50,000 at 50. The winner is simulated on all of them."""
    generator = np.random.default_rng(0)
    gaps_s = generator.exponential(np.repeat([1 / 5, 1 / 50], [450_000, 50_000]))
    lengths = {name: generator.gamma(4, mean / 4, len(gaps_s)) // 1 + 1 for name, mean in TRACE_LENGTHS.items()}
    pd.DataFrame({"arrival_s": gaps_s.cumsum(), **lengths}).to_csv(path, index=False)
    question = f"Llama-3.1-8B --gpu h100 --trace {path} --slo ttft_p99_ms=1000 --json".split()
    timing = time_process([sys.executable, "-m", "opcost", "plan", "serving", *question])
    winner = json.loads(timing.stdout)["best"][0]
    flags = [f"--{name.replace('_', '-')}={winner[name]}" for name in WINNER_FLAGS]
    whole = json.loads(time_process([sys.executable, "-m", "opcost", "simulate", *question, *flags]).stdout)
    print(
        f"a trace of 500,000 requests: {timing.cpu_seconds:.0f} s of CPU in {timing.peak_mb:.0f} MB."
        f" {winner['total_gpus']} GPUs; on the whole trace, meets_limits is {whole['meets_limits']}."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plan_a_long_trace(Path(folder, "trace.csv"))
    for title, flags in SEARCHES.items():
        timing = time_process([sys.executable, "-m", "opcost", "plan", "serving", *flags.split()])
        searched = next(line for line in timing.stdout.splitlines() if line.startswith("Best of"))
        print(f"{title}: {timing.cpu_seconds:.0f} s of CPU in {timing.peak_mb:.0f} MB. {searched}", flush=True)


if __name__ == "__main__":
    main()
