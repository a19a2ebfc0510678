"""The text that nccl-tests prints, as rows of the `nccl` op."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from opcost.errors import InputError
from opcost.files.sheet import Sheet

_HEADER = re.compile(r"\bsize[^\S\n]+count[^\S\n]+type\b[^\n]*\balgbw\b[^\n]*", re.IGNORECASE)
# What launchers and log collectors put before each line: a time, `0:`, `[1,0]<stdout>:`, `[0]`, `node-1 |` or `>`.
_PREFIX = re.compile(
    r"\s*(?:(?:\d{4}-\d\d-\d\d[T ][\d:.,]+Z?|\[[^\]]*\](?:<\w+>)?:?|\([^)]*\)|[\w.@/-]+(?::(?=\s|#|$)| +\|)|>)\s*)*"
)
_DEBUG_LINE = re.compile(r"(?:\[[\d :.-]+\] *)*[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] .*|NCCL version .*")
_RANK = re.compile(r"#?\s*Rank\s+(\d+)\b.*?\bdevice\s+\d+\s+\[[\w:.]+\]\s+(.+?)\s*$", re.IGNORECASE)
_PROGRAM = re.compile(r"\b(\w+)_perf(?:_mpi)?\b")
_LIBRARY = re.compile(r"nccl-library=(\d)(\d\d)(\d\d)")
_DATA_LINE = re.compile(r"\d+\s+\d*(\s|$)")
_ELEMENT_BYTES = {
    **dict.fromkeys(("int8", "uint8", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("double", "int64", "uint64"), 8),
}


def is_nccl_tests(text: str) -> bool:
    return ("algbw" in text or "ALGBW" in text or "Algbw" in text) and _HEADER.search(text) is not None


@dataclass
class _Test:
    """What the lines above a table have said."""

    collective: str = ""
    version: str = ""
    devices: dict[str, str] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)

    def read(self, line: str) -> None:
        if program := _PROGRAM.search(line):
            self.collective = program[1].lower()
        if library := _LIBRARY.search(line):
            self.version = ".".join(str(int(part)) for part in library.groups())
        if rank := _RANK.match(line):
            if rank[1] == "0":
                self.devices = {}
            self.devices[rank[1]] = rank[2]
        if header := _HEADER.search(line):
            self.columns = header[0].lower().split()


def _plain_lines(text: str) -> Iterator[tuple[int, str]]:
    """Without prefixes and NCCL's debug messages. A message that split a row in two is closed up."""
    start = ""
    for number, line in enumerate(text.replace("\u00a0", " ").split("\n"), start=1):
        prefix = _PREFIX.match(line)
        line = line[prefix.end() if prefix else 0 :]
        debug = _DEBUG_LINE.search(line) if "NCCL" in line else None
        if debug is None:
            yield number, f"{start} {line}".strip()
            start = ""
        elif debug.start() > 0:
            start += f" {line[: debug.start()]}"


def _cells(line: str, columns: list[str]) -> dict[str, str] | None:
    """The first of each name, which is the out-of-place figure. None for a line that is too short."""
    values = line.split()
    if "redop" in columns and len(values) == len(columns) - 1 and not values[columns.index("redop")].isalpha():
        values.insert(columns.index("redop"), "none")  # older releases leave it blank
    if len(values) < len([name for name in columns if name != "timestamp"]):
        return None
    return dict(reversed(list(zip(columns, values, strict=False))))


def _guess_collective(ranks: int, cells: Mapping[str, str], element_bytes: int) -> str:
    """Older releases do not print their own name, but the counts and the bandwidth ratio tell."""
    try:
        bus_ratio = float(cells["busbw"]) / float(cells["algbw"])
        whole_buffer = int(cells["size"]) == int(cells["count"]) * element_bytes
    except (KeyError, ValueError, ZeroDivisionError):
        return ""
    reduces = cells.get("redop", "none") != "none"
    if whole_buffer and reduces and cells.get("root", "-1") == "-1" and bus_ratio >= 1.9 * (ranks - 1) / ranks:
        return "all_reduce"
    return "reduce_scatter" if reduces and not whole_buffer else ""


def _time_us(cells: Mapping[str, str], place: str) -> str:
    """With `-C 1` the column is the host's time to enqueue the call; the bandwidth still comes from the GPU's."""
    if "time" in cells:
        return cells["time"]
    try:
        bandwidth_gb_s = float(cells["algbw"])
    except (KeyError, ValueError) as error:
        raise InputError(f"{place}: there is neither a time nor a bandwidth.") from error
    # Two decimals of less than this are too coarse to give a time.
    return f"{int(cells['size']) / bandwidth_gb_s / 1000:.4f}" if bandwidth_gb_s >= 0.1 else ""


def read_nccl_tests(text: str, path: Path) -> Sheet:
    """Use the out-of-place times. Sizes are restated as 2-byte elements unless the test used 1-byte ones."""
    rows: dict[int, dict[str, object]] = {}
    skipped = Counter[str]()
    guesses = Counter[str]()
    test = _Test()
    for number, line in _plain_lines(text):
        test.read(line)
        if not test.columns or not _DATA_LINE.match(f"{line} "):
            continue
        place = f"{path}, row {number}"
        cells = _cells(line.lower(), test.columns)
        if cells is None or not re.fullmatch(r"[0-9]{1,15}", cells["size"]):
            raise InputError(f"{place}: the line is cut short or damaged.")
        if not test.devices:
            raise InputError(f"{path}: the 'Using devices' lines are missing, so the number of GPUs is unknown.")
        if int(cells["size"]) == 0:
            skipped["empty message"] += 1
            continue
        # A paste may leave out the ranks in the middle.
        ranks = 1 + max(int(rank[:6]) for rank in test.devices)
        element_bytes = _ELEMENT_BYTES.get(cells.get("type", ""), 4)
        if not test.collective and (guess := _guess_collective(ranks, cells, element_bytes)):
            guesses[guess] += 1
        rows[number] = {
            "op_name": test.collective,
            "device": next(iter(test.devices.values())),
            "version": test.version,
            "nccl_dtype": "int8" if element_bytes == 1 else "bf16",
            "num_gpus": ranks,
            "message_size": max(1, int(cells["size"]) // min(element_bytes, 2)),
            "latency_us": _time_us(cells, place),
        }
    frame = pd.DataFrame.from_dict(rows, orient="index")
    if guesses:
        frame["op_name"] = frame["op_name"].replace("", guesses.most_common(1)[0][0])
    return Sheet(str(path), frame, skipped)
