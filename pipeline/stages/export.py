"""Stage `export`: the op models and fitted parameters as one folder that stands alone."""

from __future__ import annotations

import logging
from dataclasses import asdict
from pathlib import Path

from opcost.errors import InputError
from opcost.models.export import MANIFEST, read_export, read_manifest, refuse_other_folder, write_export
from opcost.models.export_writing import calibrations
from opcost.pipeline.config import Config
from opcost.pipeline.workspace import Workspace, read_json

_logger = logging.getLogger(__name__)


def refuse_users_work(folder: Path) -> None:
    """The pipeline replaces its own earlier export, but not what `fit` or `calibrate` added to it."""
    refuse_other_folder(folder)
    if not (folder / MANIFEST).exists():
        return
    try:
        present = read_manifest(folder)
    except InputError as error:
        raise InputError(f"{error} It is left alone: remove it, or set another output_dir.") from error
    from_pipeline = "errors" in present.sections and all(entry.layer == 0 for entry in present.entries)
    if calibrations(present) or not from_pipeline:
        raise InputError(
            f"{folder}: it holds the work of `opcost fit` or `opcost calibrate`, which a new export would lose."
            " Move it elsewhere, or set another output_dir."
        )


def run(config: Config, workspace: Workspace) -> None:
    settings = read_json(workspace.folder("model") / "tuning.json")["settings"]
    export = read_export(workspace.folder("model") / "ops")
    for stage_folder in workspace.stage_folders():
        if (stage_folder / "sections.json").exists():
            export = export.with_sections(**read_json(stage_folder / "sections.json"))
    export = export.with_sections(
        data_fingerprint=read_json(workspace.folder("tables") / "fingerprint.json"),
        config={
            "seed": config.seed,
            "data": asdict(config.data),
            "features": asdict(config.features),
            "engine_fit": config.engine_fit.policy,
            "model": {"name": config.model.name, "settings": settings},
        },
        errors={name: metrics for name, metrics in workspace.all_metrics().items() if name != "data"},
    )
    folder = workspace.folder("export")
    write_export(export, folder, check=lambda: refuse_users_work(folder))
    _logger.info("Exported the predictor to %s", folder)
