"""What the calibrations in stored exports mean. Estimates may be corrected; these numbers keep their effect."""

import copy
from pathlib import Path

import pandas as pd
import pytest

import opcost
from opcost.context import Context
from opcost.doubt import log_range
from opcost.models.export import read_export
from opcost.serving.step.costs import engine_profile
from opcost.spec.cases import ServingCase, TrainingCase
from opcost.training.costs import training_costs

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "export_format_1"
FORMAT_4 = FORMAT_1.with_name("export_format_4")
SERVING_COSTS = {
    "step_host_ms": 0.6244,
    "sequence_host_ms": 0.002977,
    "small_kernel_ms": 0.003197,
    "eager_launch_ms": 0.02499,
    "prefill_scale": 0.9031,
    "decode_scale": 0.9766,
    "polling_steps": 1.005,
    "wave_share": 0.2199,
    "wave_persistence": 0.1743,
    "clumping": 0.5278,
}
TRAINING_COSTS = {
    "time_scale": 0.9657995,
    "attention_scale": 1.0085070,
    "optimizer_scale": 0.7750872,
    "launch_scale": 0.9698054,
    "state_memory_scale": 0.9807026,
    "activation_memory_scale": 1.0183503,
    "time_width": 0.0597,
    "memory_width": 0.0809,
}


@pytest.fixture(scope="module")
def stored():
    return read_export(FORMAT_1)


def serve(export, **changed_costs):
    calibrations = copy.deepcopy(export.sections["serving_calibrations"])
    calibrations["h100_sxm/vllm"]["costs"].update(changed_costs)
    predictor = opcost.Predictor(Context(export.with_sections(serving_calibrations=calibrations)))
    return predictor.serving("Qwen3-8B", gpu="h100", input_len=4096)


def train(export, **changed_costs):
    calibrations = copy.deepcopy(export.sections["training_stack_calibrations"])
    calibrations["h100_sxm"].update(changed_costs)
    predictor = opcost.Predictor(Context(export.with_sections(training_stack_calibrations=calibrations)))
    return predictor.training("Qwen3-0.6B", gpu="h100")


def part_ms(estimate, name):
    return sum(part.ms for part in estimate.breakdown if part.name == name)


def test_the_stored_values_are_the_ones_in_use(stored):
    context = Context(stored)
    profile = engine_profile(stored, context.placement(ServingCase(model="Qwen3-8B", gpu="h100")).runtime)
    assert {name: getattr(profile.costs, name) for name in SERVING_COSTS} == SERVING_COSTS
    step = log_range(profile.widths["step"], {"any": 1, "experts": 1})
    assert (*step, *log_range(profile.widths["ttft"], {"any": 1}, step)) == pytest.approx((0.3302, 0.3302, 1, 1))
    costs = training_costs(stored.sections, context.gpu("h100"), TrainingCase(model="Qwen3-8B", gpu="h100"))
    assert {name: getattr(costs, name) for name in TRAINING_COSTS} == pytest.approx(TRAINING_COSTS)


def test_stored_serving_costs_reach_the_estimate(stored):
    calibrated = serve(stored)
    assert calibrated.tpot_ms - serve(stored, step_host_ms=0).tpot_ms == pytest.approx(0.6244, rel=0.02)
    assert calibrated.ttft_ms - serve(stored, request_ms=0).ttft_ms == pytest.approx(10, rel=0.02)
    for scale, part in (("decode_scale", "decode_attention"), ("prefill_scale", "prefill_attention")):
        ratio = part_ms(calibrated, part) / part_ms(serve(stored, **{scale: 1}), part)
        assert ratio == pytest.approx(SERVING_COSTS[scale], rel=0.005)


def test_stored_training_scales_reach_the_estimate(stored):
    calibrated = train(stored)
    assert calibrated.step_ms / train(stored, time_scale=1).step_ms == pytest.approx(0.9657995)
    plain = train(stored, optimizer_scale=1, state_memory_scale=1, activation_memory_scale=1)
    assert part_ms(calibrated, "optimizer") / part_ms(plain, "optimizer") == pytest.approx(0.7750872)
    assert calibrated.memory_gb["weights"] / plain.memory_gb["weights"] == pytest.approx(0.9807026)
    assert calibrated.memory_gb["activations"] / plain.memory_gb["activations"] == pytest.approx(1.0183503)
    assert calibrated.ranges["peak_memory_gb"].high / calibrated.peak_memory_gb == pytest.approx(1.08426, rel=1e-4)


def test_format_4_keeps_its_widths_and_its_slow_geometry():
    export = read_export(FORMAT_4)
    runtime = Context(export).placement(ServingCase(model="Qwen3-8B", gpu="h100")).runtime
    profile = engine_profile(export, runtime)
    assert profile.costs.step_host_ms == 0.5
    assert log_range(profile.widths["step"], {"any": 1, "experts": 1}) == pytest.approx((0.1**0.5, 0.2**0.5))
    experts = {"hidden_size": 2048, "inter_size": 2048, "topk": 2, "num_experts": 8, "moe_tp_size": 1, "moe_ep_size": 1}
    rows = pd.DataFrame([experts | {"num_tokens": 64, "moe_dtype": "bf16", "distribution": "balanced"}])
    answer = opcost.load(FORMAT_4).ops(rows, op="moe", gpu="h100", engine="trtllm")
    assert answer.predicted_ms[0] == pytest.approx(0.232, rel=0.01)


def test_format_4_keeps_its_step_correction_and_the_steps_behind_it(cli):
    export = read_export(FORMAT_4)
    plain = opcost.Predictor(Context(export.with_sections(step_calibrations={}))).step_timer("Qwen3-8B", gpu="h100")
    corrected = opcost.load(FORMAT_4).step_timer("Qwen3-8B", gpu="h100")
    factors = [corrected([], [1000] * count) / plain([], [1000] * count) for count in (12, 116)]
    assert factors == pytest.approx([1, 1.195], abs=0.001)
    (errors,) = cli("calibrate", FORMAT_4, "--out own --json --force").json["errors"]
    assert (errors["metric"], errors["runs"]) == ("step_ms", 16)
