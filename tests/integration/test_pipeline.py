import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml
from distributed import Client

import opcost
from opcost.models.export import SHIPPED, read_export, read_manifest
from opcost.pipeline.config import compose_config
from opcost.pipeline.manual_tables import with_tables
from opcost.pipeline.tracking.champion import challenge
from opcost.pipeline.tracking.figures import colours, where_the_error_lies
from opcost.pipeline.tracking.store import runs_page
from opcost.pipeline.workspace import Workspace

FEW_TREES = "model.settings.n_estimators=20"
QUICK = ["evaluation=none", "tracking=none", FEW_TREES]
OP_STAGES = ["--stage", "ingest", "--stage", "featurize", "--stage", "train"]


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
    evaluation = ["evaluation.splits=[beyond]", "evaluation.range_splits=[]", "evaluation.max_rows=300"]
    overrides = ["features=default,shapes", "data=sample", "evaluation.baselines=[roofline]", "parallel.jobs=1"]
    spawn("opcost", "pipeline", "-m", *overrides, *evaluation, "evaluation.transfer=false", FEW_TREES, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def client(project):
    return mlflow.MlflowClient(f"sqlite:///{project}/mlflow.db", f"sqlite:///{project}/mlflow.db")


def test_the_sample_alone_gives_a_learned_model_estimate(project, shipped):
    learned = opcost.load(project / "outputs/boosted-sample/export").step("Llama-3.1-8B", gpu="h100", tp=2, batch=8)
    assert learned.basis == "measured"
    assert learned.decode_ms == pytest.approx(
        shipped.step("Llama-3.1-8B", gpu="h100", tp=2, batch=8).decode_ms, rel=0.1
    )


def test_a_sweep_of_features_gives_two_runs_that_differ_with_a_child_per_op(client):
    runs = {run.info.run_name: run for run in client.search_runs(["1"])}
    default = runs["boosted-sample"].data
    shapes = runs["boosted-sample-shapes"].data
    assert default.metrics["holdout_error_pct/all"] < shapes.metrics["holdout_error_pct/all"]
    assert default.params["data.fingerprint"] == shapes.params["data.fingerprint"]
    assert default.metrics["training/sweep_in_sample/tokens_per_s_mean_pct"] > 0
    ratio = default.metrics["split_error_pct/beyond"] / default.metrics["baseline_error_pct/roofline/beyond"]
    assert default.metrics["vs_baseline_pct/roofline/beyond"] == pytest.approx(100 * ratio, abs=0.1)
    child = runs["gemm (boosted-sample)"]
    assert (len(runs), child.data.tags["mlflow.parentRunId"]) == (2 * 7, runs["boosted-sample"].info.run_id)
    plots = {artifact.path for artifact in client.list_artifacts(child.info.run_id)}
    assert {"predicted_against_measured.png", "feature_importance.png"} <= plots


def test_registered_versions_say_what_they_are(client, project):
    first = client.get_model_version("opcost", "1")
    second = client.get_model_version("opcost", "2")
    assert (first.tags["features"], second.tags["features"]) == ("default", "shapes")
    assert "`shapes` features, on 7 tables" in second.description
    assert client.get_run(second.run_id).info.run_name == "boosted-sample-shapes"
    stored = mlflow.models.Model.load(next((project / "mlartifacts").rglob("MLmodel")).parent)
    assert "tpot_ms" in stored.signature.outputs.input_names()


@pytest.fixture
def use_store():
    """MLflow keeps the store in globals and in the environment, which later tests' processes would inherit."""

    def use(uri):
        mlflow.set_tracking_uri(uri)
        mlflow.set_registry_uri(uri)

    yield use
    use(None)


def test_the_champion_is_the_better_run_and_not_the_latest(project, client, use_store):
    use_store(f"sqlite:///{project}/mlflow.db")
    assert client.get_model_version_by_alias("opcost", "champion").tags["features"] == "default"
    case = {"model": "Llama-3.1-8B", "gpu": "h100", "batch": 8}
    answer = mlflow.pyfunc.load_model("models:/opcost@champion").predict(pd.DataFrame([case]))
    assert answer.decode_ms[0] == opcost.load(project / "outputs/boosted-sample/export").step(**case).decode_ms
    (config,) = (project / "mlartifacts" / client.get_model_version("opcost", "1").run_id).rglob("config.yaml")
    assert yaml.safe_load(config.read_text())["model.name"] == "boosted"


def test_only_a_better_run_that_covers_as_much_takes_the_alias(tmp_path, use_store):
    use_store(f"sqlite:///{tmp_path}/mlflow.db")
    client = mlflow.MlflowClient()
    client.create_registered_model("opcost")

    def takes_it(tables, **errors):
        errors = {f"all_{name}_error_pct": error for name, error in errors.items()}
        run_id = client.create_run("0").info.run_id
        for name, value in (errors | {"data/tables": tables}).items():
            client.log_metric(run_id, name, value)
        return challenge(client.create_model_version("opcost", "none", run_id), errors, tables)

    assert takes_it(20, ops=3, serving=10)
    assert not takes_it(20, ops=3, serving=10)
    assert not takes_it(20, ops=2.9, serving=12)
    assert not takes_it(7, ops=1, serving=1)
    assert not takes_it(20, ops=1)
    assert takes_it(21, ops=3.1, serving=9)
    assert int(client.get_model_version_by_alias("opcost", "champion").version) == 6


def test_own_tables_and_runs_join_the_others_with_one_override(cli, shipped, sample):
    Path("mine").mkdir()
    pd.read_csv(sample / "h100_vllm_gemm.csv").sample(200, random_state=0).assign(version="9.0").to_csv("mine/gemm.csv")
    runs = pd.DataFrame(
        {"model": "Qwen3-8B", "gpu": "h100", "concurrency": [1, 8, 32], "input_len": 500, "output_len": 99}
    )
    runs.assign(measured_tpot_ms=shipped.runs("serving", runs).tpot_ms).to_csv("mine/runs.csv", index=False)
    stages = [f"--stage {name}" for name in ("fetch", "clean_runs", "fit_engines")]
    done = cli("pipeline data=sample data.add=[mine]", *QUICK, *OP_STAGES, *stages)
    assert done.code == 0, done.err
    metrics = Workspace(Path("outputs/boosted-sample-own")).all_metrics()
    assert (metrics["data"]["tables"], metrics["serving"]["by_source"]["yours"]["runs"]) == (7 + 1, 3)


@pytest.mark.parametrize("page", ["README.md", "docs/accuracy.md"])
def test_the_manuals_tables_are_those_of_the_shipped_metrics(root, page):
    text = (root / page).read_text()
    emptied, tables = re.subn(r"(<!-- table: \w+ -->\n)(\|.*\n)+", r"\1", text)
    assert tables
    assert with_tables(emptied, read_manifest(SHIPPED).sections["errors"]) == text


def test_the_printed_address_is_the_table_of_the_newest_run(project, client):
    experiment = client.create_experiment("newest")
    client.create_run(experiment)
    assert runs_page(f"sqlite:///{project}/mlflow.db").startswith(f"/#/experiments/{experiment}/runs?")


def test_a_model_keeps_its_colour_whichever_others_are_shown():
    assert colours(["roofline", "extra"]).items() <= colours(["boosted", "extra", "forest", "roofline"]).items()


def test_rows_past_a_plots_edge_are_drawn_and_counted():
    rows = pd.DataFrame(
        {"size": 1.0, "arithmetic_intensity": 1.0, "latency_ms": 1.0, "predicted_ms": [1.01] * 199 + [4]}
    )
    figure = where_the_error_lies(rows, "m", "gemm")
    assert "1 of 200 rows past 2%, up to 300%" in figure.get_suptitle()
    assert sum(len(dots.get_offsets()) for dots in figure.axes[0].collections) == 200


def test_later_stages_rerun_alone_on_an_earlier_runs_files(cli, project):
    cli("pipeline data=sample --stage export+").assert_refused("stage export needs", "Run those first")
    cli("pipeline --stage trian").assert_refused("Did you mean 'train'")
    shutil.copytree(project / "outputs/boosted-sample", "copy", ignore=shutil.ignore_patterns("export"))
    done = cli("pipeline data=sample tracking=none output_dir=copy --stage export+")
    assert re.findall(r"Stage (\w+)", done.err) == ["export", "track"]
    assert table_checksums(Path("copy/export")) == table_checksums(project / "outputs/boosted-sample/export")


def test_a_second_pipeline_in_one_folder_is_refused(cli):
    with Workspace(Path("out")).locked():
        cli("pipeline data=sample output_dir=out").assert_refused("another pipeline is running")


def test_the_registered_model_is_served(project, use_store):
    use_store(f"sqlite:///{project}/mlflow.db")
    port = free_port()
    options = ["-m", "models:/opcost/1", "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(case):
        body = json.dumps({"dataframe_records": [case]}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
        return json.load(direct.open(request))["predictions"][0]["tpot_ms"]

    predictor = opcost.load(project / "outputs/boosted-sample/export")
    steady = {"model": "Qwen3-8B", "gpu": "h100", "concurrency": 8}
    traffic = {"model": "Qwen3-8B", "gpu": "h100", "request_rate": 2, "requests": 20}
    with background("mlflow", "models", "serve", *options, cwd=project):
        assert wait_for(lambda: ask(steady)) == pytest.approx(predictor.serving(**steady).tpot_ms)
        assert ask(traffic) == pytest.approx(predictor.simulate(**traffic).tpot_ms)


def test_dask_gives_the_local_models_even_when_a_worker_is_killed(project, tmp_path):
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, *loopback, "--nthreads", 1, "--no-nanny"]
    with ExitStack() as stack:
        stack.enter_context(background("dask", "scheduler", "--port", port, *loopback, cwd=tmp_path))
        workers = [stack.enter_context(background("dask", *worker, "--name", f"w{n}", cwd=tmp_path)) for n in range(2)]
        client = stack.enter_context(Client(address, timeout=60))
        client.wait_for_workers(2, timeout=60)
        victim = next(key for key, worker in client.scheduler_info()["workers"].items() if worker["name"] == "w0")
        overrides = ["data=sample", "parallel=dask", f"parallel.address='{address}'", *QUICK, *OP_STAGES]
        run = stack.enter_context(background("opcost", "pipeline", *overrides, cwd=tmp_path))
        wait_for(lambda: client.processing()[victim])
        workers[0].kill()
        assert run.wait(240) == 0
    models = "outputs/boosted-sample/model/ops"
    assert table_checksums(tmp_path / models) == table_checksums(project / models)


def test_tuning_on_own_files_logs_its_trials(spawn, tmp_path, sample, project, client):
    overrides = [f"data.paths=['{sample}/h100_trtllm_compute_scale.csv']", "evaluation=none", "output_dir=out"]
    tracking = [
        f"tracking.uri='sqlite:///{project}/mlflow.db'",
        "tracking.experiment=tuning",
        "tracking.registered_model=tuned",
    ]
    spawn("opcost", "pipeline", *overrides, *tracking, "tuning.trials=3", "parallel.jobs=1", cwd=tmp_path)
    experiment = client.get_experiment_by_name("tuning").experiment_id
    trials = client.search_runs(
        [experiment], "metrics.validation_error_pct > 0", order_by=["metrics.validation_error_pct"]
    )
    export = read_export(tmp_path / "out/export")
    assert (len(trials), [entry.op for entry in export.entries]) == (3, ["compute_scale"])
    assert trials[0].data.params["num_leaves"] == str(export.sections["config"]["model"]["settings"]["num_leaves"])


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ("modle=forest", "unknown config key 'modle'. Did you mean 'model'"),
        ("model.settings.num_leafs=8", "Did you mean 'model.settings.num_leaves'"),
        ("+data.pahts=[]", "'data.pahts'"),
        ("model=forrest", "Did you mean 'forest'"),
        ("features=shaeps", "Did you mean 'shapes'"),
        ("features.without=[wave_fil]", "Did you mean 'wave_fill'"),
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
        archive.writestr("aisimulate_core/systems/silicon_sample.csv", runs.to_csv(index=False))
        tables = "aisimulate_core/systems/data/h100_sxm"
        for name in ("gemm", "oneccl"):
            archive.writestr(f"{tables}/{name}/vllm/0.24.0/{name}_perf.parquet", gemm)
        archive.writestr(f"{tables}/gemm/sglang/dev-1/gemm_perf.parquet", "not read, since data.skip names it")
        tuned = "".join(f"256,{2**power},4096,4096,{20 + 2**power / 20}\n" for power in range(12))
        archive.writestr("aiter/configs/bf16_tuned_gemm.csv", "cu_num,M,N,K,us\n" + tuned)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return wheel


def test_fetch_checks_the_hash_caches_and_feeds_the_serving_fit(cli, local_index, tmp_path):
    flags = "pipeline data=all data.contributed=false source.cache_dir=cache output_dir=out " + " ".join(QUICK)
    cli(flags, "data.wheel.requirement=absent").assert_refused("downloading absent failed", "data=sample")
    cli(flags, "data.wheel.requirement=tables").assert_refused("not the pinned")
    pinned = f"data.wheel.sha256={hashlib.sha256(local_index.read_bytes()).hexdigest()}"
    pinned += f" data.amd_wheel.requirement=tables {pinned.replace('.wheel', '.amd_wheel')}"
    stages = [f"--stage {name}" for name in ("fetch", "clean_runs", "fit_engines", "export")]
    first = cli(flags, "data.wheel.requirement=tables", pinned, *OP_STAGES, *stages)
    assert (first.code, "Skipped 1 tables of ops that are not modelled: oneccl" in first.err) == (0, True), first.err
    metrics = json.loads((tmp_path / "out/metrics/serving.json").read_text())
    unfitted, fitted = (metrics[name]["serving"] for name in ("not_fitted", "fitted_family_left_out"))
    assert (fitted["runs"], fitted["tpot_mean_pct"] != unfitted["tpot_mean_pct"]) == (8, True)
    export = read_export(tmp_path / "out/export")
    assert "vllm" in export.sections["engines"]
    assert ("gemm", "mi355x") in {(entry.op, entry.gpu) for entry in export.entries}
    local_index.unlink()
    assert cli(flags, "data.wheel.requirement=tables --stage fetch", pinned).code == 0


def test_only_data_all_needs_the_pre_release():
    assert "dev" in compose_config(["data=all"]).data.wheel.requirement
    assert compose_config([]).data.wheel.requirement == "aiconfigurator-core==0.12.0"
