"""Engine names and the order of their versions."""

from __future__ import annotations

import re
from functools import lru_cache

from packaging.version import Version

ENGINES = ("vllm", "sglang", "trtllm")
NO_ENGINE = ""
_ALIASES = {"tensorrtllm": "trtllm", "trt": "trtllm", "sgl": "sglang"}
_NUMBERED = re.compile(r"v?\d+\.\d+(\.\d+)?([.-]?rc\d+)?")
NEWEST = Version("1!0")  # an epoch sorts after every plain number


def engine_key(label: str) -> str:
    """Normalise a spelling. Op tables may come from engines that we cannot schedule, so any name passes."""
    key = re.sub(r"[^a-z0-9]", "", label.lower())
    return _ALIASES.get(key, key)


@lru_cache(maxsize=1024)
def release(version: str) -> Version:
    """The release that a build belongs to, whatever follows its number. Blank and unnumbered builds are `NEWEST`."""
    number = _NUMBERED.match(version.strip().lower())
    return Version(number.group()) if number else NEWEST


def is_before(version: str, first_with_change: str) -> bool:
    return release(version) < release(first_with_change)
