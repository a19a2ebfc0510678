"""Time one cold estimate, as a whole process, against that of an earlier commit. The two take turns.

python benchmarks/cold_start.py REVISION
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
QUESTION = "estimate serving Qwen/Qwen3-32B-FP8 --gpu h200 --concurrency 32 --input-len 4000 --output-len 500"
ROUNDS = 40


def seconds(checkout: Path) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    command = [sys.executable, "-m", "opcost", *QUESTION.split()]
    subprocess.run(command, cwd=checkout, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main(revision: str) -> None:
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", revision], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        # The first round compiles the bytecode.
        _, *rounds = [(seconds(Path(earlier)), seconds(ROOT)) for _ in range(1 + ROUNDS)]
    before_s, now_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"{revision}: {before_s:.3f} s; this checkout: {now_s:.3f} s; ratio {now_s / before_s:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
