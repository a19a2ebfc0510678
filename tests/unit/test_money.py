"""A day's load, budgets, and the comparison with an API."""

import numpy as np
import pandas as pd
import pytest

import opcost

# A replica runs one request at a time, of which it gets through about six a second.
REPLICA = {"model": "Qwen3-8B", "gpu": "h100", "engine": "vllm", "tp": 1, "pp": 1, "token_budget": 8192}
REPLICA |= {"max_seqs": 1, "gpu_price": 2.0}
LENGTHS = {"input_len": 1000, "output_len": 21}
PLAN = {**REPLICA, "mode": "aggregated"}
COMMAND = "plan serving Qwen3-8B --gpu h100 --gpu-price 2 --engine vllm --tp 1 --pp 1 --max-seqs 1 --output-len 21"
CLOSED_FORM = f"{COMMAND} --mode aggregated --search closed-form --json"


@pytest.fixture(scope="module")
def replica_per_s(shipped):
    return shipped.simulate(**REPLICA, **LENGTHS, requests=200).requests_per_s


def write_day(path, rates, hours=None, header="hour,request_rate"):
    rows = zip(hours or range(24), rates, strict=True)
    path.write_text("\n".join([header, *(f"{hour},{rate}" for hour, rate in rows), ""]))
    return path


@pytest.mark.parametrize("search", ["simulate", "closed-form"])
def test_replicas_follow_the_hours_and_the_month_follows_them(shipped, tmp_path, replica_per_s, search):
    loads = [0] * 2 + [0.5] * 6 + [1.5] * 12 + [3.3] * 4
    day = write_day(tmp_path / "day.csv", [load * replica_per_s for load in loads])
    plan = shipped.plan_serving(**PLAN, **LENGTHS, daily_load=day, search=search, api_price=[1, 0, 0])
    assert [row["replicas"] for row in plan.by_hour] == [1] * 8 + [2] * 12 + [4] * 4
    assert (plan.best[0]["replicas"], plan.best[0]["cost_per_hour"]) == (4, 8)
    # 8 + 24 + 16 GPU-hours a day are two GPUs throughout.
    assert plan.cost_per_month == plan.best[0]["cost_per_month"] == pytest.approx(730 * 2 * 2)
    assert plan.cost_per_month_without_scaling == pytest.approx(730 * 8)
    assert plan.api_cost_per_hour == pytest.approx(3.3 * replica_per_s * 3600 * 0.001)
    assert plan.api_cost_per_month == pytest.approx(np.mean(loads) * replica_per_s * 3600 * 730 * 0.001)


def test_a_small_fleet_gets_more_than_its_share_where_it_queues(shipped, tmp_path, replica_per_s):
    """At the same share of its capacity, a replica alone keeps requests waiting longer than one of many does."""
    slo = {"ttft_p95_ms": 200}
    day = write_day(tmp_path / "day.csv", [0.45 * replica_per_s, 5.5 * replica_per_s], hours=[0, 12])
    plan = shipped.plan_serving(**PLAN, **LENGTHS, daily_load=day, slo=slo, max_gpus=16)
    night, peak = plan.by_hour
    assert night["request_rate"] < peak["request_rate"] / peak["replicas"]
    verdicts = [
        shipped.simulate(**REPLICA, **LENGTHS, request_rate=night["request_rate"], replicas=count, slo=slo).meets_limits
        for count in (night["replicas"] - 1, night["replicas"])
    ]
    assert verdicts == [False, True]


def test_a_trace_gives_its_own_curve(shipped, tmp_path):
    """A request takes 27 s, so a replica serves 130 an hour."""
    arrival_s = np.concatenate(
        [3600 * (hour + np.arange(count) / count) for hour, count in enumerate([60, 300, 1, 180])]
    )
    pd.DataFrame({"arrival_s": arrival_s, "input_len": 100, "output_len": 4000}).to_csv(tmp_path / "t.csv", index=False)
    plan = shipped.plan_serving(**PLAN, trace=tmp_path / "t.csv", api_price=[0, 0, 1])
    assert [row["replicas"] for row in plan.by_hour] == [1, 3, 1, 2]
    assert [3600 * row["request_rate"] for row in plan.by_hour] == pytest.approx([60, 300, 1, 180], rel=0.01)
    assert plan.cost_per_month == pytest.approx(730 * 2 * 7 / 4, rel=0.01)
    assert plan.api_cost_per_month == pytest.approx(730 * 541 / 4 * 0.004, rel=0.01)


def test_prefill_workers_scale_with_the_replicas(shipped, tmp_path):
    day = write_day(tmp_path / "day.csv", [0.1, 10], hours=[0, 12])
    plan = shipped.plan_serving(**REPLICA, **LENGTHS, daily_load=day, replicas=4, prefill_workers=2, prefill_tp=1)
    assert [(row["replicas"], row["prefill_workers"], row["cost_per_hour"]) for row in plan.by_hour] == [
        (1, 1, 4),
        (4, 2, 12),
    ]


@pytest.mark.parametrize(
    ("hours", "header"),
    [
        (range(1, 25), "Hour;Request Rate (req/s)"),
        ([f"{hour:02}:00" for hour in range(24)], "Time;RPS"),
        ([f"{hour % 12 or 12} {'AM' if hour < 12 else 'PM'}" for hour in range(24)], "hour;request_rate"),
        ([f"31/12/2026 {hour}:00:00" for hour in range(24)], "Our load\n\ntimestamp;qps"),
    ],
)
def test_a_day_can_be_written_in_several_ways(cli, tmp_path, hours, header):
    rates = [f"{1 + hour / 2}".replace(".", ",") for hour in range(24)]
    (tmp_path / "day.csv").write_text("\n".join([header, *map(";".join, zip(map(str, hours), rates, strict=True))]))
    by_hour = cli(CLOSED_FORM, "--daily-load day.csv").json["by_hour"]
    assert [(row["duration_h"], row["request_rate"]) for row in by_hour] == [(1, 1 + hour / 2) for hour in range(24)]


