"""`python -m opcost.pipeline STAGE`: one stage, as `dvc.yaml` calls it."""

from __future__ import annotations

import logging
import sys
from dataclasses import replace
from pathlib import Path

from opcost.errors import InputError, unknown_name
from opcost.files.text import read_mapping
from opcost.pipeline.config import Data, compose_config, expand_sweep, load_config, save_config
from opcost.pipeline.runner import STAGES, run_stage
from opcost.pipeline.workspace import Workspace, file_sha256, write_json

_WORKSPACE = Workspace(Path("outputs/dvc"))


def _configure() -> None:
    overrides = read_mapping(Path("params.yaml")).get("overrides")
    if not isinstance(overrides, list):
        raise InputError('params.yaml: `overrides` must be a list, such as ["model=forest"].')
    config = compose_config(expand_sweep([str(override) for override in overrides], multirun=False)[0])
    save_config(replace(config, output_dir=_WORKSPACE.root.as_posix()), _WORKSPACE.config_file)
    write_json(_WORKSPACE.root / "own_files.json", _checksums(config.data))


def _checksums(data: Data) -> dict[str, str]:
    """Of the user's own files. `ingest` depends on these and not on all of data/, which also holds measured runs."""
    files = []
    for path in map(Path, [*data.paths, *data.add, *([data.gpu] if data.gpu else [])]):
        files += sorted(path.rglob("*")) if path.is_dir() else [path]
    return {file.as_posix(): file_sha256(file) for file in files if file.is_file()}


def main(stage: str) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("opcost").setLevel(logging.INFO)
    try:
        if stage == "configure":
            _configure()
        elif stage in STAGES:
            run_stage(stage, load_config(_WORKSPACE.config_file), _WORKSPACE)
        else:
            raise unknown_name("stage", stage, ("configure", *STAGES))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
