import pytest

from opcost import DoesNotFitError, InputError
from opcost.architectures.loading import load_architecture
from opcost.training.layout import stage_layers
from opcost.training.parameters import unrouted_parameters

BIG = {"model": "Llama-3.1-8B", "gpu": "h100", "seq_len": 2048}


@pytest.fixture
def small(sample):
    return {"model": sample / "sweep_model.json", "gpu": "h100", "precision": "amp", "compile": True}


def part_ms(estimate, name):
    return sum(part.ms for part in estimate.breakdown if part.name == name)


def test_the_sample_sweep_uncalibrated(cli, sample):
    arguments = ("estimate training", sample / "sweep_model.json", "--precision amp --json --runs")
    errors = cli(*arguments, sample / "h100_training_sweep.json").json["errors"]
    assert errors["tokens_per_s"]["mean_error_pct"] < 6
    assert errors["peak_memory_gb"]["mean_error_pct"] < 5


def test_trends_and_what_fits(shipped, small):
    speeds = [
        shipped.training(**small, seq_len=1024, micro_batch=size).tokens_per_s for size in (8, 12, 16, 24, 32, 48)
    ]
    assert speeds == sorted(speeds)
    assert shipped.training(**small, seq_len=2048, micro_batch=8).tokens_per_s < speeds[2]
    with pytest.raises(DoesNotFitError, match="does not fit in memory"):
        shipped.training(**small, seq_len=1024, micro_batch=64)


def test_totals_follow_from_the_step(shipped, small):
    run = shipped.training(**small, gpus=4, seq_len=1024, micro_batch=8, grad_accum=2, tokens=1e10)
    assert run.tokens_per_s == pytest.approx(65536 / run.step_ms * 1000)
    assert run.gpu_hours == pytest.approx(4 * 1e10 / run.tokens_per_s / 3600) == pytest.approx(96 * run.days)
    assert run.mfu == pytest.approx((6 * 501_090_560 + 12 * 26 * 1280 * 1024) * run.tokens_per_s / (4 * 989e12))
    assert sum(part.ms for part in run.breakdown) == pytest.approx(run.step_ms)
    assert sum(run.memory_gb.values()) == pytest.approx(run.peak_memory_gb)


def test_tensor_parallelism_replicates_two_norms_per_layer():
    matrices = 4096 * (6144 + 4096 + 3 * 14336)
    llama = load_architecture("Llama-3.1-8B")
    assert unrouted_parameters(llama, llama.layers[0][0], tp=8) == matrices / 8 + 2 * 4096


def test_link_speed_follows_which_gpus_share_a_node(shipped):
    within, across = (part_ms(shipped.training(**BIG, gpus=tp, tp=tp), "tensor_parallel") for tp in (8, 16))
    assert across > 1.3 * within
    # Two replicas talk over NVLink when tp is 4, and over the network when tp fills a node, with half the gradients.
    near, far = (part_ms(shipped.training(**BIG, gpus=2 * tp, tp=tp), "data_parallel") for tp in (4, 8))
    assert far > 3 * near


def test_sharding_divides_the_state(shipped):
    none, zero1, full = (
        shipped.training("Llama-3.2-3B", gpu="h100", gpus=8, sharding=name, grad_accum=2).memory_gb
        for name in ("none", "zero1", "full")
    )
    assert 8 * zero1["optimizer"] == none["optimizer"] == pytest.approx(12 * 3.2127, rel=1e-3)
    assert zero1["gradients"] == none["gradients"] == pytest.approx(8 * full["gradients"])
    assert full["weights"] < zero1["weights"] / 2


def test_recomputation_trades_time_for_memory(shipped):
    runs = [
        shipped.training(**BIG, gpus=8, sharding="full", micro_batch=4, recompute=name)
        for name in ("none", "selective", "full")
    ]
    assert runs[0].step_ms < runs[1].step_ms < runs[2].step_ms < 1.4 * runs[0].step_ms
    assert runs[0].peak_memory_gb > runs[1].peak_memory_gb > runs[2].peak_memory_gb


def test_pipeline_bubbles_and_uneven_stages(shipped):
    assert stage_layers(26, 4) == [7, 7, 6, 6]
    few, many = (shipped.training(**BIG, gpus=4, pp=4, grad_accum=count) for count in (4, 64))
    assert part_ms(few, "pipeline_bubble") == pytest.approx(part_ms(many, "pipeline_bubble"))
    assert many.tokens_per_s > 1.4 * few.tokens_per_s


def test_precisions(shipped, small):
    runs = {name: shipped.training(**small | {"precision": name}) for name in ("amp", "mixed", "pure", "fp8")}
    assert [round(run.memory_gb["optimizer"] / 0.501) for run in runs.values()] == [8, 12, 4, 12]
    with pytest.raises(InputError, match="no fp8 unit"):
        shipped.training(**small | {"precision": "fp8", "gpu": "a100"})


@pytest.mark.parametrize(
    ("model", "mfu"), [("Qwen3-30B-A3B", 0.17), ("DeepSeek-V2-Lite", 0.21), ("Qwen3.5-27B", 0.32), ("gpt2", 0.13)]
)
def test_other_layer_types_train(shipped, model, mfu):
    """No run measures these, so the figures only guard against a change that nobody meant."""
    run = shipped.training(model, gpu="b200", gpus=8, sharding="full", seq_len=1024, micro_batch=16, recompute="full")
    assert run.mfu == pytest.approx(mfu, rel=0.15)


def test_lists_print_a_sweep(cli, sample):
    flags = "--gpu h100 --precision amp --compile --micro-batch 8,64 --seq-len 1024,2048 --json"
    rows = cli("estimate training", sample / "sweep_model.json", flags).json["rows"]
    assert [(row["seq_len"], row["micro_batch"], "error" in row) for row in rows] == [
        (1024, 8, False),
        (1024, 64, True),
        (2048, 8, False),
        (2048, 64, True),
    ]


def test_full_sharding_pays_for_its_traffic(shipped):
    one_node, eight_nodes = (shipped.training(**BIG, gpus=gpus, sharding="full") for gpus in (8, 64))
    # Two gathers and a scatter of 16.06 GB, through a node's eight network cards of 50 GB/s.
    at_line_rate_ms = 3 * 16.06 * (63 / 64) / (8 * 50) * 1000
    assert part_ms(eight_nodes, "data_parallel") > at_line_rate_ms
    assert eight_nodes.step_ms > 1.3 * one_node.step_ms
