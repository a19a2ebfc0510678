"""What is believed of the engines' costs and ranges before the runs are seen. AMD's GPUs are fitted apart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opcost.doubt import Widths
from opcost.pipeline.runs.engine_fitting import Belief
from opcost.serving.step.costs import EngineCosts
from opcost.serving.step.widths import DEFAULT_WIDTHS, ROCM_WIDTHS


@dataclass(frozen=True, kw_only=True)
class Priors:
    beliefs: Mapping[str, Belief]
    costs: EngineCosts = field(default_factory=EngineCosts)
    widths: Mapping[str, Widths]
    # The columns of the corpus whose values are left out in turn.
    splits: tuple[str, ...]
    # Costs that may ship alone, where the whole fit loses.
    separable: tuple[str, ...] = ()
    # Whether runs steer only on a GPU and engine with tables. The costs would otherwise absorb the transfer's error.
    needs_tables: bool


# Kernels are the same in every engine, while each has its own Python around them.
BY_ENGINE = Priors(
    beliefs={
        "step_host_ms": Belief(0.5, 0.2),
        "sequence_host_ms": Belief(0.5, 0.2),
        "unoverlapped_host_factor": Belief(0.3),
        "eager_launch_ms": Belief(0.1, 0.3),
        "compound_call_ms": Belief(0.1, 0.7),
        "graph_piece_ms": Belief(0.3),
        "small_kernel_ms": Belief(0.3, 0.15),
        "glue_kernel_ms": Belief(0.5),
        "rank_wait_ms": Belief(0.5, 0.7),
        "routing_share": Belief(0.1, 0.2),
        "prefill_scale": Belief(0.03),
        "blackwell_prefill_scale": Belief(0.15),
        "attention_scale": Belief(0.1),
        # `request_ms` would take up the waits of closed loops, and pass them on to requests that arrive at a rate.
        "front_end_share": Belief(0.7),
    },
    widths=DEFAULT_WIDTHS,
    splits=("source", "family"),
    separable=("glue_kernel_ms", "rank_wait_ms", "routing_share"),
    needs_tables=True,
)

# Here the transfer's error is what the costs are for. Each generation's runs have one source, which cannot be left out.
ON_ROCM = Priors(
    beliefs={
        "small_kernel_ms": Belief(0.4, 0.3),
        "compound_call_ms": Belief(0.3, 0.5),
        "routing_share": Belief(0.3),
        "decode_scale": Belief(0.05, 0.2),
        "experts_scale": Belief(0.1, 0.15),
        "prefill_scale": Belief(0.05, 0.25),
        "communication_scale": Belief(0.2, 0.2),
        "attention_scale": Belief(0.2, 0.4),
        "untuned_attention_scale": Belief(0.2, 0.6),
        "prefill_attention_scale": Belief(0.2, 0.4),
    },
    # On an MI300X, InferenceX found SGLang 0.5.5 half again as slow as 0.5.12.
    costs=EngineCosts(early_rocm_scale=1.5, untuned_attention_scale=6.0),
    widths=ROCM_WIDTHS,
    splits=("family",),
    needs_tables=False,
)
