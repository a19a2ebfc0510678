"""What all estimates from one export share: its op models, its fitted parameters and their caches."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from opcost.architectures.building import build_architecture
from opcost.architectures.layers import Architecture
from opcost.architectures.loading import load_architecture
from opcost.engines.deploy import deploy
from opcost.engines.logged_cache import with_logged_cache
from opcost.engines.placement import Placement
from opcost.engines.refusals import check_starts
from opcost.files.gpu_specs import find_gpu
from opcost.hardware.gpus import Gpu
from opcost.models.bank import OpBank
from opcost.models.export import KEPT_CONFIGS, Export
from opcost.serving.forward.curves import CurveCache
from opcost.spec.cases import DeploymentCase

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
        self._placements: dict[tuple[object, ...], Placement] = {}

    def __reduce__(self) -> tuple[type[Context], tuple[Export]]:
        """The caches are left behind, and the tables go along, so that a pickle opens on any machine."""
        export = self.export
        return Context, (replace(export, contents={entry.sha256: export.read(entry) for entry in export.entries}),)

    def architecture(self, model: str | Path) -> Architecture:
        return self._architecture(model, file_stamp(model))

    def gpu(self, label: str | Path) -> Gpu:
        return self._gpu(label, file_stamp(label))

    def placement(self, case: DeploymentCase) -> Placement:
        """One that its engine would start."""
        placement = self.unchecked_placement(case)
        check_starts(placement)
        return placement

    def unchecked_placement(self, case: DeploymentCase) -> Placement:
        architecture, gpu = self.architecture(case.model), self.gpu(case.gpu)
        key = (architecture, gpu, case.deployment_key)
        if key not in self._placements:
            if len(self._placements) >= _MAX_DEPLOYMENTS:
                self._placements.clear()
            self._placements[key] = with_logged_cache(deploy(architecture, gpu, case), self.export.sections)
        return self._placements[key]
