"""Calibration on arrival rates and start-up logs, and the cases in which it must not be trusted."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import opcost
from opcost.context import Context, open_context
from opcost.models.export import read_export
from opcost.pipeline.runs.calibrate import calibrate
from opcost.pipeline.runs.calibration_runs import read_measured_runs
from opcost.serving.simulate.run import simulate
from opcost.serving.step.costs import engine_profile
from opcost.spec.cases import SimulationCase

FIXTURES = Path(__file__).parents[1] / "fixtures"
FLAGS = {"model": "Qwen3-8B", "gpu": "h100", "engine": "vllm"}
LENGTHS = {"input_len": 900, "output_len": 100}


@pytest.fixture(scope="module")
def context():
    return open_context()


def write_result(path, ttft_ms, tpot_ms, **changes):
    totals = {"completed": 100, "total_input_tokens": 90_000, "total_output_tokens": 10_000, "duration": 50}
    latencies = {"mean_ttft_ms": ttft_ms, "mean_tpot_ms": tpot_ms}
    path.write_text(json.dumps({"request_rate": "inf", **totals, **latencies, **changes}))


def calibrated(context, folder, flags=FLAGS):
    return calibrate(context, read_measured_runs([folder], flags))


def test_three_rates_teach_both_estimators_a_slower_stack(context, tmp_path):
    runtime = context.placement(SimulationCase(**FLAGS)).runtime
    costs = engine_profile(context.export, runtime).costs
    slower = replace(costs, step_host_ms=costs.step_host_ms + 1, prefill_scale=1.2 * costs.prefill_scale)

    engines = context.export.sections["engines"]
    slow = Context(context.export.with_sections(engines={"vllm": engines["vllm"] | {"costs": asdict(slower)}}))

    def at(**load):
        return SimulationCase(**FLAGS, **LENGTHS, requests=100, **load)

    for rate in (2, 10, 20):
        truth = simulate(slow, at(request_rate=rate))
        write_result(tmp_path / f"{rate}.json", truth.ttft_ms, truth.tpot_ms, request_rate=rate)
    calibration = calibrated(context, tmp_path)
    assert calibration.doubts == []
    own = Context(calibration.export)
    truth_ms = simulate(slow, at(request_rate=15)).tpot_ms
    assert simulate(context, at(request_rate=15)).tpot_ms < 0.9 * truth_ms
    assert simulate(own, at(request_rate=15)).tpot_ms == pytest.approx(truth_ms, rel=0.03)
    closed_form = opcost.Predictor(own).serving(**FLAGS, **LENGTHS)
    assert closed_form.tpot_ms == pytest.approx(simulate(slow, at(concurrency=1)).tpot_ms, rel=0.03)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_start_up_log_sets_the_cache_of_both_estimators(context, tmp_path, engine):
    shutil.copy(FIXTURES / "results" / f"{engine}_startup.log", tmp_path)
    own = opcost.Predictor(Context(calibrated(context, tmp_path, {"gpu": "h100"}).export))
    logged = FLAGS | {"engine": engine, "tp": 2, "memory_fraction": 0.85}
    logged |= {"engine_version": "0.19.0"} if engine == "vllm" else {}
    assert own.serving(**logged).kv_cache_tokens == pytest.approx(750_000, abs=64)
    assert own.simulate(**logged, requests=1).kv_cache_tokens == pytest.approx(750_000, abs=64)
    assert own.serving(**logged, kv_cache="fp8").kv_cache_tokens == pytest.approx(1_500_000, abs=128)
    elsewhere = logged | {"tp": 4}
    assert own.serving(**elsewhere) == opcost.Predictor(context).serving(**elsewhere)


def test_a_stack_three_times_slower_is_fitted_all_the_way(context, shipped, tmp_path):
    for clients in (2, 8, 32, 64):
        estimate = shipped.serving(**FLAGS, **LENGTHS, concurrency=clients, requests=100)
        write_result(tmp_path / f"{clients}.json", 3 * estimate.ttft_ms, 3 * estimate.tpot_ms, max_concurrency=clients)
    tpot, _ = calibrated(context, tmp_path).outcomes
    assert (tpot.before_pct, tpot.after_pct < 8) == (pytest.approx(200 / 3), True)


def test_a_closed_loop_with_a_shared_prefix_or_disaggregated_is_simulated(tmp_path):
    write_result(tmp_path / "run.json", 50, 9, max_concurrency=4)
    for more, simulated in (({}, False), ({"prefix_len": 800}, True), ({"prefill_workers": 1}, True)):
        (run,) = read_measured_runs([tmp_path], FLAGS | more)["serving"]
        assert isinstance(run.case, SimulationCase) == simulated


def test_a_log_of_another_gpu_is_doubted_or_refused(context, tmp_path):
    shutil.copy(FIXTURES / "results" / "vllm_startup.log", tmp_path)
    (doubt,) = calibrated(context, tmp_path, {"gpu": "h200"}).doubts
    assert "GB a GPU from the estimate" in doubt
    with pytest.raises(opcost.InputError, match="cannot fit beside the weights"):
        calibrated(context, tmp_path, {"gpu": "l40s"})


def test_a_folder_counts_each_run_once_and_takes_its_settings_from_the_log(tmp_path):
    for name in ("aiperf_0_2.json", "aiperf.csv", "vllm_startup.log"):
        shutil.copy(FIXTURES / "results" / name, tmp_path)
    (tmp_path / "inputs.json").write_text('{"data": []}')
    (tmp_path / "client.log").write_text("done\n")
    (run,) = read_measured_runs([tmp_path], {"gpu": "h100"})["serving"]
    assert (run.case.engine, run.case.tp, run.case.concurrency, run.measured) == ("vllm", 2, 8, (12.25, 120.5))


@pytest.mark.parametrize(
    ("factors", "doubt"),
    [
        ([0.7], "a factor of 1.4 below the estimate"),
        ([0.4, 0.4, 0.4], "more than stacks usually differ"),
        ([1.15, 0.85, 1.15], "the error of tpot_ms grows"),
    ],
)
def test_an_absurd_start_or_a_growing_error_is_not_recommended(cli, factors, doubt):
    base = FIXTURES / "export_format_1"
    for clients, factor in zip((2, 4, 8), factors, strict=False):
        estimate = opcost.load(base).serving(**FLAGS, **LENGTHS, concurrency=clients, requests=100)
        write_result(Path(f"{clients}.json"), estimate.ttft_ms, factor * estimate.tpot_ms, max_concurrency=clients)
    result = cli("calibrate . --model Qwen3-8B --gpu h100 --engine vllm --out own --base", base)
    assert doubt in result.err
    assert (result.code, Path("own").exists()) == (2, False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"spec_decode_acceptance_length": 2.5}, "speculative decoding"),
        ({"failed": 900}, "90% of the requests failed"),
        ({"num_prompts": 1000}, "90% of the requests failed"),
    ],
)
def test_speculation_and_failures_are_kept_out(cli, changes, cause):
    write_result(Path("odd.json"), 50, 4, **changes)
    cli("calibrate odd.json --model Qwen3-8B --gpu h100 --engine vllm --out own").assert_refused(cause)
    write_result(Path("sound.json"), 50, 9)
    assert [run.measured for run in read_measured_runs([Path()], FLAGS)["serving"]] == [(9, 50)]


def test_calibrating_into_a_fit_loses_nothing_unless_asked(cli):
    shutil.copytree(FIXTURES / "export_format_1", "mine")
    tables = len(read_export(Path("mine")).entries)
    write_result(Path("run.json"), 50, 7, max_concurrency=4)
    command = "calibrate run.json --model Qwen3-8B --gpu h100 --engine sglang --out mine --force"
    cli(command, "--base default").assert_refused("would lose", "--base mine", "--overwrite")
    assert cli(command).code == 0
    kept = read_export(Path("mine"))
    assert (len(kept.entries), "training_stack_calibrations" in kept.sections) == (tables, True)
    assert cli(command, "--overwrite").code == 0
    assert "training_stack_calibrations" not in read_export(Path("mine")).sections


def test_saturated_runs_narrow_a_batch_plans_range(cli, shipped):
    deployment = {"model": "Qwen3-8B", "gpu": "h100", "engine": "vllm", "max_seqs": 32, "token_budget": 8192}
    runs = [{**deployment, "input_len": length, "output_len": 50, "requests": 200} for length in (500, 1000, 2000)]
    for run in runs:
        result = shipped.simulate(**run)
        run |= {
            "request_rate": "inf",
            "measured_tpot_ms": 1.1 * result.tpot_ms,
            "measured_ttft_ms": 1.1 * result.ttft_ms,
        }
    Path("runs.jsonl").write_text("".join(f"{json.dumps(run)}\n" for run in runs))
    assert cli("calibrate runs.jsonl --out own --json").json["recommended"]
    before, after = (
        predictor.plan_batch(**deployment, output_len=50, tp=1, pp=1, requests=1e6).best[0]
        for predictor in (shipped, opcost.load("own"))
    )
    assert after["hours"] == pytest.approx(1.1 * before["hours"], rel=0.03)
    assert after["hours_high"] / after["hours"] < 0.85 * before["hours_high"] / before["hours"]
