"""A calibration keeps its runs, so a second one adds to it or is refused. The runs are made up."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import opcost
from opcost.architectures.builtin import builtin_configs

FIXTURES = Path(__file__).parents[1] / "fixtures"
FLAGS = {"gpu": "h100", "engine": "vllm", "input_len": 900, "output_len": 100}


@pytest.fixture
def write_runs(cli, shipped):
    """Of a stack that is a fifth slower, and whose model is a file beside them."""

    def write(name, *clients, slowdown=1.2):
        Path("model.json").write_text(json.dumps(dict(builtin_configs()["Qwen/Qwen3-8B"])))
        tpots_ms = [slowdown * shipped.serving("model.json", **FLAGS, concurrency=each).tpot_ms for each in clients]
        runs = {"model": "model.json", **FLAGS, "concurrency": clients, "measured_tpot_ms": tpots_ms}
        pd.DataFrame(runs).to_csv(name, index=False)

    return write


def tpot_ms(folder):
    return opcost.load(folder).serving("Qwen3-8B", **FLAGS, concurrency=24).tpot_ms


def manifest(folder):
    return Path(folder, "manifest.json").read_bytes()


def test_runs_add_up_and_outlive_their_files(cli, write_runs):
    write_runs("all.csv", 1, 4, 16, 64)
    assert cli("calibrate all.csv --out at_once").code == 0
    write_runs("first.csv", 1, 4, 16)
    assert cli("calibrate first.csv --out grown").code == 0
    write_runs("second.csv", 64)
    Path("first.csv").unlink()
    for _ in range(2):  # a run that comes again counts once
        assert cli("calibrate second.csv --out grown --json").json["errors"][0]["runs"] == 4
    assert tpot_ms("grown") == pytest.approx(tpot_ms("at_once")) == pytest.approx(1.2 * tpot_ms(None), rel=0.03)
    Path("model.json").unlink()
    assert cli("calibrate grown --out refitted").code == 0
    assert tpot_ms("refitted") == pytest.approx(tpot_ms("grown"))


def test_nothing_replaces_a_calibration_unasked(cli, write_runs):
    write_runs("first.csv", 1, 4, 16)
    write_runs("second.csv", 64)
    write_runs("wrong.csv", 64, slowdown=3)
    assert cli("calibrate first.csv --out own").code == 0
    before = manifest("own")
    cli("calibrate second.csv --base default --out own").assert_refused("would lose the serving calibration")
    assert "above the estimate, more than stacks usually differ" in cli("calibrate wrong.csv --out own").err
    assert "already has this run, with tp 1" in cli("calibrate first.csv --tp 2 --out own").err
    assert manifest("own") == before
    assert cli("calibrate second.csv --out own --overwrite --json").json["errors"][0]["runs"] == 1


def test_a_rejected_calibration_is_written_only_by_force(cli, write_runs):
    write_runs("runs.csv", 1, 4, 16, slowdown=2.1)
    rejected = cli("calibrate runs.csv --out own --json")
    assert (rejected.code, json.loads(rejected.out)["out"], Path("own").exists()) == (2, None, False)
    assert "do not rely on it" in cli("calibrate runs.csv --out own --force").out
    assert tpot_ms("own") > 1.8 * tpot_ms(None)


def test_a_calibration_without_its_runs_is_only_a_start_for_another_folder(cli):
    shutil.copytree(FIXTURES / "export_format_1", "old")
    before = manifest("old")
    run = {"model": "Qwen3-8B", **FLAGS, "concurrency": 24, "measured_tpot_ms": 1.1 * tpot_ms("old")}
    pd.DataFrame([run]).to_csv("run.csv", index=False)
    cli("calibrate run.csv --out old").assert_refused("stored without its runs", "another --out")
    cli("calibrate old --out new").assert_refused("keeps no measured runs")
    assert cli("calibrate run.csv --base old --out new --json").json["errors"][0]["before_pct"] == pytest.approx(
        100 / 11
    )
    assert manifest("old") == before


def test_a_training_calibration_keeps_its_trainer_at_any_size(cli, shipped):
    flags = {"model": "Llama-3.2-1B", "gpu": "h100", "seq_len": 2048}
    speeds = [0.9 * shipped.training(**flags, micro_batch=size).tokens_per_s for size in (1, 2, 4)]
    pd.DataFrame({**flags, "micro_batch": [1, 2, 4], "measured_tokens_per_s": speeds}).to_csv("runs.csv", index=False)
    assert cli("calibrate runs.csv --out own").code == 0
    assert [each.training(**flags, gpus=8).inputs["loss"] for each in (shipped, opcost.load("own"))] == [
        "fused",
        "plain",
    ]


def test_a_format_3_export_keeps_runs_that_fit_again(cli):
    stored = FIXTURES / "export_format_3"
    shutil.copytree(stored, "own")
    report = cli("calibrate", stored, "--out own --json").json
    assert [(each["metric"], each["runs"]) for each in report["errors"]] == [("tpot_ms", 4), ("tokens_per_s", 3)]
    assert report["caches"][0]["logged_tokens"] == pytest.approx(67.1e9 / (26 * 2 * 2 * 256), rel=0.001)
    ((model, _),) = json.loads(manifest(stored))["sections"]["measured_configs"].items()
    for predictor in map(opcost.load, (stored, "own")):
        served = predictor.serving(model, gpu="h100", engine="sglang", input_len=500, output_len=50, concurrency=8)
        trained = predictor.training(model, gpu="h100", stack="transformers", seq_len=1024, micro_batch=4)
        assert (served.tpot_ms, trained.tokens_per_s) == pytest.approx((2.18, 40_633), rel=0.03)
