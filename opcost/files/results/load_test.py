"""One run of a load generator, in opcost's own terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opcost.files.results.record import Record
from opcost.files.results.server import Server

PERCENTILES = ("p50", "p90", "p95", "p99")


@dataclass(frozen=True, kw_only=True)
class Load:
    """How requests were sent. None means that the file does not say; a rate of infinity, that nothing paced them."""

    request_rate: float | None = None
    burstiness: float | None = None
    concurrency: float | None = None


@dataclass(frozen=True, kw_only=True)
class LoadTest:
    """Lengths are means over the completed requests, in tokens."""

    record: Record
    model: str | None = None
    server: Server = field(default_factory=Server)
    load: Load = field(default_factory=Load)
    completed: float | None = None
    failed: float = 0
    # Still running when a time limit ended the run.
    unfinished: float = 0
    requests_per_s: float | None = None
    input_len: float = 0
    output_len: float = 0
    # The sum of the two, where a file has no more than that.
    total_len: float = 0
    input_len_std: float | None = None
    output_len_std: float | None = None
    # By the names of opcost's results, such as `tpot_ms` and `ttft_p99_ms`.
    measured: Mapping[str, float] = field(default_factory=dict)
    # Under speculation: tokens emitted and tokens drafted per step.
    accepted_length: float | None = None
    draft_tokens: float | None = None

    @property
    def speculates(self) -> bool:
        return self.server.speculates or self.accepted_length is not None

    @property
    def failed_share(self) -> float:
        if self.completed == 0:
            return 1
        return self.failed / (self.failed + self.completed) if self.completed else 0

    @property
    def mean_in_flight(self) -> float | None:
        """By Little's law."""
        if self.requests_per_s is None:
            return None
        generating_ms = max(self.output_len - 1, 0) * self.measured.get("tpot_ms", 0)
        latency_ms = self.measured.get("request_latency_ms", self.measured.get("ttft_ms", 0) + generating_ms)
        return self.requests_per_s * latency_ms / 1000


def latencies_in_seconds(record: Record, names: Mapping[str, str], key: str) -> dict[str, float]:
    """In milliseconds, by opcost's names. `key` spells the tool's from a `latency` of `names` and a `statistic`."""
    statistics = {"": "mean"} | {f"_{each}": "median" if each == "p50" else each for each in PERCENTILES}
    return {
        f"{ours}{suffix}_ms": 1000 * seconds
        for ours, theirs in names.items()
        for suffix, statistic in statistics.items()
        if (seconds := record.number(key.format(latency=theirs, statistic=statistic)))
    }


def measurements(record: Record, output_len: float, found: Mapping[str, float | None]) -> dict[str, float]:
    """Keep what was measured. A TPOT that the tool omits, or defines otherwise, follows from the two latencies."""
    measured = {name: value for name, value in found.items() if value}
    if "ttft_ms" not in measured and "tpot_ms" not in measured:
        raise record.lacks("the mean time to first token and per output token. Run it again with streaming on")
    if "tpot_ms" not in measured and output_len > 1:
        generating_ms = measured.get("request_latency_ms", 0) - measured["ttft_ms"]
        if generating_ms > 0:
            measured["tpot_ms"] = generating_ms / (output_len - 1)
    return measured
