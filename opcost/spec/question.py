"""The flags that one command takes, and how their values are read, whether they were typed, saved or sent."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from opcost.errors import InputError
from opcost.spec.fields import Flag, Spec
from opcost.spec.model import priced_gpus

# Those that were given. One with several values is a list.
GivenFlags = dict[str, Any]


@dataclass(frozen=True)
class Question:
    specs: Sequence[type[Spec]]
    # The flags that take several values, and those that a search chooses unless they are given.
    lists: Collection[str] = ()
    searched: Collection[str] = ()
    # Where a flag means something else here.
    helps: Mapping[str, str] = field(default_factory=dict)
    # If it takes only some of its specs' flags.
    only: Collection[str] = ()

    @cached_property
    def flags(self) -> dict[str, Flag]:
        declared = {name: each for cls in self.specs for name, each in cls.FLAGS.items()}
        declared |= {name: replace(declared[name], help=text) for name, text in self.helps.items()}
        return {name: each for name, each in declared.items() if name in (self.only or declared)}

    def unset(self, name: str) -> Any:
        """What applies without the flag: words, a value, or None."""
        each = self.flags[name]
        return (
            "searched" * (name in self.searched) or each.unset or (each.default is not MISSING and each.default) or None
        )

    def value(self, name: str, texts: Sequence[Any]) -> Any:
        each = self.flags[name]
        if each.values.parts:
            return each.parse(texts)
        if name in self.lists and not os.path.isfile(texts[0]):  # noqa: PTH113 - Path.is_file raises on an overlong name
            texts = [item.strip() for text in texts for item in text.split(",")]
            if any(re.fullmatch(r"0\d\d", text) for text in texts[1:]):
                raise InputError(f"{name} is {','.join(texts)}; commas list values, so write a number without them.")
        if len(texts) > 1 and name not in self.lists:
            raise InputError(f"{name} lists several values, but takes one here.")
        values = [each.parse(text) for text in texts]
        return values if len(values) > 1 else values[0]

    def parsed(self, texts: Mapping[str, Sequence[Any]]) -> GivenFlags:
        return {name: self.value(name, texts[name]) for name in self.flags if texts.get(name)}


def pairings(flags: GivenFlags, most: int) -> tuple[GivenFlags, list[GivenFlags]]:
    """Return the flags that have one value, and every pairing of the others' values. A GPU goes with its price."""
    varied = {name: [{name: each} for each in values] for name, values in flags.items() if isinstance(values, list)}
    if "gpu" in varied and "gpu_price" in flags:
        varied["gpu"] = priced_gpus(flags["gpu"], flags["gpu_price"])
        del varied["gpu_price"]
    if (pairing_count := math.prod(map(len, varied.values()))) > most:
        raise InputError(f"the lists make {pairing_count:,} pairings; the limit is {most:,}.")
    points = [{name: value for part in parts for name, value in part.items()} for parts in product(*varied.values())]
    return {name: value for name, value in flags.items() if name not in points[0]}, points if varied else []
