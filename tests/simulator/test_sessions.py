"""Sessions as a user asks about them."""

import pytest

from opcost.results import flat_result

LLAMA = {"model": "Llama-3.1-8B", "gpu": "h100"}
CHAT = LLAMA | {"turns": 6, "input_len": 3000, "turn_input_len": 200, "output_len": 100}
VARIED = CHAT | {"input_len_std": 1200, "output_len_std": 60}


def test_each_prompt_is_the_last_one_its_answer_and_more_sent_after_a_pause(shipped):
    result = shipped.simulate(**CHAT, think_time_s=3, request_rate=2, requests=60)
    for _, turns in result.to_frame().groupby("session"):
        assert turns.input_len.tolist() == [3000 + 300 * turn for turn in range(6)]
        ended_s = turns.arrival_s + turns.request_latency_ms / 1000
        assert turns.arrival_s.to_numpy()[1:] == pytest.approx(ended_s.to_numpy()[:-1] + 3)
        assert turns.cached_len.tolist() == [0, *((3099 + 300 * turn) // 16 * 16 for turn in range(5))]
    assert result.session_duration_s == pytest.approx(5 * 3 + 6 * result.request_latency_ms / 1000)
    assert result.ttft_ms == pytest.approx((result.ttft_first_turn_ms + 5 * result.ttft_later_turns_ms) / 6)
    assert any("--requests" in note for note in result.notes)


@pytest.mark.parametrize("load", [{"request_rate": 12}, {"request_rate": 5, "think_time_s": 9}, {"concurrency": 24}])
def test_a_load_that_goes_on_is_the_middle_of_a_long_run(shipped, load):
    window = shipped.simulate(**VARIED, **load)
    long = shipped.simulate(**VARIED, **load, requests=15_000, warmup_requests=1000)
    assert window.completed < long.completed / 3
    for metric in ("requests_per_s", "tpot_ms", "ttft_ms", "prefix_hit_rate", "live_sessions", "session_duration_s"):
        assert getattr(window, metric) == pytest.approx(getattr(long, metric), rel=0.08), metric


def test_a_verdict_waits_for_the_sessions_to_fill_the_cache(shipped):
    """240 sessions think at a time, and the cache holds 120. In the first thousand requests few have come back."""
    flags = VARIED | {"request_rate": 1, "think_time_s": 290}
    assert shipped.simulate(**flags).prefix_hit_rate < 0.05
    with_offload = shipped.simulate(**flags, offload_gb=300)
    assert with_offload.host_hit_rate > 0.75
    assert with_offload.gpu_hit_rate + with_offload.host_hit_rate == pytest.approx(with_offload.prefix_hit_rate)


def test_many_prefixes_are_warm_in_a_load_that_goes_on(shipped):
    flags = LLAMA | {"input_len": 528, "prefix_len": 512, "prefix_count": 400, "output_len": 8, "request_rate": 5}
    assert shipped.simulate(**flags).prefix_hit_rate > 0.94
    assert shipped.simulate(**flags, requests=1000).prefix_hit_rate < 0.7


def test_throughput_falls_where_the_cache_overflows_and_offload_restores_it(cli):
    command = "simulate Llama-3.1-8B --gpu h100 --turns 6 --input-len 6000 --think-time-s 4 --concurrency 48,96 --json"
    fits, overflows = cli(command).json["rows"]
    assert fits["prefix_hit_rate"] > 0.8 > 0.3 > overflows["prefix_hit_rate"]
    assert overflows["output_tokens_per_s"] < fits["output_tokens_per_s"]
    assert "--offload-gb" in " ".join(overflows["notes"])
    assert cli(command, "--offload-gb 200").json["rows"][1]["output_tokens_per_s"] > fits["output_tokens_per_s"]


def test_too_high_a_rate_saturates_though_slow_answers_hold_turns_back(shipped):
    assert [shipped.simulate(**VARIED, request_rate=rate).meets_limits for rate in (12, 30)] == [True, False]


@pytest.mark.parametrize("fleet", [{"replicas": 4}, {"replicas": 4, "prefill_workers": 4}, {"replicas": 40}])
def test_a_cache_aware_router_keeps_the_hits_that_others_scatter(shipped, fleet):
    flags = VARIED | fleet | {"request_rate": fleet["replicas"], "think_time_s": 5}
    blind, aware = (shipped.simulate(**flags, router=each).prefix_hit_rate for each in ("random", "cache-aware"))
    assert aware > 0.75
    assert blind == pytest.approx(0.4 if fleet["replicas"] == 4 else 0.1, abs=0.1)


def test_a_cache_aware_router_tells_dp_attention_ranks_apart(shipped):
    flags = VARIED | {"model": "Qwen3-30B-A3B", "attention_dp": 4, "ep": 4, "request_rate": 3, "think_time_s": 5}
    assert (
        shipped.simulate(**flags).prefix_hit_rate
        < 0.55
        < 0.75
        < shipped.simulate(**flags, router="cache-aware").prefix_hit_rate
    )


def test_the_prices_by_token_add_up_to_the_bill(shipped):
    result = shipped.simulate(**VARIED, request_rate=8, think_time_s=2, gpu_price=2.5)
    requests = result.to_frame()
    tokens = {
        "input": requests.input_len - requests.cached_len,
        "cached": requests.cached_len,
        "output": requests.output_len,
    }
    prices = {kind: getattr(result, f"cost_per_million_{kind}_tokens") for kind in tokens}
    assert sum(prices[kind] / 1e6 * each.mean() for kind, each in tokens.items()) * 8 * 3600 == pytest.approx(2.5)
    assert 0 < prices["cached"] < prices["input"] < prices["output"] < result.cost_per_million_tokens
    assert result.cost_per_session == pytest.approx(2.5 / 3600 / 8 * 6)
    assert all(each.low <= flat_result(result)[name] <= each.high for name, each in result.ranges.items())


@pytest.mark.parametrize("load", [{"concurrency": 2}, {"request_rate": 0.1}])
def test_a_session_that_outgrows_the_context_is_counted_and_named(shipped, tmp_path, load):
    (tmp_path / "t.csv").write_text(
        "session,input_len,output_len\nann,900,9\nann,990,9\nbob,900,9\nbob,140000,9\nbob,500,9\n"
    )
    result = shipped.simulate(**LLAMA, trace=tmp_path / "t.csv", **load)
    assert (result.outgrown_sessions, result.meets_limits) == (1, False)
    assert "1 of 2 sessions outgrow the context: session bob at turn 2" in " ".join(result.notes)


def test_the_report_shows_the_cliff(cli, tmp_path):
    assert cli("simulate Llama-3.1-8B --gpu h100 --turns 4 --input-len 20000 --concurrency 4 --report r.html").code == 0
    assert "Hit rate against live sessions" in (tmp_path / "r.html").read_text()


def test_the_longest_sequence_holds_up_a_step_on_blackwell_alone(shipped):
    even, uneven = [8000] * 16, [1000] * 15 + [113_000]
    timers = (shipped.step_timer("Llama-3.1-8B", gpu=gpu) for gpu in ("h100", "b200"))
    hopper, blackwell = (timer(decoding=uneven) / timer(decoding=even) for timer in timers)
    assert hopper == pytest.approx(1)
    assert blackwell > 2


def test_a_release_from_long_before_the_tables_is_doubted_on_blackwell_alone(shipped):
    def high_over_estimate(gpu, version):
        step = shipped.step("Llama-3.1-8B", gpu=gpu, engine_version=version, batch=16)
        return step.ranges["decode_ms"].high / step.decode_ms

    assert high_over_estimate("b200", "0.15.0") > 1.2 * high_over_estimate("b200", "0.20.0")
    assert high_over_estimate("h100", "0.15.0") == pytest.approx(high_over_estimate("h100", "0.20.0"), rel=0.02)


def test_sessions_are_drawn_until_they_bring_the_rate(shipped):
    sent_s = shipped.simulate(**VARIED | {"turns": 40, "input_len": 500}, request_rate=12).to_frame().arrival_s
    assert 0.75 * len(sent_s) / sent_s.quantile(0.75) == pytest.approx(12, rel=0.07)


def test_each_copy_of_a_traces_session_has_text_of_its_own(shipped, tmp_path):
    (tmp_path / "t.csv").write_text("session,input_len,output_len\n1,1600,17\n1,2400,9\n")
    result = shipped.simulate(**LLAMA, trace=tmp_path / "t.csv", request_rate=2)
    assert result.prefix_hit_rate == pytest.approx(1616 / 4000, rel=0.01)


def test_too_few_clients_cannot_bring_the_rate(shipped):
    """A request takes 0.75 s."""
    verdicts = (shipped.simulate(**CHAT, request_rate=4, concurrency=clients).meets_limits for clients in (2, 8))
    assert list(verdicts) == [False, True]
