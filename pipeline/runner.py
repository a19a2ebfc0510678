"""Run the stages that `dvc.yaml` lists, without DVC."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opcost.errors import InputError, unknown_name
from opcost.pipeline.config import Config, compose_config, expand_sweep, save_config
from opcost.pipeline.tracking.store import quiet_mlflow
from opcost.pipeline.workspace import Workspace

STAGES = (
    "fetch",
    "ingest",
    "featurize",
    "train",
    "evaluate",
    "clean_runs",
    "fit_engines",
    "score_memory",
    "score_training",
    "export",
    "track",
)
_logger = logging.getLogger(__name__)


def run_stage(name: str, config: Config, workspace: Workspace) -> None:
    """Each stage is the module of its name, imported only now: DVC starts a process per stage."""
    quiet_mlflow()
    module = importlib.import_module(f"opcost.pipeline.stages.{name}")
    try:
        module.run(config, workspace)
    except FileNotFoundError as error:
        if not Path(error.filename or "").is_relative_to(workspace.root):
            raise
        raise InputError(
            f"stage {name} needs {error.filename}, which an earlier stage writes. Run those first."
        ) from error


def _distinct(configs: list[Config], runs: list[list[str]]) -> list[Config]:
    """Runs of a sweep that would share a folder and a name get the swept values added to both."""
    if len({config.output_dir for config in configs}) == len(configs):
        return configs
    renamed = []
    for number, (config, overrides) in enumerate(zip(configs, runs, strict=True)):
        swept = " ".join(override for override in overrides if any(override not in other for other in runs))
        tracking = replace(config.tracking, run_name=f"{config.run_name} {swept}")
        renamed.append(replace(config, output_dir=f"{config.output_dir}-{number}", tracking=tracking))
    return renamed


def _chosen_stages(names: Sequence[str]) -> list[str]:
    """In their order. A name that ends in `+` stands for that stage and all after it."""
    chosen = set()
    for name in names:
        stage = name.removesuffix("+")
        if stage not in STAGES:
            raise unknown_name("stage", stage, STAGES)
        chosen |= set(STAGES[STAGES.index(stage) :]) if name.endswith("+") else {stage}
    return [stage for stage in STAGES if stage in chosen or not names]


def run_pipeline(overrides: Sequence[str], *, multirun: bool = False, stages: Sequence[str] = ()) -> list[Path]:
    """Return each run's export folder. Every run's config is checked before the first one starts."""
    from opcost.pipeline.ops.recipes import recipe_from
    from opcost.pipeline.stages.export import refuse_users_work

    chosen = _chosen_stages(stages)
    runs = expand_sweep(overrides, multirun=multirun)
    configs = _distinct([compose_config(run) for run in runs], runs)
    workspaces = [Workspace(Path(config.output_dir)) for config in configs]
    for config, workspace in zip(configs, workspaces, strict=True):
        recipe_from(config)
        refuse_users_work(workspace.folder("export"))
    for config, workspace in zip(configs, workspaces, strict=True):
        with workspace.locked():
            save_config(config, workspace.config_file)
            for name in chosen:
                _logger.info("Stage %s (%s)", name, workspace.root)
                run_stage(name, config, workspace)
    return [workspace.folder("export") for workspace in workspaces]
