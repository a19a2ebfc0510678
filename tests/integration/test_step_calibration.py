"""`calibrate` on a deployment's own engine steps, from a table and from vLLM's log."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import opcost

LLAMA = {"model": "Llama-3.1-8B", "gpu": "h100"}
FLAGS = "--model Llama-3.1-8B --gpu h100"
LENGTHS = "--input-len 900 --output-len 200"


def step_ms(timer, step):
    prompts = [(step.prompt_tokens // (step.prompts or 1), step.cached_tokens // (step.prompts or 1))] * step.prompts
    return timer(prompts, [step.decode_kv_tokens // (step.decoding or 1)] * step.decoding)


def made_up_steps(shipped):
    """Our own times, but a fifth slower above 32 tokens of decode and a tenth faster with a prompt."""
    sizes = [(0, 0, count) for count in range(1, 129, 3)] + [(1, tokens, 8) for tokens in range(100, 4000, 150)]
    steps = pd.DataFrame(sizes, columns=["prompts", "prompt_tokens", "decoding"])
    steps = steps.assign(cached_tokens=0, decode_kv_tokens=1000 * steps.decoding)
    timer = shipped.step_timer(**LLAMA)
    factors = np.select([steps.prompts > 0, steps.decoding > 32], [0.9, 1.2], 1)
    return steps.assign(measured_step_ms=factors * [step_ms(timer, step) for step in steps.itertuples()])


def write_log(steps, unlogged_ms=0.0):
    ends = pd.Timestamp("2026-01-01 10:00") + pd.to_timedelta(steps.measured_step_ms.cumsum(), unit="ms")
    lines = (
        f"(EngineCore pid=7) INFO {end:%m-%d %H:%M:%S} [core.py:340] Iteration({number}):"
        f" {step.prompts} context requests,"
        f" {step.prompt_tokens} context tokens, {step.decoding} generation requests, {step.decoding} generation tokens,"
        f" iteration elapsed time: {step.measured_step_ms - unlogged_ms:.2f} ms\n"
        for number, (end, step) in enumerate(zip(ends, steps.itertuples(), strict=True))
    )
    Path("server.log").write_text("INFO 01-01 09:59:58 [launcher.py:46] Route: /v1/models\n" + "".join(lines))


def test_half_of_a_deployments_measured_steps_predict_the_other_half(cli, root):
    steps = pd.read_csv(root / "data/runs/steps.csv", dtype={"engine_version": str})
    steps = steps[(steps.tp == 4) & (steps.ep == 4) & (steps.attention_dp == 1)].drop(columns=["source", "assumed"])
    steps[::2].to_csv("steps.csv", index=False)
    assert cli("calibrate steps.csv --out own").code == 0
    timer = opcost.load("own").step_timer(**steps.iloc[0]["model":"ep"])
    errors = [step_ms(timer, step) / step.measured_step_ms - 1 for step in steps[1::2].itertuples()]
    assert np.median(np.abs(errors)) < 0.04


def test_the_correction_reaches_every_estimator_of_that_deployment_alone(cli, shipped):
    made_up_steps(shipped).to_csv("steps.csv", index=False)
    assert cli("calibrate steps.csv --out own", FLAGS).code == 0
    own = opcost.load("own")

    def ratio(answer):
        return answer(own) / answer(shipped)

    load = {"input_len": 100, "output_len": 1800, "concurrency": 96, "requests": 96}
    for answer, factor in (
        (lambda each: each.step_timer(**LLAMA)([], [1000] * 8), 1),
        (lambda each: each.step_timer(**LLAMA)([(2000, 0)], [1000] * 8), 0.9),
        (lambda each: each.step(**LLAMA, batch=96, input_len=1000).decode_ms, 1.2),
        (lambda each: each.serving(**LLAMA, **load).tpot_ms, 1.2),
        (lambda each: each.simulate(**LLAMA, **load).tpot_ms, 1.2),
        (lambda each: each.serving(**LLAMA, **load, tp=2).tpot_ms, 1),
        (lambda each: each.serving("Qwen3-8B", gpu="h100", **load).tpot_ms, 1),
    ):
        assert ratio(answer) == pytest.approx(factor, rel=0.03)
    before, after = (each.serving(**LLAMA, **load).ranges["tpot_ms"] for each in (shipped, own))
    assert after.high / after.low < before.high / before.low


@pytest.mark.parametrize("unlogged_ms", [0, 3])
def test_a_log_gives_whole_steps_even_where_vllm_times_only_its_wait(cli, shipped, unlogged_ms):
    true_ms = 1.1 * shipped.step_timer(**LLAMA)([], [1000] * 16)
    write_log(
        pd.DataFrame({"prompts": 0, "prompt_tokens": 0, "decoding": [16] * 700, "measured_step_ms": true_ms}),
        unlogged_ms,
    )
    assert cli("calibrate server.log --out own", FLAGS, LENGTHS).code == 0
    assert opcost.load("own").step_timer(**LLAMA)([], [1000] * 16) == pytest.approx(true_ms, rel=0.01)


def test_a_log_without_lengths_or_a_table_without_its_model_says_what_to_give(cli, shipped):
    steps = made_up_steps(shipped)
    write_log(steps)
    steps.to_csv("steps.csv", index=False)
    cli("calibrate server.log --out own", FLAGS).assert_refused("--input-len and --output-len")
    cli("calibrate steps.csv --out own --gpu h100").assert_refused("--model")
    steps.assign(measured_step_ms=steps.measured_step_ms / 1000).to_csv("steps.csv", index=False)
    cli("calibrate steps.csv --out own", FLAGS).assert_refused("unit mistake")
    assert not Path("own").exists()


def test_steps_that_come_twice_count_once_and_later_runs_keep_them_true(cli, shipped):
    steps = made_up_steps(shipped)
    steps.to_csv("steps.csv", index=False)
    for _ in range(2):
        (errors,) = cli("calibrate steps.csv --out own --json", FLAGS).json["errors"]
        assert errors["runs"] == len(steps)
    runs = pd.DataFrame({"model": "Qwen3-8B", "concurrency": [1, 8, 32], "input_len": 500, "output_len": 200})
    runs.assign(measured_tpot_ms=1.15 * shipped.runs("serving", runs, gpu="h100").tpot_ms).to_csv(
        "runs.csv", index=False
    )
    assert cli("calibrate runs.csv --gpu h100 --out own").code == 0
    timer = opcost.load("own").step_timer(**LLAMA)
    errors = [step_ms(timer, step) / step.measured_step_ms - 1 for step in steps.itertuples()]
    assert np.median(np.abs(errors)) < 0.02
