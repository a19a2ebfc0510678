import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

import opcost
from opcost.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def sample(root):
    return root / "data" / "sample"


@pytest.fixture(scope="session")
def shipped():
    return opcost.load()


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *fragments, code=2):
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.code, len(errors), self.out) == (code, 1, ""), self.err
        assert self.err.rstrip().endswith(errors[0])
        for fragment in fragments:
            assert fragment in errors[0]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder. Strings are split at spaces; paths are not."""
    monkeypatch.chdir(tmp_path)

    def run(*parts):
        arguments = [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        return Result(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def spawn():
    """Run `python -m MODULE ...` and insist that it succeeds."""

    def run(module, *arguments, cwd, **options):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, **options)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done

    return run


@pytest.fixture
def toy_gemm():
    """Rows that follow a known law, so that tests can work out the right answer. They are not measurements."""
    m, n, k = (
        grid.ravel() for grid in np.meshgrid(2 ** np.arange(0, 14), [1024, 2048, 4096, 8192], [1024, 4096, 8192])
    )
    latency_ms = 0.005 + np.maximum(2 * m * n * k / 100e9, 2 * n * k / 1.5e9)
    return pd.DataFrame({"m": m, "n": n, "k": k, "latency": latency_ms})


@pytest.fixture
def toy_gpu(tmp_path):
    path = tmp_path / "toy.yaml"
    path.write_text("name: toy\nmemory_gib: 64\nmem_bw_gb_s: 2000\nbf16_tflops: 150\nsm_count: 80\nsm_version: 90\n")
    return path
