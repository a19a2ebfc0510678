"""The GPU catalogue, users' specs, and which of them answers."""

import csv
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from opcost.errors import InputError
from opcost.features.ops import OPS
from opcost.files.gpu_specs import find_gpu
from opcost.hardware import gpus
from opcost.hardware.catalogue import builtin_gpus
from opcost.hardware.gpus import gpu_from_mapping
from opcost.hardware.platforms import CUDA, ROCM
from opcost.models.bank import OpBank
from opcost.models.catalog import Runtime
from opcost.models.export import SHIPPED, read_export

SPEC = {"name": "card", "memory_gib": 95, "mem_bw_gb_s": 4000, "bf16_tflops": 148}


def spec_file(folder, **changes):
    path = folder / "card.yaml"
    path.write_text("".join(f"{key}: {value}\n" for key, value in (SPEC | changes).items()))
    return path


def rows_of(name):
    return list(csv.DictReader(Path(gpus.__file__).with_name(name).read_text().splitlines()))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("rtx3090", "rtx_3090"),
        ("4090", "rtx_4090"),
        ("NVIDIA GeForce RTX 4090", "rtx_4090"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx_6000_ada"),
        ("Tesla T4", "t4"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA A100-PCIE-40GB", "a100_pcie_40gb"),
        ("NVIDIA GB10", "dgx_spark"),
    ],
)
def test_gpus_go_by_the_names_that_people_and_drivers_use(typed, name):
    assert find_gpu(typed).name == name


def test_every_row_keeps_its_names_and_has_a_source():
    for row in rows_of("gpus.csv"):
        assert {find_gpu(label).name for label in [row["name"], *row["aliases"].split("|")] if label} == {row["name"]}
        assert row["notes"]
    assert all(gpu.vendor and gpu.power_w and gpu.memory_type for gpu in builtin_gpus())


def test_memory_is_what_cuda_reports():
    assert [find_gpu(name).memory_gib for name in ("l4", "a100", "l40s")] == [22.03, 79.25, 44.5]


def test_the_h100_nvl_has_the_larger_l2_of_the_h200():
    assert [find_gpu(name).l2_mb for name in ("h100_sxm", "h100_nvl", "h200")] == [50, 60, 60]


def test_another_model_number_is_never_suggested():
    with pytest.raises(InputError) as caught:
        find_gpu("mi250x")
    assert "Did you mean" not in str(caught.value)
    with pytest.raises(InputError, match="Did you mean 'h100_sxm'"):
        find_gpu("h100_smx")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mem_bw_gb_s": 4.0}, "not TB/s: 4 TB/s is 4000"),
        ({"mem_bw_gb_s": 4e6}, "Use GB/s"),
        ({"bf16_tflops": 0.148}, "one PFLOP/s is 1000"),
        ({"bf16_tflops": 148_000}, "Use TFLOP/s"),
        ({"fp8_tflops": 0.296}, "fp8_tflops is far below"),
        ({"memory_gib": 97285}, "Use GiB"),
        ({"l2_mb": 61440}, "Use MiB"),
        ({"memory_type": "gdr6"}, "Did you mean 'gddr6'"),
        ({"inline_ecc": "perhaps"}, "true or false"),
    ],
)
def test_a_slipped_unit_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        find_gpu(spec_file(tmp_path, **changes))


def test_a_spec_needs_no_vendor_and_may_write_its_generation_with_a_dot(tmp_path):
    ada = find_gpu(spec_file(tmp_path, sm_version=8.9))
    assert (ada.sm_version, ada.vendor) == (89, "nvidia")
    assert find_gpu(spec_file(tmp_path, name="my_mi250x")).platform is ROCM
    assert find_gpu(spec_file(tmp_path)).platform is CUDA
    assert find_gpu(spec_file(tmp_path, vendor="NVIDIA Corp.")).platform is CUDA


def test_the_catalogue_corrects_its_own_stored_figures_but_not_a_users(root):
    outdated = gpu_from_mapping(asdict(replace(find_gpu("l4"), memory_gib=24)), "stored")
    first_release = read_export(root / "tests/fixtures/export_format_1").gpus["h100_sxm"]
    own = replace(first_release, gpus_per_node=2, builtin=False)
    assert find_gpu("l4", [outdated]).memory_gib == 22.03
    assert first_release.builtin and find_gpu("h100", [first_release]) == find_gpu("h100")
    assert find_gpu("NVIDIA H100", [own]) == own


@pytest.mark.parametrize(("sm_version", "token_budget"), [(80, 2048), (90, 8192)])
def test_a_gpus_name_changes_no_answer(shipped, tmp_path, sm_version, token_budget):
    answers = set()
    for name in ("a100_lab", "lab_a100", "dgx_spark_2", "mi300_lab"):
        spec = spec_file(tmp_path, name=name, memory_gib=80, sm_version=sm_version).rename(tmp_path / f"{name}.yaml")
        estimate = shipped.serving("Qwen3-8B", gpu=spec, concurrency=8)
        answers.add((estimate.inputs["token_budget"], estimate.ranges["tpot_ms"]))
    assert [budget for budget, _ in answers] == [token_budget]


def test_a_corrected_data_sheet_leaves_measured_times_alone():
    export, today = read_export(SHIPPED), find_gpu("h100")
    fitted_with = replace(today, mem_bw_gb_s=3700)
    bank = OpBank(replace(export, gpus={**export.gpus, today.name: fitted_with}))
    shape = {
        "gemm_dtype": "bf16",
        "launch": "graph",
        "m": np.ones(1),
        "n": np.full(1, 16384.0),
        "k": np.full(1, 8192.0),
    }
    runtime = Runtime(today, "vllm")
    entry = bank.lanes(OPS["gemm"], runtime, shape)[0].entries[0]
    assert bank.predict(OPS["gemm"], runtime, shape).ms == bank.model(entry).predict(shape).ms
