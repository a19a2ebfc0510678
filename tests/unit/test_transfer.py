"""GPUs with no table of their own."""

from dataclasses import replace

import numpy as np
import pytest

from opcost.features.ops import OPS
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import TableDefaults, label_groups, read_op_table
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime
from opcost.models.export import SHIPPED, read_export
from opcost.models.ranges import Basis
from opcost.models.transfer import traits_of
from opcost.models.transfer_fitting import leaving_out

GEMM = OPS["gemm"]


@pytest.fixture(scope="module")
def bank():
    return OpBank(read_export(SHIPPED))


def gemm(bank, gpu, m, n=8192, k=8192):
    numbers = {"m": m, "n": n, "k": k}
    shape = {"gemm_dtype": "bf16", "launch": "graph", **{name: np.array([float(x)]) for name, x in numbers.items()}}
    return bank.predict(GEMM, Runtime(find_gpu(gpu), "vllm"), shape)


@pytest.mark.parametrize(("gpu", "file"), [("rtx_4090", "rtx_4090_vllm_gemm.csv"), ("h20", "h20_gemm.csv")])
def test_a_gpu_that_is_left_out_entirely_is_predicted_from_the_others(bank, root, gpu, file):
    rows = read_op_table(root / "data" / "contributed" / file, TableDefaults()).parts[0].rows
    ((_, shape),) = label_groups(GEMM, rows)
    others = leaving_out(bank.export, "gemm", gpu)
    answer = OpBank(others).predict(GEMM, Runtime(find_gpu(gpu), rows.engine.iloc[0]), shape)
    ratio = answer.ms / rows.latency_ms.to_numpy()
    assert gpu not in {entry.gpu for entry in others.entries}
    assert others.sections["transfer"]["gemm"] != bank.export.sections["transfer"]["gemm"]
    assert set(answer.basis) == {Basis.TRANSFERRED}
    assert np.abs(ratio - 1).mean() < 0.2
    assert (np.abs(np.log(ratio)) < answer.log_width).mean() > 0.8


def test_power_demand_by_hand():
    # The L40S: sqrt(362.1 TFLOP/s x 142 SMs x 2.52 GHz) / 350 W, against a usual 0.7.
    assert traits_of(find_gpu("l40s")).power_demand == pytest.approx(np.log(1.0285 / 0.7), abs=1e-3)
    assert traits_of(replace(find_gpu("l40s"), power_w=0)).power_demand == 0


def test_a_power_limit_slows_arithmetic_and_not_streaming(bank):
    roomy = replace(find_gpu("h100"), name="roomy")
    capped = replace(roomy, power_w=350)
    assert gemm(bank, capped, 8192).ms > 1.3 * gemm(bank, roomy, 8192).ms
    assert gemm(bank, capped, 1).ms < 1.1 * gemm(bank, roomy, 1).ms


def test_a_renamed_gpu_gets_its_twins_times(bank):
    twin = replace(find_gpu("l40s"), name="twin")
    assert gemm(bank, twin, 256).ms == pytest.approx(gemm(bank, "l40s", 256).ms, rel=0.05)


def test_a_few_measured_shapes_answer_for_themselves_and_donors_for_distant_ones(bank):
    measured = gemm(bank, "rtx_4090", 1, 4096, 14336)
    assert (measured.basis, measured.ms) == (Basis.MEASURED, pytest.approx(0.126766, rel=0.03))
    assert gemm(bank, "rtx_4090", 1, 128, 512).basis == Basis.TRANSFERRED


def test_another_vendor_gets_a_wide_range_and_a_note(bank, shipped):
    assert gemm(bank, "mi300x", 256).log_width > np.log(1.8) > gemm(bank, "h100_nvl", 256).log_width
    notes = shipped.step("Qwen/Qwen3-8B", gpu="mi300x").notes
    assert sum("another vendor's GPUs" in note for note in notes) == 1
