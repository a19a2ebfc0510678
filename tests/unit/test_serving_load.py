import pytest

LLAMA = {"model": "Llama-3.1-8B", "gpu": "h100"}
COMMAND = "estimate serving Llama-3.1-8B"


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize(
    ("concurrency", "requests", "input_len", "output_len"),
    [(1, 4, 500, 50), (4, 40, 1000, 200), (32, 160, 1000, 200), (64, 192, 4000, 100), (200, 200, 2000, 100)],
)
def test_the_closed_form_agrees_with_the_simulator(shipped, engine, concurrency, requests, input_len, output_len):
    case = {"concurrency": concurrency, "requests": requests, "input_len": input_len, "output_len": output_len}
    closed = shipped.serving(**LLAMA, **case, engine=engine)
    simulated = shipped.simulate(**LLAMA, **case, engine=engine)
    assert closed.tpot_ms == pytest.approx(simulated.tpot_ms, rel=0.1)
    # Each fits its own front end, which takes a few milliseconds.
    assert closed.ttft_ms == pytest.approx(simulated.ttft_ms, rel=0.3, abs=10)
    assert closed.output_tokens_per_s == pytest.approx(simulated.output_tokens_per_s, rel=0.12)


def test_a_short_run_weighs_its_opening_burst_more(shipped):
    def serve(requests, concurrency=128):
        return shipped.serving(**LLAMA, concurrency=concurrency, requests=requests, input_len=2000)

    assert serve(128).ttft_ms > 2 * serve(1280).ttft_ms > 2 * serve(12800).ttft_ms
    assert serve(16).output_tokens_per_s == serve(16, concurrency=16).output_tokens_per_s


def test_the_sequence_cap_covers_a_whole_pipeline(shipped):
    assert shipped.serving(**LLAMA, pp=2, max_seqs=64, concurrency=200).running_sequences == 64


def test_only_an_engine_that_reserves_queues_for_output_not_yet_written(shipped):
    def serve(engine):
        load = {**LLAMA, "engine": engine, "input_len": 1000, "output_len": 8000}
        return shipped.serving(**load, concurrency=shipped.serving(**load).max_sequences + 10)

    assert serve("trtllm").queue_ms > 5 * serve("vllm").queue_ms
    assert any("preempts" in note for note in serve("vllm").notes)


def test_a_price_gives_the_cost_of_an_hour_and_of_a_million_tokens(cli):
    result = cli(f"{COMMAND} --gpu h100 --tp 2 --concurrency 8 --gpu-price 2.5 --json").json
    assert result["cost_per_hour"] == 5
    assert result["cost_per_million_tokens"] == pytest.approx(5e6 / (3600 * result["output_tokens_per_s"]))
    ends = result["ranges"]["cost_per_million_tokens"]
    assert ends["low"] < result["cost_per_million_tokens"] < ends["high"]
    # Each of the two GPUs holds half of a token's 128 KiB.
    assert result["kv_cache_tokens"] == pytest.approx(1e9 * result["cache_pool_gb"] / 65536, rel=1e-3)


def test_lists_give_every_pairing_and_each_gpu_its_own_price(cli, shipped):
    rows = cli(f"{COMMAND} --gpu h100,h200 --gpu-price 2,3 --concurrency 1,8 --engine vllm,sglang --json").json["rows"]
    assert len({(row["gpu"], row["engine"], row["concurrency"]) for row in rows}) == len(rows) == 8
    assert {(row["gpu"], row["cost_per_hour"]) for row in rows} == {("h100", 2), ("h200", 3)}
    alone = shipped.serving("Llama-3.1-8B", gpu="h200", engine="sglang", concurrency=8)
    assert rows[-1]["tpot_ms"] == pytest.approx(alone.tpot_ms)


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        ("--gpu h100 --concurrency 1,x", "a whole number"),
        ("--gpu h100 --concurrency 0,8", "concurrency is 0"),
        ("--gpu h100 --engine vllm,sglan", "Did you mean 'sglang'"),
        ("--gpu h100,h200 --gpu-price 2", "as many prices"),
        ("--gpu h100 --gpu-price -1", "above 0"),
        ("--gpu h100 --requests 0", "requests is 0"),
        ("--gpu h100 --tp 1,2 --runs cases.csv", "with --runs"),
    ],
)
def test_a_bad_list_or_price_gets_one_line(cli, flags, fragment):
    cli(f"{COMMAND} {flags}").assert_refused(fragment)
