import hashlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from contextlib import ExitStack, contextmanager

import mlflow
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import opcost
from opcost.models.export import read_export

QUICK = ["evaluation=none", "tracking=none"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except OSError:
            pass
        time.sleep(0.05)
    raise TimeoutError


@contextmanager
def background(module, *arguments, cwd):
    """A process with its children, all stopped at the end."""
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"  # noqa: PTH120
    command, environment = [sys.executable, "-m", module, *map(str, arguments)], os.environ | {"PATH": path}
    with subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, 9)


def table_checksums(folder):
    return [entry.sha256 for entry in read_export(folder).entries]


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawn):
    folder = tmp_path_factory.mktemp("project")
    overrides = [
        "model=boosted,roofline,forest",
        "data=sample",
        "evaluation.splits=[beyond]",
        "evaluation.max_rows=1000",
    ]
    spawn("opcost", "pipeline", "-m", *overrides, cwd=folder)
    return folder


def test_the_sample_alone_gives_a_learned_model_estimate(project, shipped):
    learned = opcost.load(project / "outputs/boosted-sample/export").step("Llama-3.1-8B", gpu="h100", tp=2, batch=8)
    assert learned.basis == "measured"
    assert learned.decode_ms == pytest.approx(
        shipped.step("Llama-3.1-8B", gpu="h100", tp=2, batch=8).decode_ms, rel=0.1
    )


def test_a_sweep_gives_three_runs_with_a_child_per_op(project):
    client = mlflow.MlflowClient(f"sqlite:///{project}/mlflow.db", f"sqlite:///{project}/mlflow.db")
    runs = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("opcost").experiment_id])
    }
    errors = [
        runs[f"{name}-sample"].data.metrics["holdout_error_pct/all"] for name in ("boosted", "forest", "roofline")
    ]
    assert errors == sorted(errors)
    parent, child = runs["boosted-sample"], runs["gemm (boosted-sample)"]
    assert (len(runs), child.data.tags["mlflow.parentRunId"]) == (3 * 7, parent.info.run_id)
    assert parent.data.params["data.fingerprint"] == runs["forest-sample"].data.params["data.fingerprint"]
    assert parent.data.metrics["training/sweep_in_sample/tokens_per_s_mean_pct"] > 0
    plots = {artifact.path for artifact in client.list_artifacts(child.info.run_id)}
    assert {"predicted_against_measured.png", "feature_importance.png"} <= plots
    assert len(client.search_model_versions("name='opcost'")) == 3


