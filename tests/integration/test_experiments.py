"""The manual's walk through an experiment, in a copy of the checkout under DVC."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import yaml

from opcost.pipeline.runner import STAGES

OVERRIDES = ["data.paths=[data/mine.csv]", "evaluation=none"]
ASK_SHIPPED = "python -m opcost estimate step Qwen3-8B --gpu h100 --json"


def shell(command, checkout):
    git_user = {f"GIT_{role}_{key}": "t@t" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | git_user | {"PATH": path, "PYTHONPATH": str(checkout)}
    done = subprocess.run(
        ["bash", "-euc", command], cwd=checkout, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def stages_run(log):
    return re.findall(r"Running stage '(\w+)'", log)


def apply_manuals_diff(checkout, file):
    diff = re.search(rf"```diff\n--- {file}\n(.*?)```", (checkout / "docs/pipeline.md").read_text(), re.DOTALL)[1]
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if not line.startswith("+"))
    source = (checkout / file).read_text()
    assert source.count(before) == 1
    (checkout / file).write_text(source.replace(before, "".join(line[1:] for line in lines)))


@pytest.fixture(scope="module")
def baseline(root, sample, tmp_path_factory):
    ignored = shutil.ignore_patterns(
        ".git",
        ".venv",
        ".contracts",
        ".*_cache",
        "outputs",
        "build",
        "mlflow.db*",
        "mlartifacts",
        "*.egg-info",
        "cache",
        "tmp",
    )
    checkout = shutil.copytree(root, tmp_path_factory.mktemp("dvc") / "checkout", symlinks=True, ignore=ignored)
    pd.read_csv(sample / "h100_vllm_gemm.csv").sample(300, random_state=0).to_csv(checkout / "data/mine.csv")
    (checkout / "params.yaml").write_text(f"overrides: {json.dumps(OVERRIDES)}\n")
    shell("git init -q && dvc repro && git add -A && git commit -qm baseline", checkout)
    return checkout


@pytest.fixture
def checkout(baseline):
    yield baseline
    shell("git checkout -q . && dvc checkout --force --quiet", baseline)


def test_dvc_lists_the_stages_that_the_command_runs(root):
    stages = yaml.safe_load((root / "dvc.yaml").read_text())["stages"]
    assert list(stages) == ["configure", *STAGES]
    sources = {path for stage in stages.values() for path in stage["deps"] if not path.startswith("outputs/")}
    assert [path for path in sources if not (root / path).exists()] == []


def test_only_op_tables_retrain_ops(checkout):
    assert stages_run(shell("dvc repro", checkout)) == []
    assert shell("git status --porcelain", checkout) == ""
    for file in ("data/runs/README.md", "opcost/files/writing.py", "opcost/files/trace_times.py"):
        (checkout / file).write_text((checkout / file).read_text() + "\n")
    assert stages_run(shell("dvc repro train", checkout)) == ["configure"]
    pd.read_csv(checkout / "data/mine.csv").head(200).to_csv(checkout / "data/mine.csv")
    assert stages_run(shell("dvc repro ingest", checkout)) == ["configure", "ingest"]


def test_a_new_feature_shows_in_mlflow_and_leaves_the_shipped_predictor_alone(checkout):
    answer = shell(ASK_SHIPPED, checkout)
    apply_manuals_diff(checkout, "features/ops/gemm.py")
    shell("dvc exp run --name output-elements", checkout)
    assert shell(ASK_SHIPPED, checkout) == answer
    runs = {
        run.info.run_name: run.data for run in mlflow.MlflowClient(f"sqlite:///{checkout}/mlflow.db").search_runs("1")
    }
    before = runs["boosted-own"]
    after = runs["boosted-own [output-elements]"]
    assert after.tags["dvc.experiment"] == "output-elements"
    assert after.metrics["holdout_error_pct/gemm"] != before.metrics["holdout_error_pct/gemm"]
    assert json.loads((checkout / "outputs/dvc/model/importances.json").read_text())["gemm"]["output_elements"] > 0
    shell("dvc plots show", checkout)
    assert "on the random split" in (checkout / "dvc_plots/index.html").read_text()


def test_a_new_model_type_is_one_file(checkout):
    apply_manuals_diff(checkout, "models/estimators.py")
    log = shell(f"dvc exp run evaluate -S 'overrides={json.dumps([*OVERRIDES, 'model=extra'])}'", checkout)
    assert not {"fetch", "ingest"} & set(stages_run(log))
    assert yaml.safe_load((checkout / "outputs/dvc/config.yaml").read_text())["model"]["settings"]["n_estimators"] == 30
    changes = json.loads(shell("dvc metrics diff --json", checkout))["outputs/dvc/metrics/ops.json"]
    assert changes["holdout_error_pct.gemm"]["diff"] != 0


def test_a_stale_lock_is_caught_without_any_output(checkout, tmp_path):
    shell(f"git clone -q . {tmp_path}/clone", checkout)
    shell("python .ci/stale_lock.py", tmp_path / "clone")
    stale = shell("echo >> features/ops/gemm.py; ! python .ci/stale_lock.py 2>&1", tmp_path / "clone")
    assert "featurize: features/ops" in stale
