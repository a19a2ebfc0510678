"""The flags that describe traffic, which `simulate` and `plan serving` share."""

from pathlib import Path
from typing import Annotated

from opcost.cli.options import option

Burstiness = Annotated[float | None, option("Shape of the gaps: below 1 is bursty, 1 Poisson, inf even.", 1)]
Requests = Annotated[int | None, option("Requests to send.", "until settled, ten a client, or the whole trace")]
Seed = Annotated[int | None, option("The same seed gives the same traffic.", 0)]
InputLenStd = Annotated[float | None, option("Standard deviation of the prompt tokens.", 0)]
OutputLenStd = Annotated[float | None, option("Standard deviation of the generated tokens.", 0)]
Lengths = Annotated[Path | None, option("A table or trace to draw length pairs from.", metavar="FILE")]
Trace = Annotated[
    Path | None,
    option("Replay a trace: arrival_s,input_len,output_len, or Azure's, Mooncake's or BurstGPT's.", metavar="FILE"),
]
SpeedUp = Annotated[float | None, option("Replay the trace this many times faster.", 1)]
PrefixLen = Annotated[int | None, option("Tokens that prompts share at their start. --input-len includes them.", 0)]
PrefixCount = Annotated[int | None, option("Different shared prefixes.", 1)]
PrefixCache = Annotated[
    bool | None, option("Reuse the cache of shared prefixes.", "the engine's", "--prefix-cache/--no-prefix-cache")
]
DraftMethod = Annotated[str | None, option("Speculate with eagle, mtp or ngram.")]
DraftTokens = Annotated[int | None, option("Tokens drafted in each step.")]
AcceptedLength = Annotated[float | None, option("Mean tokens that a step yields, the target's own included.")]
Replicas = Annotated[int | None, option("Copies of the engine behind a least-loaded router.")]
PrefillWorkers = Annotated[int | None, option("Separate prefill workers. The replicas then only decode.")]
PrefillTp = Annotated[int | None, option("Tensor-parallel size of a prefill worker.", "the replicas' layout")]
_PREFILL_DEFAULT = "the replicas' if they have as many attention groups, else the engine's"
PrefillTokenBudget = Annotated[int | None, option("Most tokens in one step of a prefill worker.", _PREFILL_DEFAULT)]
PrefillMaxSeqs = Annotated[int | None, option("Most sequences on a prefill worker.", _PREFILL_DEFAULT)]
KvCacheTokens = Annotated[int | None, option("The cache's size from the engine's log.", "our estimate")]
Slo = Annotated[
    list[str] | None, option("A limit on a result, such as ttft_p99_ms=1500. Repeatable.", metavar="METRIC=VALUE")
]
