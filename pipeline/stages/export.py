"""Stage `export`: the op models and fitted parameters as one folder that stands alone."""

from __future__ import annotations

import logging
from dataclasses import asdict

from opcost.models.export import read_export, write_export
from opcost.pipeline.config import Config
from opcost.pipeline.workspace import Workspace, read_json

_logger = logging.getLogger(__name__)


def run(config: Config, workspace: Workspace) -> None:
    settings = read_json(workspace.folder("model") / "tuning.json")["settings"]
    export = read_export(workspace.folder("model") / "ops").with_sections(
        data_fingerprint=read_json(workspace.folder("tables") / "fingerprint.json"),
        config={
            "seed": config.seed,
            "data": asdict(config.data),
            "model": {"name": config.model.name, "settings": settings},
        },
        engines=read_json(workspace.folder("engines") / "profiles.json"),
        errors={name: workspace.read_metrics(name) for name in ("ops", "serving", "training")},
    )
    write_export(export, workspace.folder("export"))
    _logger.info("Exported the predictor to %s", workspace.folder("export"))
