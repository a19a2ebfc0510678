"""How a spec declares a field. Flags, columns, config files and Python's arguments all derive from the declaration."""

import math
import shlex
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast, dataclass_transform

from pydantic_core import SchemaValidator, ValidationError, core_schema

from opcost.errors import InputError
from opcost.values import Values


@dataclass(frozen=True, kw_only=True)
class Flag:
    name: str
    default: Any
    # The heading that it is listed under.
    topic: str
    values: Values
    help: str
    # What applies when it is left as None.
    unset: str
    # What engines, trainers and load generators call it.
    other_names: Sequence[str]

    @property
    def option(self) -> str:
        return option_of(self.name)

    @property
    def description(self) -> str:
        return f"{self.help} One of {', '.join(self.values.choices)}." if self.values.choices else self.help

    def parse(self, value: object) -> Any:
        return self.values.parse(self.name, value)


def option_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_text(value: object) -> str:
    return ",".join(f"{each:.12g}" if isinstance(each, float) else str(each) for each in listed(value))


def as_options(flags: Mapping[str, Any]) -> str:
    """As they are typed in a shell."""
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(option_of(name if value else f"no_{name}"))
        elif isinstance(value, tuple):
            words += [word for each in value for word in (option_of(name), each)]
        else:
            words += [option_of(name), as_text(value)]
    return shlex.join(words)


def flag(
    values: Values, help: str, *, default: Any = MISSING, unset: str = "", also: str = "", kw_only: bool = True
) -> Any:
    """A field of a spec. `also` lists its other names."""
    declared = {"values": values, "help": help, "unset": unset, "other_names": also.split()}
    return field(default=default, kw_only=kw_only, metadata=declared)


class Spec:
    """A group of fields that checks itself as it is made. None stands for a field's default."""

    TOPIC: ClassVar[str]
    FLAGS: ClassVar[Mapping[str, Flag]] = {}
    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        values = vars(self)
        try:
            values |= _validator(cast(Hashable, type(self))).validate_python(
                {k: v for k, v in values.items() if v is not None}
            )
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if values[name] is None:
                raise InputError(f"{name} is missing.") from None
            raise self.FLAGS[name].values.refusal(name, error) from None
        self._check()

    def _check(self) -> None:
        """Refuse fields that contradict each other."""

    @classmethod
    def of(cls, other: "Spec | Mapping[str, Any]", **changes: Any) -> Self:
        """From the fields that another spec, or some flags, share with this one."""
        values = vars(other) if isinstance(other, Spec) else other
        return cls(**{name: values[name] for name in cls.FLAGS if name in values} | changes)

    def given(self, always: Collection[str] = ()) -> dict[str, Any]:
        """The fields that differ from their defaults, and those that are `always` wanted."""
        return {
            name: value for name, value in vars(self).items() if name in always or value != self.FLAGS[name].default
        }


AnySpec = TypeVar("AnySpec", bound=Spec)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(flag,))
def spec(cls: type[AnySpec]) -> type[AnySpec]:
    inherited = {name: each for base in cls.__mro__ if issubclass(base, Spec) for name, each in base.FLAGS.items()}
    cls.FLAGS = {
        each.name: inherited.get(each.name)
        or Flag(name=each.name, default=each.default, topic=cls.TOPIC, **each.metadata)
        for each in fields(dataclass(frozen=True, kw_only=True)(cls))
    }
    return cls


@cache
def _validator(cls: type[Spec]) -> SchemaValidator:
    members = {}
    for name, each in cls.FLAGS.items():
        schema = each.values.schema
        if each.default is not MISSING:
            schema = core_schema.with_default_schema(schema, default=each.default)
        members[name] = core_schema.typed_dict_field(schema)
    return SchemaValidator(core_schema.typed_dict_schema(members))


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """In a form that JSON and YAML can hold."""

    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return list(value)
        return str(value) if isinstance(value, Path) or value == math.inf else value

    return {name: plain(value) for name, value in values.items()}


def listed(value: object) -> list[Any]:
    """One value, several or none, as a list."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
