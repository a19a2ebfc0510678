"""The kinds of value that a flag or a GPU's figure takes, and the refusal of any other."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

# pydantic's own validator. Its front end would add a quarter to the time of a cold estimate.
from pydantic_core import SchemaValidator, ValidationError, core_schema

from opcost.errors import InputError, unknown_name

MAX_COUNT = 2**24
_UNBOUNDED = 1e18


@dataclass(frozen=True)
class Values:
    """What a field takes. Text stands for a number or a switch, as on a command line."""

    kind: type
    schema: core_schema.CoreSchema
    # They complete "it must be".
    words: str
    choices: Sequence[str] = ()
    most: float = 0
    # How help shows a value that has several parts.
    parts: str = ""

    @cached_property
    def _validator(self) -> SchemaValidator:
        return SchemaValidator(self.schema)

    def parse(self, name: str, value: object) -> Any:
        try:
            return self._validator.validate_python(value)
        except ValidationError as error:
            raise self.refusal(name, error) from None

    def refusal(self, name: str, error: ValidationError) -> InputError:
        first = error.errors()[0]
        if self.choices:
            return unknown_name(name, first["input"], self.choices)
        if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
            return cause
        return InputError(f"{name} is {str(first['input'])[:60] or 'blank'}; it must be {self.words}.")


def count(most: int = MAX_COUNT, *, least: int = 1) -> Values:
    words = f"a whole number, at least {least} and at most {most:,}"
    return Values(int, core_schema.int_schema(ge=least, le=most), words)


def _ungrouped(value: object) -> object:
    return str(value).replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", str(value)) else value


def large_count(most: int) -> Values:
    """It may be written as 1e8 or 100,000,000."""
    plain = count(most)
    number = core_schema.no_info_before_validator_function(_ungrouped, core_schema.float_schema())
    return replace(plain, schema=core_schema.chain_schema([number, plain.schema]))


def amount(most: float = _UNBOUNDED, *, least: float | None = None) -> Values:
    """Above 0, unless it has a `least` value."""
    schema = core_schema.float_schema(gt=0 if least is None else None, ge=least, le=most)
    words = "a number above 0" if least is None else f"a number, at least {least:g}"
    return Values(float, schema, words + (f" and at most {most:g}" if most < _UNBOUNDED else ""), most=most)


def one_of(choices: Sequence[str], spelling: Callable[[str], str] = str.lower) -> Values:
    """`spelling` turns a label into one of the choices, if it stands for one."""
    text = core_schema.str_schema(strip_whitespace=True)

    @cache
    def chosen(label: str) -> str:
        if (choice := spelling(label)) not in choices:
            raise ValueError(label)
        return choice

    return Values(str, core_schema.no_info_after_validator_function(chosen, text), "", choices)


SWITCH = Values(bool, core_schema.bool_schema(), "true or false")
TEXT = Values(str, core_schema.str_schema(strip_whitespace=True, to_lower=True), "text")
NAME_OR_FILE = Values(
    Path, core_schema.union_schema([core_schema.is_instance_schema(Path), core_schema.str_schema()]), "a name or a path"
)
