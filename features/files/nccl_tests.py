"""The text that nccl-tests prints, as rows of the `nccl` op."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

import pandas as pd

from opcost.errors import InputError
from opcost.features.files.sheet import Sheet

_HEADER = re.compile(r"^#\s+size\s+count\s+type\b.*\balgbw\b.*$", re.MULTILINE)
_RANK = re.compile(r"#\s+Rank\s+(\d+)\b.*?\[[\w:.]+\]\s+(.+?)\s*$")
_PROGRAM = re.compile(r"\b(\w+)_perf\b")
_ELEMENT_BYTES = {"int8": 1, "uint8": 1, "f8e4m3": 1, "f8e5m2": 1, "half": 2, "bfloat16": 2}


def is_nccl_tests(text: str) -> bool:
    return _HEADER.search(text) is not None


def _guess_collective(ranks: int, cells: dict[str, str], element_bytes: int) -> str:
    """Older releases do not print their own name, but the counts and the bandwidth ratio tell."""
    whole_buffer = int(cells["size"]) == int(cells["count"]) * element_bytes
    if whole_buffer and float(cells["busbw"]) >= 1.9 * (ranks - 1) / ranks * float(cells["algbw"]) > 0:
        return "all_reduce"
    return "" if whole_buffer or cells.get("redop") != "sum" else "reduce_scatter"


def read_nccl_tests(text: str, path: Path) -> Sheet:
    """Use the out-of-place times. Sizes are restated as 2-byte elements unless the test used 1-byte ones."""
    rows: dict[int, dict[str, object]] = {}
    skipped: Counter[str] = Counter()
    ranks: dict[str, str] = {}
    names: list[str] = []
    collective, version, guesses = "", "", Counter[str]()
    for number, line in enumerate(text.splitlines(), start=1):
        line = line.strip()
        if program := _PROGRAM.search(line):
            collective = program[1]
        if library := re.search(r"nccl-library=(\d)(\d\d)(\d\d)", line):
            version = ".".join(str(int(part)) for part in library.groups())
        if rank := _RANK.match(line):
            ranks = (ranks if rank[1] != "0" else {}) | {rank[1]: rank[2]}
        if _HEADER.match(line):
            names = line.split()[1:]
        if not names or not re.match(r"\d+\s+\d*(\s|$)", line + " "):
            continue
        if len(line.split()) < len(names):
            raise InputError(f"{path}, row {number}: the line is cut short.")
        if not ranks:
            raise InputError(f"{path}: the 'Using devices' lines are missing, so the number of GPUs is unknown.")
        cells = dict(reversed(list(zip(names, line.split(), strict=False))))
        if int(cells["size"]) == 0:
            skipped["empty message"] += 1
            continue
        element_bytes = _ELEMENT_BYTES.get(cells["type"], 8 if cells["type"] in ("double", "int64", "uint64") else 4)
        if not collective and re.fullmatch(r"[\d.]+", cells["busbw"] + cells["algbw"]):
            guesses[_guess_collective(len(ranks), cells, element_bytes)] += 1
        rows[number] = {
            "op_name": collective,
            "device": next(iter(ranks.values())),
            "version": version,
            "nccl_dtype": "int8" if element_bytes == 1 else "bf16",
            "num_gpus": len(ranks),
            "message_size": max(1, int(cells["size"]) // min(element_bytes, 2)),
            "latency_us": cells["time"],
        }
    frame = pd.DataFrame.from_dict(rows, orient="index")
    if guesses:
        frame["op_name"] = frame["op_name"].replace("", guesses.most_common(1)[0][0])
    return Sheet(str(path), frame, skipped)
