"""`python -m opcost.pipeline.runs.router_traces`: write the workloads of `routers.csv` as their source describes them.

750 prompts, five for each of 150 prefixes, warm the caches once each. When all have ended, they come again at a rate.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from opcost.pipeline.runs.corpus import RUNS_FOLDER

_PROMPTS = 750
_PROMPTS_PER_PREFIX = 5
_WARMUP_RATE = 5
_START_MS = 400_000
# By rate.
_REQUESTS = {10: 200, 20: 760, 35: 735, 52: 1508}
# A hash stands for 512 tokens, and need only differ where the text first does.
_HASHES = "{prefix}" + " 0" * 11 + " {prompt} 0 0"


def router_trace(rate: int) -> pd.DataFrame:
    generator = np.random.default_rng(rate)
    count = _REQUESTS[rate]
    prompts = np.concatenate([generator.permutation(_PROMPTS) for _ in range(1 - -count // _PROMPTS)])
    warmup_ms = np.cumsum(generator.exponential(1000 / _WARMUP_RATE, _PROMPTS))
    arrival_ms = np.concatenate([warmup_ms, _START_MS + np.cumsum(generator.exponential(1000 / rate, count))])
    parts = (divmod(each, _PROMPTS_PER_PREFIX) for each in prompts[: len(arrival_ms)].tolist())
    hashes = [_HASHES.format(prefix=prefix, prompt=prompt) for prefix, prompt in parts]
    return pd.DataFrame(
        {"arrival_ms": arrival_ms.astype(int), "input_len": 7200, "output_len": 1000, "hash_ids": hashes}
    )


if __name__ == "__main__":
    for each in _REQUESTS:
        router_trace(each).to_csv(RUNS_FOLDER / "requests" / f"llm-d_rate_{each}.csv", index=False)
