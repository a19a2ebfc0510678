"""The time and peak memory of the largest serving searches.

python benchmarks/plan_memory.py
"""

from __future__ import annotations

import sys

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


def main() -> None:
    for title, flags in SEARCHES.items():
        timing = time_process([sys.executable, "-m", "opcost", "plan", "serving", *flags.split()])
        searched = next(line for line in timing.stdout.splitlines() if line.startswith("Best of"))
        print(f"{title}: {timing.cpu_seconds:.0f} s of CPU in {timing.peak_mb:.0f} MB. {searched}", flush=True)


if __name__ == "__main__":
    main()