@pytest.mark.parametrize(
    ("hours", "rate", "flags", "cause"),
    [
        (range(8, 18), 1, "", "hour 18 has no row"),
        ([*range(5), *range(6, 24)], 1, "", "hour 5 has no row"),
        ([*range(24), 3], 1, "", "row 26, column 'hour': '3' is given twice"),
        (range(0, 86400, 3600), 1, "", "3600 hours apart"),
        (range(24), 0, "", "every request_rate is 0"),
        (range(24), -1, "", "is negative"),
        (range(24), 1, "--request-rate 5", "Give one of the two"),
    ],
)
def test_a_day_that_is_ambiguous_is_refused(cli, tmp_path, hours, rate, flags, cause):
    write_day(tmp_path / "day.csv", [rate] * len(hours), hours)
    cli(CLOSED_FORM, "--daily-load day.csv", flags).assert_refused(cause)


def test_a_daily_load_replaces_the_rate_of_a_saved_plan(cli, tmp_path):
    assert cli(CLOSED_FORM, "--request-rate 15 --save plan.yaml").json["best"][0]["replicas"] == 3
    write_day(tmp_path / "day.csv", [1, 14], hours=[0, 12])
    page = cli("plan serving --config plan.yaml --daily-load day.csv").out
    assert "A month costs $2,920 if the replicas follow the load, and $4,380 if not." in page


@pytest.mark.parametrize("search", ["simulate", "closed-form"])
@pytest.mark.parametrize("slo", [{"cost_per_hour": 3.3}, {"cost_per_month": 730 * 4.3}])
def test_a_budget_caps_the_fleet(shipped, search, slo):
    plan = shipped.plan_serving(**PLAN | {"gpu_price": 1.1}, **LENGTHS, slo=slo, search=search)
    assert [row["total_gpus"] for row in plan.best] == [3]


@pytest.mark.parametrize("search", ["simulate", "closed-form"])
def test_a_load_beyond_the_budget_is_refused_with_its_cost(shipped, replica_per_s, search):
    flags = {**PLAN, **LENGTHS, "request_rate": 2.5 * replica_per_s, "search": search}
    assert shipped.plan_serving(**flags, slo={"cost_per_hour": 6}).best[0]["total_gpus"] == 3
    with pytest.raises(opcost.DoesNotFitError, match=r"cost_per_hour=5 binds \((it|the best) is 6"):
        shipped.plan_serving(**flags, slo={"cost_per_hour": 5})
    with pytest.raises(opcost.DoesNotFitError, match=r"cost_per_million_tokens=0\.1 binds"):
        shipped.plan_serving(**flags, slo={"cost_per_million_tokens": 0.1})


def test_a_budget_that_leaves_no_room_for_more_load_says_so(shipped, replica_per_s):
    flags = {**PLAN, **LENGTHS, "request_rate": 2.85 * replica_per_s}
    assert shipped.plan_serving(**flags).best[0]["total_gpus"] == 4
    plan = shipped.plan_serving(**flags, slo={"cost_per_hour": 6})
    assert plan.best[0]["total_gpus"] == 3
    assert any("next to no room for error" in note for note in plan.notes)


def test_a_simulation_judges_a_budget_and_needs_a_price_for_it(shipped):
    flags = {**REPLICA, "requests": 5, "replicas": 2}
    verdicts = [shipped.simulate(**flags, slo={"cost_per_hour": most}).meets_limits for most in (3.9, 4)]
    assert verdicts == [False, True]
    with pytest.raises(opcost.InputError, match="gpu_price is missing"):
        shipped.simulate(**flags | {"gpu_price": None}, slo={"cost_per_hour": 4})


@pytest.mark.parametrize("command", ["plan serving --mode aggregated --tp 1 --pp 1", "simulate"])
def test_an_api_costs_its_three_prices_and_hosting_breaks_even_at_the_rent(cli, command):
    traffic = "Qwen3-8B --gpu h100 --gpu-price 2 --engine vllm --request-rate 2 --input-len 1000 --prefix-len 400"
    result = cli(command, traffic, "--output-len 100 --api-price 1,0.25,4 --json").json
    # 600 x 1 + 400 x 0.25 + 100 x 4 millionths a request.
    assert result["api_cost_per_hour"] == pytest.approx(2 * 3600 * 0.0011, rel=1e-3)
    assert result["break_even_request_rate"] == pytest.approx(2 / (3600 * 0.0011), rel=1e-3)
    assert result["cost_per_month"] == 1460
    too_cheap = f"{traffic} --output-len 100 --api-price 0.001,0,0.001"
    assert cli(command, too_cheap, "--json").json["break_even_request_rate"] is None
    assert "is cheaper at any load that this fleet can serve" in cli(command, too_cheap).out


def test_an_api_charges_for_no_output_of_an_embedding(shipped):
    result = shipped.simulate("Qwen3-Embedding-0.6B", gpu="l4", request_rate=10, input_len=100, api_price="1,1,1000")
    assert result.api_cost_per_hour == pytest.approx(10 * 3600 * 100 / 1e6)


@pytest.mark.parametrize("prices", ["1,2", "1,2,3,4", "1,-2,3", "1,nan,3", "a,b,c"])
def test_an_api_needs_three_prices(cli, prices):
    cli("simulate Qwen3-8B --gpu h100 --api-price", prices).assert_refused(f"api_price is {prices};", "three prices")
