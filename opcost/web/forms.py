"""The questions that the page asks. A form only arranges flags; the specs say what each one is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from opcost.answers import plans
from opcost.answers.answer import Answer, estimate_answer
from opcost.answers.simulation import SIMULATION, simulation_answer
from opcost.context import Context
from opcost.predictor import Predictor
from opcost.spec.cases import ServingCase, TrainingCase
from opcost.spec.question import GivenFlags, Question


@dataclass(frozen=True, kw_only=True)
class Form:
    command: str
    # Forms with the same title share a tab, on which their `choice` tells them apart.
    title: str
    choice: str = ""
    # The label of the button that starts it in the background. Without one, it answers as the flags change.
    action: str = ""
    question: Question
    answer: Callable[[Context, GivenFlags], Answer]
    # The flags that are not folded away, and the results that lead.
    first: Sequence[str]
    headline: Sequence[str]
    # Of the worked example, apart from its traffic.
    example: Mapping[str, str]

    @property
    def name(self) -> str:
        return self.command.replace(" ", "-")

    @property
    def path(self) -> str:
        return f"/api/{self.command.replace(' ', '/')}"


_RENT = "What should I rent?"
_FINE_TUNE = "Will my fine-tune fit, and what will it cost?"
_WHAT_AND_WHERE = ("model", "gpu", "gpu_price")
_LENGTHS = ("input_len", "output_len")
_RECIPE = ("gpus", "seq_len", "lora_rank", "base_weights", "tokens")
_TRAINING_HEADLINE = ("device_memory_gb", "tokens_per_s", "gpu_hours", "cost")
# The examples' prices are placeholders, and the page says so.
_ONE_GPU = {"model": "Qwen/Qwen3-32B-FP8", "gpu": "h200_sxm", "gpu_price": "3.5"}
_TWO_GPUS = _ONE_GPU | {"gpu": "h100_sxm,h200_sxm", "gpu_price": "2.5,3.5", "engine": "vllm", "max_gpus": "16"}
_QLORA = {"model": "meta-llama/Llama-3.1-8B", "gpu": "rtx_4090", "gpu_price": "0.5", "tokens": "1e8"}
_QLORA |= {"stack": "trl", "lora_rank": "16", "base_weights": "nf4"}

_FORMS = (
    Form(
        command="estimate serving",
        title="Does it fit, and how fast is it?",
        question=Question([ServingCase]),
        answer=lambda context, flags: estimate_answer(Predictor(context).serving(**flags)),
        first=(*_WHAT_AND_WHERE, *_LENGTHS, "concurrency", "tp"),
        headline=("ttft_ms", "tpot_ms", "output_tokens_per_s", "input_tokens_per_s", "cost_per_million_tokens"),
        example=_ONE_GPU,
    ),
    Form(
        command="simulate",
        title="Does it keep up?",
        action="Simulate",
        question=SIMULATION,
        answer=lambda context, flags: simulation_answer(context, flags, in_detail=True)[0],
        first=(*_WHAT_AND_WHERE, "tp", "replicas", *_LENGTHS, "request_rate", "trace", "slo"),
        headline=("ttft_p99_ms", "tpot_p95_ms", "request_latency_ms", "requests_per_s", "cost_per_month"),
        example=_ONE_GPU | {"replicas": "2"},
    ),
    Form(
        command="plan serving",
        title=_RENT,
        choice="For live traffic",
        action="Find what to rent",
        question=plans.SERVING_PLAN,
        answer=partial(plans.serving_plan_answer, in_detail=True),
        first=(*_WHAT_AND_WHERE, "max_gpus", "request_rate", *_LENGTHS, "trace", "daily_load", "slo", "api_price"),
        headline=("total_gpus", "cost_per_month", "api_cost_per_month", "ttft_p99_ms", "tpot_p95_ms", "requests_per_s"),
        example=_TWO_GPUS,
    ),
    Form(
        command="plan batch",
        title=_RENT,
        choice="For a batch of documents",
        action="Find what to rent",
        question=plans.BATCH_PLAN,
        answer=partial(plans.batch_plan_answer, in_detail=True),
        first=(*_WHAT_AND_WHERE, "requests", "deadline_h", *_LENGTHS, "lengths", "max_gpus", "api_price"),
        headline=("total_gpus", "hours", "cost", "api_cost", "cost_per_million_tokens"),
        example=_TWO_GPUS | {"requests": "1000000", "deadline_h": "24"},
    ),
    Form(
        command="estimate training",
        title=_FINE_TUNE,
        choice="With my settings",
        question=Question([TrainingCase]),
        answer=lambda context, flags: estimate_answer(Predictor(context).training(**flags)),
        first=(*_WHAT_AND_WHERE, "stack", *_RECIPE, "micro_batch"),
        headline=_TRAINING_HEADLINE,
        example=_QLORA,
    ),
    Form(
        command="plan training",
        title=_FINE_TUNE,
        choice="Find the best settings",
        action="Find the best settings",
        question=plans.TRAINING_PLAN,
        answer=partial(plans.training_plan_answer, in_detail=True),
        first=(*_WHAT_AND_WHERE, "stack", *_RECIPE, "global_batch"),
        headline=_TRAINING_HEADLINE,
        example=_QLORA | {"global_batch": "16"},
    ),
)
FORMS = {form.name: form for form in _FORMS}

# For the flags that come first. The others go by their names.
LABELS = {
    "model": "Model",
    "gpu": "GPU",
    "gpu_price": "Price per GPU-hour",
    "tp": "GPUs per replica (tp)",
    "replicas": "Replicas",
    "max_gpus": "Most GPUs",
    "input_len": "Prompt tokens",
    "output_len": "Output tokens",
    "concurrency": "Users at once",
    "request_rate": "Requests a second",
    "requests": "Documents",
    "deadline_h": "Deadline in hours",
    "trace": "Or a trace of your requests",
    "lengths": "Or a table of their lengths",
    "daily_load": "Or a day's load by the hour",
    "slo": "Limits",
    "api_price": "Compare with an API",
    "stack": "Trainer",
    "gpus": "GPUs",
    "seq_len": "Tokens per sequence",
    "lora_rank": "LoRA rank",
    "base_weights": "Frozen weights",
    "tokens": "Tokens to train on",
    "micro_batch": "Sequences per pass",
    "global_batch": "Sequences per step",
}
# What is typed for one of these holds in every form that has it.
CARRIED = ("model", "weights", *_LENGTHS, "input_len_std", "output_len_std", "prefix_len", "api_price")
