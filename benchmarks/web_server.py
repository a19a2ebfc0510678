"""Time an estimate through the API against the cold command, alone and while a plan runs; and watch the memory.

python benchmarks/web_server.py

It reads the server's memory from /proc, so it needs Linux.
"""

import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

OPCOST = [sys.executable, "-m", "opcost"]
COMMAND = "estimate serving Qwen/Qwen3-32B-FP8 --gpu h200 --concurrency 32 --input-len 4000 --output-len 500"
ESTIMATE = {"model": "Qwen/Qwen3-32B-FP8", "gpu": "h200", "input_len": 4000, "output_len": 500}
PLAN = {"model": "DeepSeek-V3", "gpu": "h200,b200", "max_gpus": 64, "request_rate": 50, "slo": ["tpot_p95_ms=50"]}
REQUESTS = 1000


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.connection = HTTPConnection(re.search(r"//([\d.:]+)", process.stdout.readline())[1])

    def call(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        self.connection.request(method, path, body and json.dumps(body))
        response = self.connection.getresponse()
        return response.status, json.load(response)

    def estimate(self, round_number: int) -> None:
        """No two are alike, as when someone changes a field."""
        assert self.call("POST", "/api/estimate/serving", ESTIMATE | {"concurrency": 1 + round_number})[0] == 200

    def memory_mb(self) -> float:
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024


def median_ms(work: Callable[[int], object], rounds: int) -> float:
    times_ms = []
    for number in range(rounds):
        start = time.perf_counter()
        work(number)
        times_ms.append(1000 * (time.perf_counter() - start))
    return statistics.median(times_ms)


def speed(server: Server, cold_ms: float) -> None:
    server.estimate(0)
    warm_ms = median_ms(server.estimate, 60)
    job = f"/api/jobs/{server.call('POST', '/api/plan/serving', PLAN)[1]['id']}"
    while not server.call("GET", job)[1]["progress"]:
        time.sleep(0.1)
    time.sleep(1)  # until it has forked
    busy_ms = median_ms(server.estimate, 60)
    assert server.call("DELETE", job)[1]["state"] == "cancelled", "the plan ended too early"
    print(f"cold command {cold_ms:.0f} ms; through the API {warm_ms:.1f} ms, {warm_ms / cold_ms:.3f} of that")
    print(f"while a plan runs {busy_ms:.1f} ms, {busy_ms / warm_ms:.2f} times as long")


def varied_question(draw: random.Random, offered: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Any built-in model on any GPU."""
    flags = {"model": draw.choice(offered["models"]), "gpu": draw.choice(list(offered["gpus"]))}
    if draw.random() < 0.25:
        flags |= {"gpus": 8, "sharding": "full", "lora_rank": draw.choice([0, 16]), "seq_len": draw.randint(256, 4096)}
        return "/api/estimate/training", flags
    flags |= {"engine": draw.choice(["vllm", "sglang", "trtllm"]), "tp": draw.choice([1, 2, 4, 8])}
    return "/api/estimate/serving", flags | {"concurrency": draw.randint(1, 64), "input_len": draw.randint(100, 8000)}


def memory(server: Server) -> None:
    draw, offered = random.Random(0), server.call("GET", "/api/forms")[1]
    first_mb = server.memory_mb()
    statuses: Counter[int] = Counter()
    for answers in (20, 100, REQUESTS // 2, REQUESTS):
        while statuses[200] < answers:  # many draws do not fit, and those refusals come on top
            statuses[server.call("POST", *varied_question(draw, offered))[0]] += 1
        now_mb = server.memory_mb()
        print(f"{answers:,} varied answers: {now_mb:.0f} MB, {now_mb / first_mb - 1:+.0%} on {first_mb:.0f} MB")
    print(f"statuses: {dict(statuses)}")


def main() -> None:
    cold_ms = median_ms(lambda _: subprocess.run([*OPCOST, *COMMAND.split()], check=True, capture_output=True), 11)
    with subprocess.Popen([*OPCOST, "web", "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process)
            speed(server, cold_ms)
            memory(server)
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
