"""Time sessions with long cached contexts: against plain requests, at ten times the turns, and beside aisimulate.

python benchmarks/session_speed.py PEER_ENVIRONMENT
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from against_peer import Timing, in_turns

FLEET = "simulate meta-llama/Llama-3.1-8B --gpu h100 --replicas 16 --output-len 250"
PLAIN = f"{FLEET} --input-len 1000 --request-rate 160"
AGENTS = f"{FLEET} --router cache-aware --input-len 90000 --turns 50 --turn-input-len 200 --concurrency 32"
# The peer makes every turn's new tokens as many as the first prompt's.
CHAT = (
    "simulate meta-llama/Llama-3.1-8B --gpu h100 --input-len 1000 --turn-input-len 1000 --output-len 250 --turns 10"
    " --think-time-s 2 --request-rate 3"
)
PEER = """
import sys
from aisimulate.config.cli import CorePredictionConfig
from aisimulate.predict import run_prediction
from aisimulate.stack import resolve_runner_factory

count = int(sys.argv[1])
source = {"type": "synthetic-session", "new_input_tokens_per_turn": 1000, "output_tokens_per_turn": 250}
source["session"] = {"turns": 10, "inter_turn_delay_ms": 2000}
traffic = {"source": source, "load": {"type": "poisson", "sessions_per_second": 0.3}, "stop": {"sessions": count // 10}}
engine = {"model": "meta-llama/Meta-Llama-3.1-8B", "hardware": "h100_sxm", "backend": "vllm"}
engine["workers"] = {"aggregated": {"parallelism": {"tensor": 1}}}
config = CorePredictionConfig.model_validate({"traffic": traffic, "engine": engine})
result = run_prediction(config, stack="engine", runner_factory=resolve_runner_factory("engine"))
assert result.summary["completed_requests"] == count
"""


def ours(flags: str, requests: int) -> list[str]:
    return [sys.executable, "-m", "opcost", *flags.split(), "--requests", str(requests)]


def show(title: str, run: Timing, other: Timing) -> None:
    print(
        f"{title}: {run.seconds:.1f} s in {run.peak_mb:.0f} MB against {other.seconds:.1f} s in {other.peak_mb:.0f} MB;"
        f" ratio {run.seconds / other.seconds:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_environment", type=Path, help="a virtual environment with aisimulate installed")
    peer_python = parser.parse_args().peer_environment / "bin" / "python"
    agents, plain, fewer = in_turns([ours(AGENTS, 100_000), ours(PLAIN, 100_000), ours(AGENTS, 10_000)], 3)
    show("100,000 turns with 100,000 cached tokens, against plain requests", agents, plain)
    show("The same, against a tenth of the turns", agents, fewer)
    chat, peer = in_turns([ours(CHAT, 100_000), [str(peer_python), "-c", PEER, "100000"]], 1)
    show("100,000 turns of chat, against the peer", chat, peer)


if __name__ == "__main__":
    main()
