"""What a simulation returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from opcost.results import Estimate

if TYPE_CHECKING:
    import pandas as pd

    from opcost.serving.simulate.log import Sample
    from opcost.serving.simulate.metrics import RequestTimes


@dataclass(frozen=True, kw_only=True)
class Simulation(Estimate):
    """Latencies are as `vllm bench serve` defines them: a mean, then percentiles. Rates cover the whole deployment.

    The breakdown shares out the workers' time by request.
    """

    ttft_ms: float
    ttft_p50_ms: float
    ttft_p90_ms: float
    ttft_p95_ms: float
    ttft_p99_ms: float
    tpot_ms: float
    tpot_p50_ms: float
    tpot_p90_ms: float
    tpot_p95_ms: float
    tpot_p99_ms: float
    itl_ms: float
    itl_p50_ms: float
    itl_p90_ms: float
    itl_p95_ms: float
    itl_p99_ms: float
    request_latency_ms: float
    request_latency_p50_ms: float
    request_latency_p90_ms: float
    request_latency_p95_ms: float
    request_latency_p99_ms: float
    requests_per_s: float
    output_tokens_per_s: float
    tokens_per_s_per_gpu: float
    # Requests a second that meet every limit on TTFT, TPOT and latency.
    goodput_per_s: float
    completed: int
    # Requests that the model or the cache cannot hold. The notes name the causes.
    refused: int
    preemptions: int
    # The share of prompt tokens that were cached, and its parts by where they were.
    prefix_hit_rate: float
    gpu_hit_rate: float
    host_hit_rate: float
    # With sessions; all are means.
    ttft_first_turn_ms: float | None = None
    ttft_later_turns_ms: float | None = None
    session_duration_s: float | None = None
    requests_per_session: float | None = None
    live_sessions: float | None = None
    # Sessions with a turn that is too long to be served. The notes name them.
    outgrown_sessions: int = 0
    saturated: bool
    # Whether the load goes on above the capacity. TTFT and request latency then only describe its start.
    queue_grows: bool
    # Latencies that are within their limits so far, but on their way past them.
    still_rising: tuple[str, ...] = ()
    # The most requests a second that the deployment serves. It is measured only where the load comes near it.
    capacity_per_s: float | None
    # Whether no request is refused, a paced load is kept up with, and every `slo` holds.
    meets_limits: bool
    verdict: str
    duration_s: float
    total_gpus: int
    kv_cache_tokens: int
    image_tokens: int | None = None
    # For a model that embeds or reranks. Its other rates and its costs count these tokens too.
    input_tokens_per_s: float | None = None
    cost_per_hour: float | None = None
    cost_per_month: float | None = None
    # The whole bill over the output tokens; and the same bill shared among uncached input, cached input and output.
    cost_per_million_tokens: float | None = None
    cost_per_million_input_tokens: float | None = None
    cost_per_million_cached_tokens: float | None = None
    cost_per_million_output_tokens: float | None = None
    cost_per_session: float | None = None
    # With an `api_price`: the same requests there, and the rate from which this fleet costs less, if it can serve it.
    api_cost_per_hour: float | None = None
    break_even_request_rate: float | None = None
    timeline: tuple[Sample, ...] = field(repr=False)
    request_times: RequestTimes | None = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the timeline and the single requests."""
        summary = asdict(replace(self, timeline=(), request_times=None))
        del summary["timeline"], summary["request_times"]
        return summary

    def to_frame(self) -> pd.DataFrame:
        """One row per completed request, in order of arrival."""
        import pandas as pd

        return pd.DataFrame({name: each for name, each in vars(self.request_times).items() if each is not None})
