"""An explanation must add up to the number that it explains."""

import math

import pandas as pd
import pytest


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.csv").write_text("m,n,k,dtype\n300,4096,4096,bf16\n1,6144,4096,bf16\n")


def explained(cli, flags):
    return cli("explain ops rows.csv --engine vllm --json", flags).json["rows"]


@pytest.mark.usefixtures("rows")
@pytest.mark.parametrize("gpu", ["h100", "rtx_5090"])
def test_the_tables_weights_give_the_estimate(cli, tmp_path, gpu):
    cli("estimate ops rows.csv --engine vllm --out out.csv --gpu", gpu)
    estimates = pd.read_csv(tmp_path / "out.csv").predicted_ms
    for row, estimate_ms in zip(explained(cli, f"--gpu {gpu}"), estimates, strict=True):
        blended_ms = math.prod(table["carried_ms"] ** table["weight"] for table in row["tables"])
        total_weight = sum(table["weight"] for table in row["tables"])
        assert row["predicted_ms"] == pytest.approx(estimate_ms, rel=1e-3)
        assert blended_ms ** (1 / total_weight) == pytest.approx(estimate_ms, rel=0.01)
        assert ("GPU" in row["tables"][0]["differs_in"]) == (gpu != "h100")


@pytest.mark.usefixtures("rows")
def test_the_terms_give_the_base_and_the_nearest_rows_lie_on_either_side(cli):
    (row,) = explained(cli, "--gpu h100 --row 2")
    serial, compute, memory = (
        sum(ms for name, ms in row["terms_ms"].items() if name.startswith(group))
        for group in ("serial", "compute", "memory")
    )
    assert serial + max(compute, memory) <= row["base_ms"] <= serial + compute + memory
    assert row["base_ms"] * row["learned_factor"] == pytest.approx(row["predicted_ms"])
    below, above = (nearby["numbers"]["m"] for nearby in row["nearest_rows"])
    assert 256 <= below < 300 < above <= 512
    assert "between measured sizes" in row["best_measurement"]
    cli("explain ops rows.csv --gpu h100 --row 9").assert_refused("no row 9", "2 to 3")


@pytest.mark.usefixtures("rows")
def test_a_users_own_rows_are_named_and_shown(cli, tmp_path, toy_gemm, toy_gpu):
    toy_gemm.iloc[::8].to_csv(tmp_path / "mine.csv", index=False)
    cli("fit mine.csv --dtype bf16 --base default --out mine --gpu", toy_gpu)
    row = explained(cli, "--gpu toy --predictor mine")[0]
    measured = toy_gemm.iloc[::8].set_index(["m", "n", "k"]).latency
    assert row["tables"][0]["table"] == "toy gemm (your rows)"
    for nearby in row["nearest_rows"]:
        assert nearby["fitted_ms"] == pytest.approx(measured[tuple(nearby["numbers"].values())], rel=0.1)
    assert "Nearest measured rows" in cli("explain ops rows.csv --gpu toy --predictor mine").out


def test_an_estimates_kernels_are_those_of_its_breakdown(cli):
    command = "estimate step Qwen/Qwen3-30B-A3B --gpu h100_pcie --tp 2 --batch 4 --json"
    estimate = cli(command, "--explain").json
    kernels = [each for each in estimate.pop("explanation")["kernels"] if each["phase"] == "decode"]
    parts = {part["name"]: part["ms"] for part in estimate["breakdown"] if part["phase"] == "decode"}
    assert estimate == cli(command).json
    assert sum(each["share_of_range"] for each in kernels) == pytest.approx(1)
    assert next(each["ms"] for each in kernels if each["name"] == "qkv") == pytest.approx(parts["qkv"], rel=0.2)


@pytest.mark.parametrize("kind", ["serving", "training --gpus 8 --sharding full"])
def test_explain_names_what_to_measure(cli, kind):
    page = cli("estimate", kind, "Qwen/Qwen3-8B --gpu h20 --explain")
    assert page.code == 0, page.err
    assert "rows of h20" in " ".join(page.out.split())
