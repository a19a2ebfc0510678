"""Usual shapes of traffic, to start from. They are round figures that we chose, and no measurements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from opcost.spec.workload import WorkloadSpec
from opcost.web.forms import Form

# A preset, or a file of requests, takes the place of these.
TRAFFIC_FLAGS = (*(name for name in WorkloadSpec.FLAGS if name not in ("requests", "seed")), "daily_load")


@dataclass(frozen=True, kw_only=True)
class Preset:
    title: str
    # Each form takes those that it has.
    flags: Mapping[str, str]
    # For the closed form, which knows only equal requests from a number of users.
    steady: Mapping[str, str]
    # For a simulation and a serving plan.
    paced: Mapping[str, str | list[str]]
    # The form that it asks for, where a tab has several.
    form: str = "plan-serving"

    def flags_for(self, form: Form) -> dict[str, str | list[str]]:
        """Empty for a form without traffic."""
        own = {"estimate-serving": self.steady, "simulate": self.paced, "plan-serving": self.paced}.get(form.name, {})
        return {name: value for name, value in {**self.flags, **own}.items() if name in form.question.flags}


PRESETS = (
    Preset(
        title="Chat",
        flags={"input_len": "1000", "input_len_std": "600", "output_len": "300", "output_len_std": "200"},
        steady={"concurrency": "32"},
        paced={"request_rate": "10", "slo": ["ttft_p99_ms=1500", "tpot_p95_ms=40"]},
    ),
    Preset(
        title="RAG",
        flags={"input_len": "6000", "input_len_std": "2000", "output_len": "300", "output_len_std": "150"},
        steady={"concurrency": "16"},
        paced={"request_rate": "2", "slo": ["ttft_p99_ms=4000", "tpot_p95_ms=50"]},
    ),
    Preset(
        title="Coding agents",
        flags={"input_len": "12000", "prefix_len": "8000", "output_len": "300", "output_len_std": "200"},
        steady={"input_len": "20000", "concurrency": "8"},
        paced={
            "turns": "15",
            "turn_input_len": "800",
            "think_time_s": "3",
            "request_rate": "2",
            "slo": ["ttft_p95_ms=5000", "tpot_p95_ms=50"],
        },
    ),
    Preset(
        title="Batch work",
        flags={"input_len": "3000", "input_len_std": "1500", "output_len": "200", "output_len_std": "100"},
        steady={"concurrency": "96"},
        paced={"concurrency": "128", "slo": []},
        form="plan-batch",
    ),
)
