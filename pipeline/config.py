"""Hydra's config as typed, frozen objects. Nothing past this module sees a DictConfig."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from hydra import compose, initialize_config_module
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError, with_config

from opcost.errors import InputError, unknown_name
from opcost.features.matrix import FeatureSet
from opcost.models.splits import Split

_MAX_SWEEP_RUNS = 1000


@dataclass(frozen=True)
class Download:
    cache_dir: str | None


@dataclass(frozen=True)
class Wheel:
    requirement: str
    sha256: str


@dataclass(frozen=True)
class Data:
    name: str
    wheel: Wheel
    amd_wheel: Wheel | None
    sample: bool
    contributed: bool
    public: list[str]
    skip: list[str]
    paths: list[str]
    add: list[str]
    enforce_physics: bool
    gpu: str | None
    engine: str | None
    dtype: str | None
    op: str | None
    column: str | None
    unit: str | None


@dataclass(frozen=True)
class Model:
    name: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class EngineFit:
    policy: Literal["if_better", "always", "never"]


@dataclass(frozen=True)
class Evaluation:
    splits: list[Split]
    range_splits: list[Split]
    baselines: list[str]
    tables_per_op: PositiveInt
    max_rows: PositiveInt
    transfer: bool


@dataclass(frozen=True)
class Tuning:
    trials: int
    max_rows: PositiveInt


@dataclass(frozen=True)
class Tracking:
    enabled: bool
    uri: str | None
    experiment: str
    run_name: str | None
    registered_model: str


@dataclass(frozen=True)
class Parallelism:
    backend: Literal["local", "dask"]
    jobs: int
    address: str | None


@with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))
@dataclass(frozen=True)
class Config:
    seed: NonNegativeInt
    output_dir: str
    fit_cache: str | None
    source: Download
    data: Data
    features: FeatureSet
    model: Model
    engine_fit: EngineFit
    evaluation: Evaluation
    tuning: Tuning
    tracking: Tracking
    parallel: Parallelism

    @property
    def short_name(self) -> str:
        """Such as `boosted-sample`, with a further word for each of features, fit and data that is not the usual."""
        words = [self.model.name, self.data.name, "own" * bool(self.data.add)]
        words.append(self.features.name * (self.features.name != FeatureSet().name))
        words.append(f"fit_{self.engine_fit.policy}" * (self.engine_fit.policy != "if_better"))
        return "-".join(filter(None, words))

    @property
    def run_name(self) -> str:
        usual = self.short_name.replace(f"-{self.data.name}", "-own", 1) if self.data.paths else self.short_name
        return self.tracking.run_name or usual

    def flat(self) -> dict[str, Any]:
        return dict(flatten(asdict(self), "."))


def flatten(tree: Mapping[str, Any], separator: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}{separator}{inner}", leaf) for inner, leaf in flatten(value, separator))
        else:
            yield key, value


def _typed(tree: Any) -> Config:
    try:
        config = TypeAdapter(Config).validate_python(OmegaConf.to_container(tree, resolve=True))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = "there is no such key" if first["type"].startswith("unexpected") else first["msg"].lower()
        raise InputError(f"config key '{key}' is {first['input']!r}: {cause}.") from error
    return replace(config, output_dir=config.output_dir or f"outputs/{config.short_name}")


def _offer_model_types() -> None:
    """A model type without a file in conf/model gets its constructor's defaults."""
    from opcost.models.estimators import ESTIMATORS
    from opcost.models.training import Recipe

    for name in ESTIMATORS:
        if not (resources.files("opcost.conf") / "model" / f"{name}.yaml").is_file():
            node = {"name": name, "settings": Recipe(name=name).all_settings()}
            ConfigStore.instance().store(name=name, node=node, group="model")


def _compose(overrides: Sequence[str]) -> DictConfig:
    with initialize_config_module("opcost.conf", version_base="1.3"):
        try:
            return compose("config", list(overrides))
        except MissingConfigException:
            _offer_model_types()  # only now, since it imports the training libraries
            return compose("config", list(overrides))


def compose_config(overrides: Sequence[str]) -> Config:
    try:
        return _typed(_compose(overrides))
    except (HydraException, OmegaConfBaseException) as error:
        raise _explain(error) from error


def _explain(error: Exception) -> InputError:
    text = str(error)
    if key := re.search(r"Could not override '([^']+)'", text):
        defaults = _typed(_compose([]))
        return unknown_name("config key", key[1], [*defaults.flat(), *asdict(defaults)])
    if choice := re.search(r"Could not find '(\w+)/([^']+)'", text):
        return unknown_name(f"{choice[1]} config", choice[2], sorted(getattr(error, "options", None) or []))
    return InputError(f"cannot read the overrides: {text.splitlines()[0]}. They look like `model=forest` or `seed=1`.")


def expand_sweep(overrides: Sequence[str], *, multirun: bool) -> list[list[str]]:
    """One list of overrides for each run of a sweep such as `model=boosted,forest`."""
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
        sweeps = [each for each in parsed if each.is_sweep_override()]
        if sweeps and not multirun:
            raise InputError(f"'{sweeps[0].input_line}' lists several values; add -m to run each of them.")
        sizes = (len(list(itertools.islice(each.sweep_string_iterator(), _MAX_SWEEP_RUNS + 1))) for each in sweeps)
        if math.prod(sizes) > _MAX_SWEEP_RUNS:
            raise InputError(f"the sweep has more runs than the limit of {_MAX_SWEEP_RUNS:,}.")
        (runs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
    except HydraException as error:
        raise _explain(error) from error
    return runs


def save_config(config: Config, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    OmegaConf.save(OmegaConf.create(asdict(config)), path)


def load_config(path: Path) -> Config:
    return _typed(OmegaConf.load(path))
