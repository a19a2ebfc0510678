import sys
from dataclasses import replace

import numpy as np
import pytest

import opcost
from opcost.features.matrix import FeatureSet
from opcost.features.ops import OPS
from opcost.features.ops.gemm import Gemm
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.tables import OpTable
from opcost.models.training import Recipe
from opcost.pipeline.ops import fit_cache
from opcost.pipeline.ops.fit_cache import FITTING_MODULES, Task, cached_fits, code_fingerprint, fit_key
from opcost.pipeline.ops.table_fits import fit_table
from opcost.pipeline.stages.featurize import with_features

OPS_ONLY = "pipeline data.paths=[tables] output_dir=out model.settings.n_estimators=20 parallel.jobs=1 evaluation=none"
OPS_ONLY += " --stage ingest --stage featurize --stage train"


@pytest.fixture
def table(toy_gemm):
    rows = toy_gemm.rename(columns={"latency": "latency_ms"}).astype(float)
    rows = rows.assign(gemm_dtype="bf16", launch="graph", kernel="")
    return OpTable(OPS["gemm"], find_gpu("h100"), "vllm", "1.0", rows)


def test_one_more_table_costs_one_fit(cli, toy_gemm, tmp_path):
    def run_with(version):
        toy_gemm.assign(device="l4", dtype="bf16", version=version).to_csv(f"tables/{version}.csv", index=False)
        return cli(OPS_ONLY).err

    (tmp_path / "tables").mkdir()
    assert "Fitting tables: 1 to fit, 0 from the cache" in run_with("1.0")
    first = (tmp_path / "out/model/ops/manifest.json").read_text()
    assert "Fitting tables: 0 to fit, 1 from the cache" in run_with("1.0")
    assert (tmp_path / "out/model/ops/manifest.json").read_text() == first
    toy_gemm["latency"] *= 1.5
    assert "Fitting tables: 1 to fit, 1 from the cache" in run_with("2.0")
    assert "Fitting tables: 2 to fit, 0 from the cache" in cli(OPS_ONLY, "features=shapes").err
    answer = opcost.load("out/model/ops").ops(toy_gemm, gpu="l4", dtype="bf16", engine_version="2.0")
    assert (answer.predicted_ms / answer.latency).median() == pytest.approx(1, abs=0.02)


def test_train_reads_the_columns_that_featurize_wrote(table):
    noise = np.random.default_rng(0).normal(0, 0.3, len(table.rows))
    rows = with_features(table, FeatureSet()).rows
    rows = rows.assign(latency_ms=rows.latency_ms * np.exp(noise), aspect=noise)
    importances = Recipe(settings={"n_estimators": 20}).fit(table, rows).feature_importances_
    assert max(importances, key=importances.get) == "aspect"


def test_the_shapes_set_has_sizes_only(table):
    shapes = FeatureSet("shapes", ("sizes",))
    assert list(with_features(table, shapes).rows) == list(table.rows)
    estimator = Recipe(features=shapes, settings={"n_estimators": 5}).fit(table, table.rows)
    assert estimator.model_.feature_names == ("m", "n", "k")


def test_the_key_follows_what_a_fit_depends_on(table, monkeypatch):
    slower = table.rows.assign(latency_ms=table.rows.latency_ms * 1.001)
    keys = [
        fit_key(table, Recipe()),
        fit_key(replace(table, rows=slower), Recipe()),
        fit_key(replace(table, gpu=replace(table.gpu, sm_count=100)), Recipe()),
        fit_key(table, Recipe(seed=1)),
        fit_key(table, Recipe(name="forest")),
        fit_key(table, Recipe(settings={"num_leaves": 8})),
        fit_key(table, Recipe(features=FeatureSet(without=("aspect",)))),
        fit_key(table, Recipe(always_monotone=True)),
    ]
    terms = Gemm.terms
    monkeypatch.setattr(Gemm, "terms", lambda op, shape, gpu: terms(op, {**shape, "k": shape["k"] + 1}, gpu))
    keys.append(fit_key(table, Recipe()))
    monkeypatch.setattr(fit_cache, "_fitting_code", lambda: ("edited",))
    keys.append(fit_key(table, Recipe()))
    assert len(set(keys)) == len(keys)


def test_the_key_ignores_what_it_does_not(table):
    renamed = replace(table, version="2.0", gpu=replace(table.gpu, memory_gib=1, power_w=1))
    assert fit_key(renamed, Recipe(settings={"num_leaves": 64})) == fit_key(table, Recipe())


def test_comments_are_not_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    sources = [
        "def f():\n    return 1\n",
        '"""Why."""\ndef f():  # so\n    """What."""\n    return 1\n',
        "def f():\n    return 2\n",
    ]
    for number, source in enumerate(sources):
        (tmp_path / f"edit_{number}.py").write_text(source)
    assert code_fingerprint("edit_0") == code_fingerprint("edit_1") != code_fingerprint("edit_2")


def test_the_key_covers_every_module_that_a_fit_runs(table):
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_globals.get("__name__", "")))
    try:
        fit_table(table, Recipe(settings={"n_estimators": 2}))
    finally:
        sys.setprofile(None)
    used = {name.removeprefix("opcost.models.") for name in called if name.startswith("opcost.models.")}
    assert {"estimators", "trees"} <= used <= set(FITTING_MODULES)


def test_a_stopped_run_resumes_and_a_damaged_entry_is_made_again(tmp_path):
    calls = []

    def fit(name):
        calls.append(name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return {"model": name.encode()}

    tasks = [Task(name, lambda name=name: (name,)) for name in "abc"]
    with pytest.raises(KeyboardInterrupt):
        cached_fits(tmp_path, fit, tasks, "Fitting", jobs=1)
    first = next(file for file in tmp_path.rglob("output.pkl") if b"C\x01a" in file.read_bytes())
    first.write_bytes(first.read_bytes()[:10])
    assert [files["model"] for files in cached_fits(tmp_path, fit, tasks, "Fitting", jobs=1)] == [b"a", b"b", b"c"]
    assert "".join(calls) == "abcac"
