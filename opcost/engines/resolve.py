"""From a spec to the deployment that its engine would start."""

from __future__ import annotations

from functools import lru_cache
from operator import attrgetter
from pathlib import Path

from opcost.architectures.building import build_architecture
from opcost.architectures.layers import Architecture
from opcost.architectures.loading import load_architecture
from opcost.engines.corrections import with_corrections
from opcost.engines.deployment import Deployment
from opcost.engines.interface import Role
from opcost.engines.placement import Placement
from opcost.engines.placing import place_model
from opcost.engines.refusals import check_starts
from opcost.files.gpu_specs import find_gpu
from opcost.files.reads import file_stamp
from opcost.hardware.gpus import Gpu
from opcost.models.export import KEPT_CONFIGS, Export
from opcost.spec.deployment import DeploymentSpec, EngineSpec, PlacementSpec, SpeculationSpec

_MAX_PLACEMENTS = 8192
_placement_key = attrgetter(*PlacementSpec.FLAGS)
# Equal for specs that resolve alike, as long as no file changes.
deployment_key = attrgetter(*DeploymentSpec.FLAGS)
speculation_key = attrgetter(*SpeculationSpec.FLAGS)


class Resolver:
    """Looks names and files up once. An export adds its own GPUs and models, and what its user measured."""

    def __init__(self, export: Export) -> None:
        self.export = export
        kept = export.sections.get(KEPT_CONFIGS, {})
        self._architecture = lru_cache(256)(
            lambda model, _stamp: build_architecture(*kept[model]) if model in kept else load_architecture(model)
        )
        self._gpu = lru_cache(256)(lambda gpu, _stamp: find_gpu(gpu, export.gpus.values()))
        self._placements: dict[tuple[object, ...], Placement] = {}

    def architecture(self, model: str | Path) -> Architecture:
        return self._architecture(model, file_stamp(model))

    def gpu(self, label: str | Path) -> Gpu:
        return self._gpu(label, file_stamp(label))

    def placement(self, case: PlacementSpec) -> Placement:
        """Equal specs get the same object, by which its curves are cached."""
        architecture, gpu = self.architecture(case.model), self.gpu(case.gpu)
        key = (architecture, gpu, _placement_key(case))
        if key not in self._placements:
            if len(self._placements) >= _MAX_PLACEMENTS:
                self._placements.clear()
            self._placements[key] = with_corrections(place_model(architecture, gpu, case), self.export.sections)
        return self._placements[key]

    def resolve(self, case: PlacementSpec, role: Role = "replica") -> Deployment:
        """Refuses what would not start, with a remedy."""
        deployment = Deployment(self.placement(case), EngineSpec.of(case), role)
        check_starts(deployment)
        return deployment
