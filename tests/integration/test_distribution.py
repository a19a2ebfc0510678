"""The project as others get it: a wheel, and the manual's commands."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

GIT_USER = {
    f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in (("NAME", "t"), ("EMAIL", "t@t"))
}
ENVIRONMENT = os.environ | GIT_USER | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def shell(command, cwd):
    done = subprocess.run(
        ["bash", "-euc", command], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def checkout(root, tmp_path):
    ignored = shutil.ignore_patterns(
        ".git", ".venv", ".*_cache", "outputs", "build", "ml[af]*.db", "mlartifacts", "*.egg-info", "cache", "tmp"
    )
    return shutil.copytree(root, tmp_path / "checkout", symlinks=True, ignore=ignored)


def test_the_wheel_holds_everything_under_one_name_and_works_alone(checkout, tmp_path):
    shell(f"python -m build --wheel --no-isolation --outdir {tmp_path}", checkout)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    walked = [
        Path(folder, file) for folder, _, files in os.walk(checkout / "opcost", followlinks=True) for file in files
    ]
    assert names == {path.relative_to(checkout).as_posix() for path in walked if path.suffix != ".pyc"}
    script = """
import sys
sys.modules.update(dict.fromkeys(['sklearn', 'lightgbm', 'scipy', 'mlflow', 'hydra', 'dvc', 'joblib', 'torch']))
sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn']))
import opcost, pandas
opcost.load().plan_serving('gpt2', gpu='l4', input_len=8, max_gpus=1)
opcost.load().plan_batch('gpt2', gpu='l4', input_len=8, max_gpus=1, engine='sglang', max_seqs=8, requests=9)
opcost.load().simulate('gpt2', gpu='l4', input_len=8, requests=5)
opcost.load().training('gpt2', gpu='l4', seq_len=64)
opcost.load().ops(pandas.DataFrame(dict(m=[8], n=64, k=64)), gpu='l4', dtype='bf16')
print(opcost.__file__)
from opcost.cli.main import main
main(['web'])
"""
    output = shell(f'python -c "{script}" 2>&1 || test $? = 2', tmp_path / "site")
    assert str(tmp_path / "site") in output
    assert output.endswith("Install opcost with its `web` extra.\n")


@pytest.mark.parametrize(
    "page", ["README.md", "docs/start.md", "docs/money.md", "docs/own-data.md", "docs/python.md", "docs/simulation.md"]
)
def test_the_manuals_examples_run(root, tmp_path, page):
    """Blocks marked `sh` and `python` run here. Those marked `console` install or serve, and other tests cover them."""
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (root / page).read_text(), re.DOTALL)
    (tmp_path / "data").symlink_to(root / "data")
    output = ""
    for language, code in blocks:
        (tmp_path / "example.py").write_text(code)
        output += shell(code if language == "sh" else "python example.py", tmp_path)
    assert len(output.splitlines()) >= len(blocks) > 0


def test_the_manuals_links_lead_somewhere(root):
    broken = []
    for page in [root / "README.md", *(root / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
