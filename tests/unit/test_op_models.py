from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_score

from opcost.features.ops import OPS
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import TableDefaults, read_op_table
from opcost.files.op_tables.tables import QualityReport, build_tables, measured_parts
from opcost.models import tree_fitting
from opcost.models.estimators import ESTIMATORS
from opcost.models.grid import filling_knots
from opcost.models.splits import hidden_rows
from opcost.models.training import Recipe, fit_with_ranges, train_table
from opcost.pipeline.ops.table_fits import score_rows, score_split

LANES = st.sampled_from([("h100", "vllm"), ("b200", "sglang"), ("h200", "trtllm"), ("l40s", "vllm"), ("l4", "sglang")])
DECODE = {"num_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "kv_cache_dtype": "fp8"}


def score_on_all_rows(table, split, model="boosted"):
    return score_split(table, Recipe(name=model), split, max_rows=10**6, with_ranges=model == "boosted")


def log_uniform(highest):
    return st.floats(0, np.log(highest)).map(lambda exponent: int(np.exp(exponent)))


def load_table(path):
    report = QualityReport()
    (table,) = build_tables(measured_parts(read_op_table(path, TableDefaults()), report), report)
    return table


@pytest.mark.parametrize(
    ("file", "limit_pct"),
    [
        ("h100_trtllm_compute_scale", 3.5),
        ("h200_trtllm_generation_attention", 4),
        ("h100_vllm_context_attention", 2.5),
        ("a100_trtllm_mla_context", 4),
    ],
)
def test_error_and_ranges_on_hidden_shapes(sample, file, limit_pct):
    score = score_on_all_rows(load_table(sample / f"{file}.csv"), "random")
    assert score["mean_error_pct"] <= limit_pct
    assert 82 <= score["in_range_pct"] <= 97


def test_the_base_extrapolates_where_trees_alone_cannot(sample):
    table = load_table(sample / "a100_trtllm_mla_context.csv")
    boosted = score_on_all_rows(table, "beyond")
    plain = score_on_all_rows(table, "beyond", "lightgbm")
    assert boosted["mean_error_pct"] < plain["mean_error_pct"] / 4
    assert boosted["in_range_pct"] >= 80


def test_no_shape_straddles_a_split(sample):
    table = load_table(sample / "a100_trtllm_mla_context.csv")
    hidden = hidden_rows(table.op, table.rows, "random", seed=1)
    shapes = table.rows[list(table.op.numbers)].apply(tuple, axis=1)
    assert not set(shapes[hidden]) & set(shapes[~hidden])
    assert hidden.mean() == pytest.approx(0.2, abs=0.01)


def test_the_shapes_split_hides_whole_geometries(sample):
    table = load_table(sample / "a100_trtllm_mla_context.csv")
    hidden = hidden_rows(table.op, table.rows, "shapes", seed=1)
    hidden_heads = set(table.rows.num_heads[hidden])
    assert (table.rows.num_heads.nunique(), len(hidden_heads)) == (8, 2)
    assert not hidden_heads & set(table.rows.num_heads[~hidden])


def test_the_other_splits_hide_grid_lines_and_the_largest_sizes(toy_gemm):
    def hidden_sizes(split):
        return sorted(set(toy_gemm.m[hidden_rows(OPS["gemm"], toy_gemm, split, seed=0)]))

    assert hidden_sizes("offgrid") == [2, 16, 128, 1024]
    assert hidden_sizes("beyond") == [4096, 8192]


@pytest.mark.parametrize(
    ("knots", "filled"),
    [
        ([1, 2, 4, 8, 16], []),
        ([1, 4, 8, 64], [2, 16, 32]),
        ([256, 512, 1536, 2048, 3072], [384, 768, 1024]),
        ([100, 1000, 7000], []),
    ],
)
def test_gaps_are_filled_only_with_the_series_that_a_table_has(knots, filled):
    assert filling_knots(np.array(knots, dtype=float)).tolist() == filled


def test_a_missing_length_is_learned_from_other_batches_of_the_same_work(sample):
    table = load_table(sample / "a100_trtllm_mla_context.csv")
    hidden = table.rows.isl.isin([64, 512])
    estimator = Recipe().fit(table, table.rows[~hidden])

    def error():
        return np.abs(estimator.predict(table.rows[hidden]) / table.rows.latency_ms[hidden] - 1).mean()

    filled = error()
    estimator.model_ = replace(estimator.model_, filling_knots=np.zeros(0))
    assert filled < 0.9 * error()


def test_ranges_hold_for_an_unmeasured_gpu_count(sample):
    table = load_table(sample / "h100_vllm_all_reduce.csv")
    inside_pct = []
    for gpus in (2, 4, 8):
        hidden = table.rows.num_gpus == gpus
        model = fit_with_ranges(replace(table, rows=table.rows[~hidden]), Recipe()).model
        inside_pct.append(score_rows(table, table.rows[hidden], model.predict)["in_range_pct"])
    assert np.mean(inside_pct) >= 85


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_follow_scikit_learn_conventions(sample, name):
    table = load_table(sample / "h100_trtllm_compute_scale.csv")
    estimator = ESTIMATORS[name]("compute_scale", "h100", random_state=3)
    assert clone(estimator).get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        estimator.predict(table.rows)
    folds = KFold(2, shuffle=True, random_state=0)
    scores = cross_val_score(
        estimator, table.rows, table.rows.latency_ms, cv=folds, scoring="neg_mean_absolute_percentage_error"
    )
    assert scores.min() > -0.1


def test_the_same_seed_gives_the_same_bytes(sample):
    table = load_table(sample / "h100_trtllm_compute_scale.csv")
    first, again, other = (train_table(table, Recipe(seed=seed)).stored.content for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("rows", [1, 2, 9, 30])
def test_tiny_tables_fit(sample, rows):
    table = load_table(sample / "h100_trtllm_compute_scale.csv")
    tiny = replace(table, rows=table.rows.sample(rows, random_state=0))
    assert Recipe().fit(tiny, tiny.rows).predict(tiny.rows) == pytest.approx(tiny.rows.latency_ms, rel=0.2)
    assert train_table(tiny, Recipe()).stored.entry.rows == rows


def test_packed_trees_agree_with_the_libraries():
    rng = np.random.default_rng(0)
    bins = rng.integers(0, 40, (3000, 4)).astype(float)
    target = np.sin(bins[:, 0] / 5) * bins[:, 1] / 40 + (bins[:, 2] > 9)
    booster = lightgbm.train(
        {"num_leaves": 64, "min_data_in_leaf": 2, "verbose": -1}, lightgbm.Dataset(bins, target), 50
    )
    packed = tree_fitting.pack_booster(booster, [np.arange(40, dtype=np.float32) + 0.5] * 4)
    assert packed.predict(bins) == pytest.approx(booster.predict(bins), abs=0.01)
    forest = RandomForestRegressor(3, random_state=0)
    assert tree_fitting.fit_forest(forest, bins, target).trees.predict(bins) == pytest.approx(
        forest.predict(bins), abs=1e-5
    )


@given(step=st.one_of(st.just(4600), log_uniform(300_000)), start=st.sampled_from([128, 1000, 4000]))
def test_one_more_sequence_moves_decode_attention_by_under_three_percent(shipped, step, start):
    rows = pd.DataFrame({"batch_size": range(start, start + 129), "step": step, **DECODE})
    assert shipped.ops(rows, gpu="b200", engine="sglang").predicted_ms.pct_change().abs().max() < 0.03


def test_a_measured_tile_step_stays_and_nothing_steps_between_grid_points(shipped):
    rows = pd.DataFrame({"m": [128, 129, *range(4400, 8192)], "n": 10240, "k": 8192})
    latency_ms = shipped.ops(rows, gpu="b200", engine="sglang", dtype="bf16").predicted_ms
    # Measured: 1.26, and much the same in the other engines and at the neighbouring k.
    assert latency_ms[1] / latency_ms[0] == pytest.approx(1.26, abs=0.06)
    assert latency_ms[2:].pct_change().abs().max() < 0.001


@given(lane=LANES, m=log_uniform(10**7), n=log_uniform(10**6), k=log_uniform(10**6))
def test_gemm_is_physical_inside_the_grid_and_past_it(shipped, lane, m, n, k):
    gpu = find_gpu(lane[0])
    one, ten = shipped.ops(
        pd.DataFrame({"m": [m, 10 * m], "n": n, "k": k}), gpu=lane[0], engine=lane[1], dtype="bf16"
    ).predicted_ms
    assert ten >= one * (1 - 1e-9)
    moved = 2 * (m * n + n * k + m * k)
    limit_ms = max(2 * m * n * k / (gpu.bf16_tflops * 1e9), moved / gpu.bytes_per_ms * (moved > 2 * gpu.l2_bytes))
    assert one >= 0.95 * limit_ms


@given(lane=LANES, batch=log_uniform(10**4), length=log_uniform(10**6), op=st.sampled_from(["context", "generation"]))
def test_ten_times_the_attention_is_never_cheaper(shipped, lane, batch, length, op):
    lengths = np.array([length, length, 10 * length])
    sizes = {"isl": lengths} if op == "context" else {"step": lengths - 1}
    rows = pd.DataFrame({"batch_size": [batch, 10 * batch, batch], **sizes, **DECODE})
    one, *tens = shipped.ops(rows, gpu=lane[0], engine=lane[1], op=f"{op}_attention").predicted_ms
    assert min(tens) >= one * (1 - 1e-9)


def test_ranges_widen_with_distance_and_the_basis_says_why(shipped):
    def ask(m, gpu="h100", dtype="bf16", version=None):
        rows = pd.DataFrame({"m": [m], "n": 4096, "k": 4096})
        row = shipped.ops(rows, gpu=gpu, engine="trtllm", dtype=dtype, engine_version=version).iloc[0]
        return row.basis, row.high_ms / row.low_ms

    inside, near, far = ask(32768), ask(2**17), ask(2**22)
    assert [inside[0], near[0], far[0]] == ["measured", "extrapolated", "extrapolated"]
    assert inside[1] < near[1] < far[1]
    for basis, width in (ask(32768, gpu="h100_pcie"), ask(32768, dtype="w4afp8"), ask(32768, version="9.9")):
        assert (basis, width > inside[1]) == ("transferred", True)


def test_an_absent_kernel_means_the_default_one(shipped):
    rows = pd.DataFrame({"kernel_source": ["", "trtllm_mha", "triton"], "batch_size": 16, "step": 8191, **DECODE})
    rows = rows.assign(head_dim=256, num_heads=16, num_key_value_heads=2, kv_cache_dtype="bf16")
    default, named, fallback = shipped.ops(rows, gpu="b200", engine="sglang").predicted_ms
    assert default == named != fallback


def test_delta_net_parts_add_up(shipped):
    kernels = ["", "causal_conv1d_update", "fused_recurrent_gated_delta_rule"]
    rows = pd.DataFrame(
        {"kernel_source": kernels, "phase": "generation", "batch_size": 32, "num_k_heads": 16, "num_v_heads": 32}
    )
    whole, *parts = shipped.ops(rows, gpu="h200", engine="trtllm").predicted_ms
    assert whole == pytest.approx(sum(parts))
