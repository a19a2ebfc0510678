"""Sessions, routers and offload on paper. A step takes 10 ms, and 1 ms more for each prompt token."""

from dataclasses import replace

import numpy as np
import pytest

from opcost.serving.simulate.cluster import serve
from opcost.serving.simulate.log import Log
from opcost.serving.simulate.request import HostTier, Request
from opcost.serving.simulate.worker import Worker
from opcost.serving.workloads.turns import Turns

TEXT = ((0, 12),)


def conversation(toy, think_ms, later_arrival_ms=0):
    """A prompt of 8 and an answer of 5, of which the next prompt of 15 repeats 12."""
    traffic = toy.traffic((0, 8, 5, TEXT), (later_arrival_ms, 15, 1, TEXT))
    return replace(traffic, turns=Turns.in_order(np.zeros(2, dtype=int), np.array([0, think_ms])))


@pytest.mark.parametrize(("think_ms", "arrival_ms", "sent_ms"), [(100, 900, 158), (np.nan, 20, 58), (np.nan, 90, 90)])
def test_a_turn_waits_for_the_answer_and_finds_it_cached(toy, think_ms, arrival_ms, sent_ms):
    # The prompt takes 18 ms and four more tokens 40. The next turn computes 3 tokens.
    log = serve(toy.cluster("recompute", prefix_cache=True), conversation(toy, think_ms, arrival_ms))
    assert (log.sent_ms[1], log.first_token_ms[1], log.cached_tokens[1]) == (sent_ms, sent_ms + 13, 12)


@pytest.mark.parametrize(
    ("policy", "keeps_answers", "loaded", "ttft_ms"),
    [
        ("recompute", False, 8, 16 + 17),
        ("recompute", True, 12, 24 + 13),
        ("retract", True, 12, 24),
        ("reserve", True, 12, 37),
    ],
)
def test_each_engine_loads_from_the_host_in_its_own_way(toy, policy, keeps_answers, loaded, ttft_ms):
    """A stranger's prompt empties the GPU's cache between the turns. A token loads in 2 ms."""
    host = HostTier(tokens=100, load_ms_per_token=2, keeps_answers=keeps_answers)
    traffic = toy.traffic((0, 8, 5, TEXT), (100, 27, 1), (200, 15, 1, TEXT))
    log = serve(toy.cluster(policy, pool=28, prefix_cache=True, host=host), traffic)
    assert (log.host_tokens[2], log.first_token_ms[2] - 200) == (loaded, ttft_ms)


def test_others_run_while_vllm_loads(toy):
    host = HostTier(tokens=100, load_ms_per_token=10)
    traffic = toy.traffic((0, 8, 5, TEXT), (100, 27, 1), (200, 15, 1, TEXT), (201, 4, 1))
    log = serve(toy.cluster("recompute", pool=28, prefix_cache=True, host=host), traffic)
    assert list(log.first_token_ms[2:]) == [200 + 120 + 13, 201 + 14]


def test_the_host_forgets_the_least_recently_used_tail(toy):
    host = HostTier(tokens=28, load_ms_per_token=2)
    traffic = toy.traffic((0, 8, 5, TEXT), (100, 27, 1), (200, 15, 1, TEXT))
    assert serve(toy.cluster("retract", pool=28, prefix_cache=True, host=host), traffic).cached_tokens[2] == 4


def cached_behind(toy, router, *requests):
    cluster = replace(toy.cluster("recompute", pool=10**6, prefix_cache=True, max_seqs=500), replicas=2, router=router)
    return list(serve(cluster, toy.traffic(*requests)).cached_tokens)


@pytest.mark.parametrize(
    ("router", "cached"), [("round-robin", 0), ("prefix-tree", 128), ("llm-d", 128), ("dynamo", 128)]
)
def test_cache_aware_routers_return_to_the_text(toy, router, cached):
    assert cached_behind(toy, router, (0, 130, 1, ((0, 128),)), (999, 140, 1, ((0, 128),)))[1] == cached


def test_the_prefix_tree_needs_a_match_of_three_tenths(toy):
    hits = [cached_behind(toy, "prefix-tree", (0, 60, 1, ((0, 60),)), (999, n, 1, ((0, 60),)))[1] for n in (199, 200)]
    assert hits == [60, 0]


def test_the_prefix_tree_piles_65_requests_on_a_hot_prefix_before_it_spills(toy):
    cached = cached_behind(toy, "prefix-tree", *[(0, 9, 50, ((0, 8),))] * 67)
    assert [row for row, tokens in enumerate(cached) if not tokens] == [0, 65]


def test_dynamo_gives_up_a_hit_that_saves_less_than_the_load_costs(toy):
    # Its worker saves 40 tokens to compute and 40 to hold, but has 100 in flight.
    assert cached_behind(toy, "dynamo", (0, 100, 500, ((0, 40),)), (200, 50, 1, ((0, 40),)))[1] == 0


def test_a_router_sees_the_evictions_of_steps_that_are_priced_as_one(toy):
    worker = Worker(toy.cluster("recompute", pool=32, prefix_cache=True).worker, Log.of(toy.traffic((0, 4, 20))))
    (scheduler,) = worker.schedulers
    scheduler.remember(Request(1, 24, 1, ((0, 24),), 0.0))
    worker.submit(Request(0, 4, 20, (), 0.0))
    worker.advance()
    worker.advance()
    # Its first token came at 14 ms, so its ninth step runs now, with 13 tokens.
    worker.evict_until(14 + 85)
    assert scheduler.cache.look_up(Request(2, 30, 1, ((0, 24),), 0.0))[0] == 16


def test_the_warm_up_counts_in_nothing(toy):
    traffic = replace(toy.traffic((0, 8, 3, ((0, 8),)), (1000, 10, 2, ((0, 8),))), warmup_requests=1)
    log = serve(toy.cluster("recompute", prefix_cache=True), traffic).counted()
    assert (list(log.sent_ms), list(log.finished_ms), log.hit_tokens) == ([0], [22], 8)
    assert (log.prefill_ms, log.decode_ms, sum(log.gap_counts)) == (12, 10, 1)
