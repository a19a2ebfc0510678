"""The config's model and features as a checked recipe, and the cache that its fits go to."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from opcost.errors import unknown_name
from opcost.features.matrix import FeatureSet
from opcost.features.ops import OPS
from opcost.files.gpu_specs import find_gpu
from opcost.models.estimators import ESTIMATORS
from opcost.models.training import Recipe
from opcost.pipeline.config import Config
from opcost.pipeline.tracking.store import project_folder
from opcost.values import amount, count


def _setting(key: str, value: object, defaults: dict[str, float]) -> Any:
    if key not in defaults:
        raise unknown_name("config key", f"model.settings.{key}", [f"model.settings.{known}" for known in defaults])
    default = defaults[key]
    if type(default) is int and default >= 2:
        return count(least=2).parse(f"model.settings.{key}", value)
    if type(default) is float and 0 < default <= 1:
        return amount(1).parse(f"model.settings.{key}", value)
    return value  # a new model type's setting of another kind is that type's to check


def _check_features(features: FeatureSet) -> None:
    gpu = find_gpu("h100")
    known = sorted({name for op in OPS.values() for name in FeatureSet().names(op, gpu)})
    for name in features.without:
        if name not in known:
            raise unknown_name("feature", name, known)


def recipe_from(config: Config) -> Recipe:
    for key, name in (("model.name", config.model.name), *(("baseline", name) for name in config.evaluation.baselines)):
        if name not in ESTIMATORS:
            raise unknown_name(key, name, ESTIMATORS)
    defaults = Recipe(name=config.model.name).all_settings()
    _check_features(config.features)
    return Recipe(
        name=config.model.name,
        settings={key: _setting(key, value, defaults) for key, value in config.model.settings.items()},
        features=config.features,
        seed=config.seed,
        always_monotone=config.data.enforce_physics,
    )


def fit_cache_folder(config: Config) -> Path | None:
    """A relative path starts at the project, so that experiments in temporary copies share the cache."""
    return None if config.fit_cache is None else project_folder() / Path(config.fit_cache).expanduser()
