"""Seeded random engines and traffic."""

import random
from dataclasses import replace

import numpy as np
import pytest
from plain_fleet import PlainFleet

from opcost.serving.simulate import cluster as event_loop
from opcost.serving.simulate.cluster import Delay, serve
from opcost.serving.simulate.request import HostTier
from opcost.serving.simulate.routers import ROUTERS, LlmD, PrefixTree, RouterSettings
from opcost.serving.simulate.scheduler import Scheduler
from opcost.serving.workloads.prefixes import NO_SOURCE, prefixes_from
from opcost.serving.workloads.turns import Turns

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
        prefix = rng.choice([(), ((family, 16),), ((family, 16), (10 + 2 * family + rng.randrange(2), 24))])
        requests.append(
            (
                now_ms,
                (prefix[-1][1] if prefix else 0) + rng.randint(1, 30),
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


@pytest.fixture(autouse=True)
def routers_at_a_toys_scale(monkeypatch):
    monkeypatch.setattr(PrefixTree, "MOST_GAP", 2)
    for name, value in {"BLOCK_TOKENS": 4, "INDEXED_TOKENS": 240, "MOST_LAG_TOKENS": 30}.items():
        monkeypatch.setattr(LlmD, name, value)


def draw_sessions(toy, policy, seed):
    """Turns repeat all or a part of an earlier turn of their session, and may wait for two."""
    rng = random.Random(seed)
    cluster, _ = draw(toy, policy, seed)
    requests, session, waits_for, think_ms, sources, shared_lens = [], [], [], [], [], []
    for each in range(9):
        first, start_ms = len(requests), rng.choice([0, rng.uniform(0, 2000)])
        for row in range(first, first + rng.randint(1, 5)):
            earlier = rng.choice([row - 1, row - 1, rng.randint(first, max(row - 1, first))]) if row > first else None
            source = rng.choice([NO_SOURCE, 0 if row else NO_SOURCE]) if earlier is None else earlier
            whole = 0 if source == NO_SOURCE else min(sum(requests[source][1:]), 50)
            shared_lens.append(rng.choice([whole, whole, rng.randint(0, whole)]))
            requests.append((start_ms + 150 * (row - first), shared_lens[-1] + rng.randint(1, 12), rng.randint(1, 25)))
            waits_for.append(() if earlier is None else tuple({earlier, rng.choice([earlier, row - 1])}))
            think_ms.append(rng.choice([0, rng.uniform(0, 400), 0 if earlier is None else np.nan]))
            sources.append(source)
            session.append(each)
    turns = replace(Turns.in_order(np.array(session), np.array(think_ms)), waits_for=waits_for)
    traffic = toy.traffic(*requests, clients=rng.choice([None, None, 4]))
    host = HostTier(
        tokens=rng.choice([90, 2000]), load_ms_per_token=rng.choice([0.07, 1.3]), keeps_answers=seed % 3 > 0
    )
    cache = replace(cluster.worker.limits.cache, pool_bytes=rng.choice([140, 170, 400]))
    limits = replace(cluster.worker.limits, cache=cache, prefix_cache=True, host=rng.choice([None, host, host]))
    cluster.worker.prices.table.side_by_side = rng.choice([0, 2])
    fleet = {
        "replicas": rng.choice([1, 2, 3]),
        "router": list(ROUTERS)[seed % len(ROUTERS)],
        "router_settings": RouterSettings(seed),
    }
    cluster = replace(cluster, worker=replace(cluster.worker, limits=limits), **fleet)
    return cluster, replace(traffic, turns=turns, prefixes=prefixes_from(sources, shared_lens))


def draw_many_workers(toy, policy, seed):
    cluster, traffic = (draw_sessions if seed % 2 else draw)(toy, policy, seed // 2)
    rng = random.Random(-seed)
    worker = replace(cluster.worker, dp_ranks=rng.choice([1, 2, 3]), micro_batches=rng.choice([1, 2]))
    prefill_workers = rng.choice([0, 0, 2])
    cluster = replace(
        cluster,
        worker=replace(worker, limits=replace(worker.limits, host=None)) if prefill_workers else worker,
        replicas=rng.choice([1, 3]),
        prefill_worker=cluster.worker if prefill_workers else None,
        prefill_workers=prefill_workers,
        transfer=Delay(fixed_ms=3.3, ms_per_token=0.21),
    )
    return cluster, replace(traffic, clients=rng.choice([None, 5]))


def gap_totals(log):
    return sum(log.gap_counts), np.dot(log.gaps_ms, log.gap_counts)


def checked_against_the_plain_way(policy, cluster, traffic, seed):
    log, plain = serve(cluster, traffic), PlainFleet(policy, cluster, traffic).run()
    assert list(log.sent_ms) == pytest.approx([each.arrival_ms for each in plain.requests]), seed
    assert list(log.first_token_ms) == pytest.approx([each.emitted_ms[0] for each in plain.requests]), seed
    assert list(log.finished_ms) == pytest.approx([each.emitted_ms[-1] for each in plain.requests]), seed
    assert gap_totals(log) == pytest.approx((len(plain.gaps_ms), sum(plain.gaps_ms))), seed
    counts = [log.preemptions, log.hit_tokens, sum(log.host_tokens)]
    assert counts == [plain.total(name) for name in ("preemptions", "hit_tokens", "host_tokens")], seed
    return counts


@pytest.mark.parametrize("policy", POLICIES)
def test_the_fast_path_equals_a_plain_step_by_step_engine(toy, policy):
    counts = [checked_against_the_plain_way(policy, *draw(toy, policy, seed), seed) for seed in range(60)]
    preemptions, hit_tokens, _ = np.sum(counts, axis=0)
    assert hit_tokens > 1000
    assert preemptions == 0 if policy == "reserve" else preemptions > 5


@pytest.mark.parametrize("policy", POLICIES)
def test_sessions_routers_and_offload_equal_the_plain_way(toy, policy):
    counts = [checked_against_the_plain_way(policy, *draw_sessions(toy, policy, seed), seed) for seed in range(120)]
    preemptions, hit_tokens, host_tokens = np.sum(counts, axis=0)
    assert hit_tokens > 3 * host_tokens > 3000
    assert policy != "recompute" or preemptions > 5


@pytest.mark.parametrize("policy", POLICIES)
def test_many_workers_give_the_same_one_step_at_a_time(toy, policy, monkeypatch):
    cases = [draw_many_workers(toy, policy, seed) for seed in range(80)]
    fast = [serve(*case) for case in cases]
    monkeypatch.setattr(Scheduler, "repeatable_steps", lambda self: 1)
    for seed, (case, log) in enumerate(zip(cases, fast, strict=True)):
        slow = serve(*case)
        assert len(slow.gaps_ms) > len(log.gaps_ms), seed
        assert list(log.first_token_ms) == pytest.approx(list(slow.first_token_ms)), seed
        assert list(log.finished_ms) == pytest.approx(list(slow.finished_ms)), seed


@pytest.mark.parametrize("policy", POLICIES)
def test_no_token_or_block_is_lost(toy, policy, monkeypatch):
    workers = []
    start_worker = event_loop.start_worker
    monkeypatch.setattr(event_loop, "start_worker", lambda *spec: workers.append(start_worker(*spec)) or workers[-1])
    for seed in range(100, 220):
        cluster, traffic = draw_many_workers(toy, policy, seed)
        log = serve(cluster, traffic)
        gaps, gaps_ms = gap_totals(log)
        assert gaps_ms == pytest.approx(sum(log.finished_ms) - sum(log.first_token_ms)), seed
        if cluster.worker.limits.step_width == 1:
            assert gaps + len(traffic) == traffic.output_len.sum(), seed
    for scheduler in (scheduler for worker in workers for scheduler in worker.schedulers):
        assert scheduler.load == 0
        assert scheduler.cache.free_bytes(scheduler.batch.clock) == scheduler.limits.cache.pool_bytes
        assert scheduler.pending_tokens == 0
        scheduler.cache.catch_up()
        for tier in (scheduler.cache.idle, scheduler.host):
            assert tier.tokens <= scheduler.limits.cached_tokens
            tier.trim(0)  # it fails if the count is not that of the blocks
            assert tier.tokens == 0


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_littles_law_holds(shipped, engine):
    flags = {"model": "Llama-3.1-8B", "gpu": "h100", "engine": engine, "input_len_std": 300, "output_len_std": 100}
    paced = shipped.simulate(**flags, request_rate=12, requests=1500)
    counted = np.array([(each.time_s, each.waiting + each.running) for each in paced.timeline])
    in_system = np.trapezoid(counted[:, 1], counted[:, 0]) / paced.duration_s
    assert in_system == pytest.approx(paced.requests_per_s * paced.request_latency_ms / 1000, rel=0.03)
    closed = shipped.simulate(**flags, concurrency=16, requests=900)
    assert closed.requests_per_s * closed.request_latency_ms / 1000 == pytest.approx(16, rel=0.02)
