from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

from opcost.pipeline.runs.scoring import run_errors
from opcost.serving.step.time import StepLoad

METRICS = ("tpot_ms", "ttft_ms")


def measured_runs(name):
    return pd.read_csv(files("opcost.runs") / f"{name}.csv", dtype={"engine_version": str})


def errors_on(predictor, runs):
    cases = runs.drop(columns=runs.filter(regex="^(measured_|source|source_)").columns)
    answers = predictor.runs("serving", cases).join(runs.filter(like="measured_"))
    return run_errors(answers, METRICS)


def test_the_public_runs_are_predicted_in_sample(shipped):
    runs = measured_runs("serving")
    errors = errors_on(shipped, runs[runs.gpu.isin(["h200_sxm", "b200_sxm"]) & (runs.tp == 4)])
    assert errors["tpot_median_pct"] < 9
    assert errors["tpot_mean_pct"] < 14
    assert errors["ttft_median_pct"] < 27
    assert errors["tpot_in_range_pct"] > 85


def test_other_sources_runs_are_predicted_in_sample(shipped):
    errors = errors_on(shipped, measured_runs("serving_other_labs"))
    assert errors["tpot_mean_pct"] < 9
    assert errors["ttft_median_pct"] < 20


def test_a_layer_reduces_after_attention_and_after_its_mlp(shipped):
    step = shipped.step("Llama-3.1-8B", gpu="h100", tp=2, batch=8)
    reduces_ms = sum(part.ms for part in step.breakdown if (part.phase, part.name) == ("decode", "all_reduce"))
    row = pd.DataFrame({"num_gpus": [2], "message_size": [8 * 4096]})
    one_ms = shipped.ops(row, gpu="h100", engine="vllm", op="all_reduce").predicted_ms[0]
    # The engine's fitted scale on collectives is far closer to 1 than to a half or two.
    assert reduces_ms / one_ms == pytest.approx(2 * 32, rel=0.3)


def test_a_decode_batch_is_padded_to_the_next_cuda_graph(shipped):
    sequences = np.array([1.0, 2, 3, 5, 8, 9, 17, 250, 513])
    assert StepLoad(decoding=sequences, context_len=sequences).tokens.tolist() == [1, 2, 4, 8, 8, 16, 24, 256, 513]

    def experts_ms(batch):
        step = shipped.step("Qwen3-30B-A3B", gpu="h100", batch=batch, input_len=64)
        return sum(part.ms for part in step.breakdown if (part.phase, part.name) == ("decode", "experts"))

    assert experts_ms(8) < experts_ms(9) == experts_ms(16)
