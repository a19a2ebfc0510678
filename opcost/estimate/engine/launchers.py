"""The engines' launchers, gathered. Only plans import them."""

from __future__ import annotations

from opcost.estimate.engine.launching import Launcher
from opcost.estimate.engine.sglang.launch import SglangLauncher
from opcost.estimate.engine.trtllm.launch import TrtllmLauncher
from opcost.estimate.engine.vllm.launch import VllmLauncher

LAUNCHERS: dict[str, Launcher] = {"vllm": VllmLauncher(), "sglang": SglangLauncher(), "trtllm": TrtllmLauncher()}
