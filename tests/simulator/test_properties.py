"""Seeded random engines and traffic."""

import random
from dataclasses import replace

import numpy as np
import pytest

from opcost.serving.simulate import cluster as event_loop
from opcost.serving.simulate.cluster import Delay, serve
from opcost.serving.simulate.schedulers import Scheduler

POLICIES = ("recompute", "retract", "reserve")


def draw(toy, policy, seed):
    """A small cache under heavy load, so that most runs queue, evict and preempt."""
    rng = random.Random(seed)
    block = rng.choice([1, 4, 8])
    drafts = rng.choice([0, 0, 3])
    scale = 4 if seed % 5 == 0 else 1  # SGLang grows bold only over hundreds of steps
    requests, now_ms = [], 0.0
    for _ in range(30):
        now_ms += rng.choice([0, rng.expovariate(1 / 40), rng.expovariate(1 / 300)])
        family = rng.randrange(3)
        prefix = rng.choice([(), ((family, 16),), ((family, 16), (10 + 2 * family + rng.randrange(2), 8))])
        requests.append(
            (
                now_ms,
                sum(n for _, n in prefix) + rng.randint(1, 30),
                rng.choice([1, rng.randint(2, 90 * scale)]),
                prefix,
            )
        )
    prefix_cache = rng.random() < 0.7
    chunked_prefill = rng.random() < 0.7
    cluster = toy.cluster(
        policy,
        pool=scale * rng.choice([200, 260, 400, 5000]),
        block=block,
        window=rng.choice([0, 0, 24]),
        state=rng.choice([0, 0, 7]),
        drafts=drafts,
        reading=0.0137,
        overlap=rng.random() < 0.5,
        token_budget=rng.choice([33, 64, 1000] if chunked_prefill else [64, 100]),
        chunked_prefill=chunked_prefill,
        max_seqs=rng.choice([3, 8]),
        prefix_cache=prefix_cache,
        accepted_length=2.37 if drafts else 1,
    )
    return cluster, toy.traffic(*(request if prefix_cache else request[:3] for request in requests))


def draw_many_workers(toy, policy, seed):
    cluster, traffic = draw(toy, policy, seed)
    rng = random.Random(-seed)
    worker = replace(cluster.worker, dp_ranks=rng.choice([1, 2, 3]), micro_batches=rng.choice([1, 2]))
    prefill_workers = rng.choice([0, 0, 2])
    cluster = replace(
        cluster,
        worker=worker,
        replicas=rng.choice([1, 3]),
        prefill_worker=cluster.worker if prefill_workers else None,
        prefill_workers=prefill_workers,
        transfer=Delay(fixed_ms=3.3, ms_per_token=0.21),
    )
    return cluster, replace(traffic, clients=rng.choice([None, 5]))


def gap_totals(log):
    return sum(log.gap_counts), np.dot(log.gaps_ms, log.gap_counts)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_fast_path_equals_a_plain_step_by_step_engine(toy, policy):
    preemptions = hit_tokens = 0
    for seed in range(60):
        cluster, traffic = draw(toy, policy, seed)
        log, plain = serve(cluster, traffic), toy.plain(policy, cluster.worker, traffic).run()
        assert list(log.first_token_ms) == pytest.approx([each.emitted_ms[0] for each in plain.requests]), seed
        assert list(log.finished_ms) == pytest.approx([each.emitted_ms[-1] for each in plain.requests]), seed
        assert (log.preemptions, log.hit_tokens) == (plain.preemptions, plain.hit_tokens), seed
        assert gap_totals(log) == pytest.approx((len(plain.gaps_ms), sum(plain.gaps_ms))), seed
        preemptions += log.preemptions
        hit_tokens += log.hit_tokens
    assert hit_tokens > 1000
    assert preemptions == 0 if policy == "reserve" else preemptions > 5


@pytest.mark.parametrize("policy", POLICIES)
def test_many_workers_give_the_same_one_step_at_a_time(toy, policy, monkeypatch):
    cases = [draw_many_workers(toy, policy, seed) for seed in range(40)]
    fast = [serve(*case) for case in cases]
    monkeypatch.setattr(Scheduler, "repeatable_steps", lambda self: 1)
    for seed, (case, log) in enumerate(zip(cases, fast, strict=True)):
        slow = serve(*case)
        assert len(slow.gaps_ms) > len(log.gaps_ms)
        assert list(log.first_token_ms) == pytest.approx(list(slow.first_token_ms)), seed
        assert list(log.finished_ms) == pytest.approx(list(slow.finished_ms)), seed


@pytest.mark.parametrize("policy", POLICIES)
def test_no_token_or_block_is_lost(toy, policy, monkeypatch):
    workers = []
    start_worker = event_loop.start_worker
    monkeypatch.setattr(event_loop, "start_worker", lambda *spec: workers.append(start_worker(*spec)) or workers[-1])
    for seed in range(100, 160):
        cluster, traffic = draw_many_workers(toy, policy, seed)
        log = serve(cluster, traffic)
        gaps, gaps_ms = gap_totals(log)
        assert gaps_ms == pytest.approx(sum(log.finished_ms) - sum(log.first_token_ms)), seed
        if cluster.worker.limits.step_width == 1:
            assert gaps + len(traffic) == traffic.output_len.sum(), seed
    for scheduler in (scheduler for worker in workers for scheduler in worker.schedulers):
        assert scheduler.load == 0
        assert scheduler.cache.free_bytes(scheduler.batch.clock) == scheduler.limits.cache.pool_bytes


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_littles_law_holds(shipped, engine):
    flags = {"model": "Llama-3.1-8B", "gpu": "h100", "engine": engine, "input_len_std": 300, "output_len_std": 100}
    paced = shipped.simulate(**flags, request_rate=12, requests=1500)
    counted = np.array([(each.time_s, each.waiting + each.running) for each in paced.timeline])
    in_system = np.trapezoid(counted[:, 1], counted[:, 0]) / paced.duration_s
    assert in_system == pytest.approx(paced.requests_per_s * paced.request_latency_ms / 1000, rel=0.03)
    closed = shipped.simulate(**flags, concurrency=16, requests=900)
    assert closed.requests_per_s * closed.request_latency_ms / 1000 == pytest.approx(16, rel=0.02)
