"""What all estimates from one export share: its op models, its fitted parameters and their caches."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from opcost.architectures.layers import Architecture
from opcost.architectures.loading import build_architecture, load_architecture
from opcost.estimate.cases import DeploymentCase
from opcost.estimate.engine.deploy import deploy
from opcost.estimate.engine.logged_cache import with_logged_cache
from opcost.estimate.engine.refusals import check_starts
from opcost.estimate.forward.curves import CurveCache
from opcost.estimate.forward.deployment import Deployment
from opcost.features.gpus import Gpu, find_gpu
from opcost.models.bank import OpBank
from opcost.models.export import KEPT_CONFIGS, Export

_MAX_DEPLOYMENTS = 8192


def file_stamp(label: str | Path) -> tuple[int, int, int] | None:
    """Part of a cache key, so that an edited file is read again."""
    try:
        status = (Path(label) / "config.json" if Path(label).is_dir() else Path(label)).stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Context:
    def __init__(self, export: Export) -> None:
        self.export = export
        self.bank = OpBank(export)
        self.curve_cache = CurveCache(self.bank)
        kept = export.sections.get(KEPT_CONFIGS, {})
        self._architecture = lru_cache(256)(
            lambda model, _stamp: build_architecture(*kept[model]) if model in kept else load_architecture(model)
        )
        self._gpu = lru_cache(256)(lambda gpu, _stamp: find_gpu(gpu, export.gpus.values()))
        self._deployments: dict[tuple[object, ...], Deployment] = {}

    def __reduce__(self) -> tuple[type[Context], tuple[Export]]:
        """The caches are left behind, and the tables go along, so that a pickle opens on any machine."""
        export = self.export
        return Context, (replace(export, contents={entry.sha256: export.read(entry) for entry in export.entries}),)

    def architecture(self, model: str | Path) -> Architecture:
        return self._architecture(model, file_stamp(model))

    def gpu(self, label: str | Path) -> Gpu:
        return self._gpu(label, file_stamp(label))

    def deployment(self, case: DeploymentCase) -> Deployment:
        """One that its engine would start."""
        deployment = self.unchecked_deployment(case)
        check_starts(deployment)
        return deployment

    def unchecked_deployment(self, case: DeploymentCase) -> Deployment:
        architecture, gpu = self.architecture(case.model), self.gpu(case.gpu)
        key = (architecture, gpu, case.deployment_key)
        if key not in self._deployments:
            if len(self._deployments) >= _MAX_DEPLOYMENTS:
                self._deployments.clear()
            self._deployments[key] = with_logged_cache(deploy(architecture, gpu, case), self.export.sections)
        return self._deployments[key]