def test_the_registered_model_is_served(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project}/mlflow.db")
    port, case = free_port(), {"model": "Qwen3-8B", "gpu": "h100", "concurrency": 8}
    options = ["-m", "models:/opcost/1", "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    body = json.dumps({"dataframe_records": [case]}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with background("mlflow", "models", "serve", *options, cwd=project):
        (answer,) = wait_for(lambda: json.load(direct.open(request)))["predictions"]
    assert answer["tpot_ms"] == pytest.approx(
        opcost.load(project / "outputs/boosted-sample/export").serving(**case).tpot_ms
    )


def test_dask_gives_the_local_models_even_when_a_worker_is_killed(project, tmp_path):
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:
        scheduler = [
            "scheduler",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        stack.enter_context(background("dask", *scheduler, cwd=tmp_path))
        options = [
            "--host",
            "127.0.0.1",
            "--nthreads",
            1,
            "--no-nanny",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        workers = [
            stack.enter_context(background("dask", "worker", address, *options, "--name", f"w{n}", cwd=tmp_path))
            for n in range(2)
        ]
        client = stack.enter_context(Client(address, timeout=60))
        client.wait_for_workers(2, timeout=60)
        victim = next(key for key, worker in client.scheduler_info()["workers"].items() if worker["name"] == "w0")
        overrides = ["data=sample", "parallel=dask", f"parallel.address='{address}'", *QUICK]
        run = stack.enter_context(background("opcost", "pipeline", *overrides, cwd=tmp_path))
        wait_for(lambda: client.processing()[victim])
        workers[0].kill()
        assert run.wait(240) == 0
    assert table_checksums(tmp_path / "outputs/boosted-sample/export") == table_checksums(
        project / "outputs/boosted-sample/export"
    )


def test_tuning_on_own_files_logs_its_trials_and_an_interrupt_keeps_the_export(spawn, tmp_path, sample):
    overrides = [f"data.paths=['{sample}/h100_trtllm_compute_scale.csv']", "evaluation=none", "output_dir=out"]
    spawn("opcost", "pipeline", *overrides, "tuning.trials=3", cwd=tmp_path)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    trials = client.search_runs(["1"], "metrics.validation_error_pct > 0", order_by=["metrics.validation_error_pct"])
    export = read_export(tmp_path / "out/export")
    assert (len(trials), [entry.op for entry in export.entries]) == (3, ["compute_scale"])
    assert trials[0].data.params["num_leaves"] == str(export.sections["config"]["model"]["settings"]["num_leaves"])
    trained = (tmp_path / "out/model/tuning.json").read_text()
    with background("opcost", "pipeline", *overrides, "seed=5", cwd=tmp_path):
        wait_for(lambda: (tmp_path / "out/model/tuning.json").read_text() != trained)
    assert len(read_export(tmp_path / "out/export").entries) == 1


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ("modle=forest", "unknown config key 'modle'. Did you mean 'model'"),
        ("model.settings.num_leafs=8", "Did you mean 'model.settings.num_leaves'"),
        ("+data.pahts=[]", "'data.pahts'"),
        ("model=forrest", "Did you mean 'forest'"),
        ("seed=soon", "config key 'seed'"),
        ("model.settings.learning_rate=-1", "above 0"),
        ("model=boosted,forest", "add -m"),
        ("data.paths=[absent.csv]", "absent.csv: no such file"),
    ],
)
def test_a_bad_config_gets_one_message(cli, overrides, fragment):
    cli("pipeline", overrides).assert_refused(fragment)


@pytest.fixture
def local_index(tmp_path, monkeypatch, sample):
    """A wheel laid out like the public one, which pip finds in a folder. Its runs follow a made-up law."""
    wheel = tmp_path / "tables-1.0-py3-none-any.whl"
    runs = pd.DataFrame(
        [
            (model, batch, 10 + batch / 8 + len(model) / 9)
            for model in ("meta-llama/Llama-3.1-70B", "Qwen/Qwen3-32B")
            for batch in (1, 4, 16, 64)
        ],
        columns=["model_path", "batch_size", "silicon_tpot_ms"],
    )
    settings = {
        "silicon_data_source": "test",
        "backend": "vllm",
        "backend_version": "0.24.0",
        "system": "h100_sxm",
        "mode": "agg",
    }
    runs = runs.assign(
        **settings, precision="bf16", isl=1024, osl=256, tp_size=4, silicon_ttft_ms=200 + runs.batch_size
    )
    blank = ["gemm_quant_mode", "attention_dp_size", "moe_tp_size", "moe_ep_size"]
    blank += [
        f"{pool}_{name}"
        for pool in ("prefill", "decode")
        for name in ("num_workers", "tp_size", "pp_size", "attention_dp_size", "moe_ep_size", "batch_size")
    ]
    runs = pd.concat([runs, runs.head(1), runs.head(1).assign(tp_size=16)]).assign(**dict.fromkeys(blank, np.nan))
    gemm = pd.read_csv(sample / "h100_vllm_gemm.csv").sample(300, random_state=0).to_parquet()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tables-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tables\nVersion: 1.0\n")
        archive.writestr("tables-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr("aiconfigurator_core/systems/silicon_sample.csv", runs.to_csv(index=False))
        for name in ("gemm", "kda"):
            archive.writestr(f"aiconfigurator_core/systems/data/h100_sxm/{name}/vllm/0.24.0/{name}_perf.parquet", gemm)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return wheel


def test_fetch_checks_the_hash_caches_and_feeds_the_serving_fit(cli, local_index, tmp_path):
    flags = "pipeline data=all source.cache_dir=cache output_dir=out " + " ".join(QUICK)
    cli(flags, "source.requirement=absent").assert_refused("downloading absent failed", "data=sample")
    cli(flags, "source.requirement=tables").assert_refused("not the pinned")
    pinned = f"source.sha256={hashlib.sha256(local_index.read_bytes()).hexdigest()}"
    first = cli(flags, "source.requirement=tables", pinned)
    assert (first.code, "Skipped 1 tables of ops that are not modelled: kda" in first.err) == (0, True), first.err
    metrics = json.loads((tmp_path / "out/metrics/serving.json").read_text())
    assert (metrics["runs"], set(metrics["tpot_median_pct_by_family"])) == (8, {"Llama", "Qwen3"})
    assert metrics["in_sample"]["tpot_mean_pct"] != metrics["out_of_fold"]["tpot_mean_pct"]
    assert set(read_export(tmp_path / "out/export").sections["engines"]) == {"vllm"}
    local_index.unlink()
    assert cli(flags, "source.requirement=tables", pinned).code == 0
