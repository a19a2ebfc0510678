"""The simulator against vLLM's own `Scheduler`: the same chunks and the same decodes in every step.

Both run without overlap, on a clock of 10 ms a step and 1/16 ms a prompt token.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from opcost.serving.simulate.cluster import ClusterSpec, serve
from opcost.serving.simulate.request import CacheShape, StepLimits
from opcost.serving.simulate.schedulers import RecomputingScheduler
from opcost.serving.simulate.step_prices import StepPrices
from opcost.serving.simulate.worker import WorkerSpec
from opcost.serving.workloads.traffic import Traffic

WORKLOADS = 48
LEAST_EQUAL = 46
STEP_MS, PROMPT_TOKEN_MS = 10, 1 / 16
CONTEXT_LEN = 2048
CLOCK = SimpleNamespace(
    side_by_side=0,
    step_ms=lambda chunks, *_: STEP_MS + PROMPT_TOKEN_MS * sum(new for new, _ in chunks),
    window_ms=None,
    window=0,
)


def draw(seed):
    """A small cache under bursts of requests, some of which share one or two levels of prefix."""
    rng = random.Random(seed)
    block_tokens = rng.choice([16, 64])
    shares_prefixes = seed % 3 > 0
    chunked_prefill = seed % 8 > 0
    limits = StepLimits(
        cache=CacheShape(pool_bytes=rng.choice([2560, 4096, 8192, 65536]), block_tokens=block_tokens, token_bytes=1),
        token_budget=rng.choice([128, 300, 1024]) if chunked_prefill else CONTEXT_LEN,
        max_seqs=rng.choice([6, 24, 64]),
        prefix_cache=shares_prefixes or rng.random() < 0.5,
        chunked_prefill=chunked_prefill,
    )
    prefixes = []
    for family in (rng.randrange(4) for _ in range(80)):
        deeper = (10 + 2 * family + rng.randrange(2), 384)
        prefixes.append(rng.choice([(), ((family, 256),), ((family, 256), deeper)]) if shares_prefixes else ())
    gap_ms = rng.choice([30, 200, 600])
    traffic = Traffic(
        arrival_ms=np.cumsum([rng.choice([0, rng.expovariate(1 / gap_ms)]) for _ in prefixes]).astype(float),
        input_len=np.array([(prefix[-1][1] if prefix else 0) + rng.randint(1, 1100) for prefix in prefixes]),
        output_len=np.array([rng.randint(1, 400) for _ in prefixes]),
        prefixes=prefixes,
    )
    return limits, traffic


def our_steps(limits, traffic):
    steps = []

    class Recording(RecomputingScheduler):
        def complete(self, count, start_ms, end_ms):
            pairs = zip(self._prefilling, self.chunks, strict=True)
            chunks = [[request.index, cached, new] for request, (new, cached) in pairs]
            steps.extend([[chunks, list(self.batch.requests)]] * count)
            return super().complete(count, start_ms, end_ms)

    worker = WorkerSpec(scheduler=Recording, limits=limits, prices=StepPrices(CLOCK), overlaps_host=False)
    return steps, serve(ClusterSpec(worker=worker), traffic)


def vllm_question(limits, traffic):
    """Each prefix and each request has a token of its own. vLLM keeps one block empty."""
    cache = limits.cache
    command = (
        f"vllm serve Qwen/Qwen3-8B --skip-tokenizer-init --no-async-scheduling --max-model-len {CONTEXT_LEN}"
        f" --block-size {cache.block_tokens} --num-gpu-blocks-override {cache.pool_bytes // cache.block_tokens + 1}"
        f" --max-num-batched-tokens {limits.token_budget} --max-num-seqs {limits.max_seqs}"
        f" --{'' if limits.prefix_cache else 'no-'}enable-prefix-caching"
        f" --{'' if limits.chunked_prefill else 'no-'}enable-chunked-prefill"
    )
    requests = []
    for index, prefix in enumerate(traffic.prefixes):
        prompt = []
        for key, end in prefix:
            prompt += [100 + key] * (end - len(prompt))
        prompt += [1000 + index] * (int(traffic.input_len[index]) - len(prompt))
        requests.append(
            {"arrival_ms": traffic.arrival_ms[index], "prompt": prompt, "output_len": int(traffic.output_len[index])}
        )
    return {"words": command.split(), "requests": requests, "step_ms": STEP_MS, "prompt_token_ms": PROMPT_TOKEN_MS}


@pytest.mark.parametrize("release", ["vllm-0.31", "vllm-0.36"])
def test_the_simulator_schedules_as_vllm_does(ask, pretended, checkpoint_files, release):
    workloads = [draw(seed) for seed in range(WORKLOADS)]
    machine = {"gpu": pretended("h100"), "files": checkpoint_files("Qwen3-8B")}
    answers = ask("engines", "vllm_scheduler", [vllm_question(*each) | machine for each in workloads], release)
    unequal, total_steps, preempting, hitting = [], 0, 0, 0
    for seed, (workload, answer) in enumerate(zip(workloads, answers, strict=True)):
        assert "refused" not in answer, answer["refused"]
        steps, log = our_steps(*workload)
        if steps != answer["steps"]:
            at, pair = next(
                each for each in enumerate(zip(steps, answer["steps"], strict=False)) if each[1][0] != each[1][1]
            )
            unequal.append(f"workload {seed}, step {at}: ours {pair[0]}, vLLM's {pair[1]}")
        total_steps += len(steps)
        preempting += log.preemptions > 0
        hitting += log.hit_tokens > 0
    print(
        f"\n{release}: {WORKLOADS - len(unequal)} of {WORKLOADS} workloads are equal in all of {total_steps:,} steps;"
        f" {preempting} preempt, and {hitting} hit a prefix.",
        *unequal,
        sep="\n",
    )
    assert min(preempting, hitting) >= WORKLOADS // 3
    assert WORKLOADS - len(unequal) >= LEAST_EQUAL
