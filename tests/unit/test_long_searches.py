"""A search's curve, its cores, its progress and its end by Ctrl-C."""

import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest

PLAN = {"model": "Qwen3-8B", "gpu": ["h100", "l40s"], "engine": "vllm", "max_gpus": 4, "top": 2}
# These stand for a search that takes minutes: it forks at once, and reports at every step.
IMPATIENT = (
    "import sys, opcost.parallel, opcost.progress; from opcost.cli.main import main;"
    "opcost.parallel._SERIAL_S = opcost.progress._SECONDS_BETWEEN_LINES = 0; main(sys.argv[1:])"
)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="searches fork only on Linux")


def start(arguments, **options):
    command = [sys.executable, "-c", IMPATIENT, "plan", "serving", *arguments.split(), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("flags", [{}, {"gpu_price": [2.5, 1]}, {"request_rate": 8, "gpu_price": [2.5, 1]}])
def test_a_plan_has_a_falling_line_for_each_gpu_kind_and_mode(shipped, flags):
    curves = pd.DataFrame(shipped.plan_serving(**PLAN, **flags).throughput_curves)
    lines = curves.groupby(["gpu", "mode"])
    assert set(lines.groups) == {
        (gpu, mode) for gpu in ("h100_sxm", "l40s") for mode in ("aggregated", "disaggregated")
    }
    for _, line in lines:
        assert len(line) >= 2
        assert line.tokens_per_s_per_user.is_monotonic_decreasing
        assert line.tokens_per_s_per_gpu.is_monotonic_increasing
    assert list(curves.tokens_per_s_per_user) == pytest.approx(list(1000 / curves.tpot_ms))
    assert list(curves.tokens_per_s_per_gpu * curves.total_gpus) == pytest.approx(list(curves.output_tokens_per_s))


def test_a_line_keeps_its_points_where_the_other_mode_is_better(shipped):
    def speeds(plan, mode):
        return [row["tokens_per_s_per_user"] for row in plan.throughput_curves if row["mode"] == mode]

    both = shipped.plan_serving(**PLAN)
    for mode in ("aggregated", "disaggregated"):
        assert speeds(both, mode) == pytest.approx(speeds(shipped.plan_serving(**PLAN, mode=mode), mode))


def test_a_point_of_a_simulated_curve_is_what_simulate_gives(shipped):
    curves = shipped.plan_serving(**PLAN | {"gpu": "h100"}, request_rate=20, mode="aggregated").throughput_curves
    for row in curves:
        flags = {name: row[name] for name in ("model", "gpu", "tp", "pp", "replicas", "token_budget", "max_seqs")}
        run = shipped.simulate(**flags, request_rate=row["requests_per_s"])
        assert not run.saturated
        assert (run.tpot_ms, run.tokens_per_s_per_gpu) == pytest.approx(
            (row["tpot_ms"], row["tokens_per_s_per_gpu"]), rel=0.15
        )


@pytest.mark.parametrize("command", ["plan serving Qwen3-8B --max-gpus 2", "simulate Qwen3-8B --request-rate 2,8"])
def test_reports_draw_the_curve(cli, tmp_path, command):
    assert cli(command, "--gpu h100 --report page.html").code == 0
    assert 'aria-label="Throughput against speed per user"' in (tmp_path / "page.html").read_text()


@on_linux
@pytest.mark.parametrize("traffic", ["", "--request-rate 12 --input-len-std 300 --slo tpot_p95_ms=25"])
def test_one_core_and_all_give_the_same_plan(traffic):
    arguments = f"Qwen3-8B --gpu h100,l40s --engine vllm,sglang --max-gpus 4 --top 3 {traffic}"
    one_core = {min(os.sched_getaffinity(0))}
    searches = [start(arguments), start(arguments, preexec_fn=lambda: os.sched_setaffinity(0, one_core))]
    on_all, on_one = (json.loads(each.communicate()[0]) for each in searches)
    assert on_all == on_one


@on_linux
@pytest.mark.parametrize("traffic", ["", "--request-rate 100 --slo tpot_p95_ms=20"])
def test_ctrl_c_prints_the_best_so_far(traffic):
    search = start(f"Qwen3-32B --gpu h100,h200,b200,a100 --max-gpus 64 {traffic}", start_new_session=True)
    line = next(line for line in search.stderr if "best so far" in line)
    os.killpg(search.pid, signal.SIGINT)  # as a terminal does
    output, errors = search.communicate()
    plan = json.loads(output)
    assert " left; best so far: " in line
    assert (search.returncode, "Traceback" in errors) == (130, False)
    assert "interrupted" in plan["notes"][0]
    assert plan["best"][0]["meets_limits"]
    assert plan["commands"]
