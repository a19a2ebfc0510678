"""The engines' launchers, gathered. Only plans import them."""

from __future__ import annotations

from opcost.engines.launching import Launcher
from opcost.engines.sglang.launch import SglangLauncher
from opcost.engines.trtllm.launch import TrtllmLauncher
from opcost.engines.vllm.launch import VllmLauncher

LAUNCHERS: dict[str, Launcher] = {"vllm": VllmLauncher(), "sglang": SglangLauncher(), "trtllm": TrtllmLauncher()}
