"""Peak memory of `opcost estimate ops` per million rows: python benchmarks/table_memory.py [ROWS]"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "data" / "sample" / "h100_vllm_gemm.csv"


def peak_gb(rows: int, folder: Path) -> float:
    """The sample's rows, repeated, are estimated and written out again."""
    header, *body = SAMPLE.read_text().splitlines()
    table = folder / "table.csv"
    with table.open("w") as file:
        file.write(f"{header}\n")
        file.writelines(f"{body[row % len(body)]}\n" for row in range(rows))
    command = [sys.executable, "-m", "opcost", "estimate", "ops", str(table), "--out", str(folder / "out.csv")]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The command failed.")
    return usage.ru_maxrss * 1024 / 1e9  # Linux counts KiB


def main() -> None:
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        start_gb = peak_gb(100, Path(folder))
        full_gb = peak_gb(rows, Path(folder))
    print(f"100 rows: {start_gb:.2f} GB. {rows:,} rows: {full_gb:.2f} GB.")
    print(f"Each million rows: {(full_gb - start_gb) / rows * 1e6:.2f} GB.")


if __name__ == "__main__":
    main()
