"""The Python interface. It mirrors the command line, since both take their arguments from the specs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, cast

from opcost.context import Context, open_context
from opcost.errors import unknown_name
from opcost.results import ServingEstimate, StepEstimate
from opcost.serving.closed_loop import estimate_serving
from opcost.serving.static_batch import estimate_step
from opcost.spec.cases import ServingCase, SimulationCase, StepCase, TrainingCase
from opcost.spec.deployment import DeploymentSpec
from opcost.spec.fields import Spec
from opcost.spec.op_table import OpsCase

if TYPE_CHECKING:
    import pandas as pd

    from opcost.plan.result import BatchPlan, Plan, ServingPlan
    from opcost.serving.simulate.result import Simulation
    from opcost.serving.simulate.step_timer import StepTimer
    from opcost.training.result import TrainingEstimate


_Flags = ParamSpec("_Flags")
_Case = TypeVar("_Case", bound=Spec)
_Answer = TypeVar("_Answer")


def _takes(
    case: Callable[_Flags, _Case],
) -> Callable[[Callable[[Predictor, _Case], _Answer]], Callable[Concatenate[Predictor, _Flags], _Answer]]:
    """Give a method the fields of its case as its arguments: for type checkers, for `inspect` and in its docstring."""

    def decorate(answer: Callable[[Predictor, _Case], _Answer]) -> Callable[Concatenate[Predictor, _Flags], _Answer]:
        @wraps(answer)
        def method(self: Predictor, /, *model: _Flags.args, **flags: _Flags.kwargs) -> _Answer:
            return answer(self, case(*model, **flags))

        signature = inspect.signature(answer)
        parameters = [signature.parameters["self"], *inspect.signature(case).parameters.values()]
        vars(method)["__signature__"] = signature.replace(parameters=parameters)
        lines = [
            f"            {each.name}: {each.description}{each.unset and f' By default {each.unset}.'}\n"
            for each in cast("type[Spec]", case).FLAGS.values()
        ]
        method.__doc__ = (answer.__doc__ or "").replace("Example:", f"Args:\n{''.join(lines)}\n        Example:")
        return method

    return decorate


def load(path: str | Path | None = None) -> Predictor:
    """Open a predictor.

    Args:
        path: An export folder. None opens the predictor that ships in the package.

    Example:
        >>> opcost.load().serving("Qwen/Qwen3-8B", gpu="h100").total_gpus
        1
    """
    return Predictor(open_context(path))


class Predictor:
    """Made by `load`. Bad input raises `InputError`, and a configuration too large for memory `DoesNotFitError`.

    It can be pickled.
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    @_takes(OpsCase)
    def ops(self, case: OpsCase) -> pd.DataFrame:
        """The rows of an op table, with `predicted_ms`, `low_ms`, `high_ms` and `basis`.

        Example:
            >>> gemms = pd.DataFrame({"m": [128, 4096], "n": 8192, "k": 8192})
            >>> opcost.load().ops(gemms, gpu="h100", dtype="bf16").predicted_ms.is_monotonic_increasing
            True
        """
        import pandas as pd

        from opcost.cases.op_rows import estimate_ops, table_defaults
        from opcost.cases.tables import join_answers
        from opcost.files.op_tables.rows import parse_op_table, read_op_table
        from opcost.files.sheet import Sheet

        defaults = table_defaults(self._context, case)
        if isinstance(case.rows, pd.DataFrame):
            parsed = parse_op_table(Sheet("rows", case.rows), defaults)
        else:
            parsed = read_op_table(Path(case.rows), defaults)
        return join_answers(parsed.sheet.cells, estimate_ops(self._context.bank, parsed))

    @_takes(StepCase)
    def step(self, case: StepCase) -> StepEstimate:
        """A static batch: the time to prefill all its prompts, and to decode the next token.

        Example:
            >>> step = opcost.load().step("Llama-3.1-8B", gpu="h100", batch=8)
            >>> step.prefill_ms > step.decode_ms
            True
        """
        return estimate_step(self._context, case)

    @_takes(ServingCase)
    def serving(self, case: ServingCase) -> ServingEstimate:
        """Mean latencies and throughput under steady load. For real traffic, see `simulate`.

        Example:
            >>> load = opcost.load().serving("Qwen/Qwen3-8B", gpu="h100", concurrency=32)
            >>> load.ranges["tpot_ms"].low < load.tpot_ms < load.ranges["tpot_ms"].high
            True
        """
        return estimate_serving(self._context, case)

    @_takes(SimulationCase)
    def simulate(self, case: SimulationCase) -> Simulation:
        """Send requests one by one through the engine's scheduler: percentiles, throughput, and whether it keeps up.

        Example:
            >>> run = opcost.load().simulate("Llama-3.1-8B", gpu="h100", request_rate=10, slo={"ttft_p99_ms": 1500})
            >>> run.saturated, run.meets_limits
            (False, True)
        """
        from opcost.serving.simulate.run import simulate

        return simulate(self._context, case)

    @_takes(DeploymentSpec)
    def step_timer(self, case: DeploymentSpec) -> StepTimer:
        """A picklable function that prices one mixed step in microseconds, for a simulator of your own.

        Example:
            >>> timer = opcost.load().step_timer("Llama-3.1-8B", gpu="h100")
            >>> 10 < timer(prompts=[(512, 2048)], decoding=[900, 1200]) < 50
            True
        """
        from opcost.serving.simulate.step_timer import make_step_timer

        return make_step_timer(self._context, case)

    @_takes(TrainingCase)
    def training(self, case: TrainingCase) -> TrainingEstimate:
        """One optimizer step: its time and memory, and with `tokens` the whole run's days and cost.

        Example:
            >>> run = opcost.load().training(
            ...     "Llama-3.1-8B", gpu="rtx_4090", lora_rank=16, base_weights="nf4", recompute="full", tokens=1e8
            ... )
            >>> run.device_memory_gb < 24
            True
        """
        from opcost.training.estimate import estimate_training

        return estimate_training(self._context, case)

    def runs(
        self, kind: Literal["step", "serving", "simulate", "training"], cases: pd.DataFrame, **defaults: Any
    ) -> pd.DataFrame:
        """Many cases at once. For serving, this is far faster than a loop. A row with no answer gets an `error`.

        Args:
            kind: The method that answers each row.
            cases: One row per case, with that method's arguments as columns.
            defaults: Arguments for absent columns and blank cells.

        Example:
            >>> loads = pd.DataFrame({"concurrency": [1, 8, 64]})
            >>> opcost.load().runs("serving", loads, model="Qwen/Qwen3-8B", gpu="h100").tpot_ms.is_monotonic_increasing
            True
        """
        from opcost.cases.kinds import KINDS
        from opcost.cases.tables import estimate_cases, join_answers, parse_cases
        from opcost.files.sheet import Sheet

        if kind not in KINDS:
            raise unknown_name("kind", kind, KINDS)
        parsed = parse_cases(KINDS[kind], Sheet("cases", cases), defaults)
        return join_answers(cases, estimate_cases(self._context, KINDS[kind], parsed))

    def plan_serving(
        self,
        model: str | Path,
        *,
        gpu: str | Path | Sequence[str | Path],
        gpu_price: float | Sequence[float] = (),
        **options: Any,
    ) -> ServingPlan:
        """The cheapest deployment for a load within limits, or without a load the one that serves the most.

        Args:
            model: As in `serving`.
            gpu: One GPU kind, or several to compare.
            gpu_price: The price of one GPU-hour of each kind.
            options: `max_gpus`, `search`, `mode`, `pessimistic`, `daily_load`, `top`, and any argument of `simulate`,
                which pins that choice. `engine` and `concurrency`, which is each replica's, take lists.

        Example:
            >>> plan = opcost.load().plan_serving("Qwen/Qwen3-8B", gpu="h100", engine="vllm", max_gpus=1)
            >>> plan.best[0]["tp"], plan.commands[0].split()[:3]
            (1, ['vllm', 'serve', 'Qwen/Qwen3-8B'])
        """
        from opcost.plan.serving.request import serving_request
        from opcost.plan.serving.search import plan_serving

        return plan_serving(
            self._context, serving_request(options | {"model": model, "gpu": gpu, "gpu_price": gpu_price})
        )

    def plan_batch(
        self,
        model: str | Path,
        *,
        gpu: str | Path | Sequence[str | Path],
        requests: float,
        gpu_price: float | Sequence[float] = (),
        **options: Any,
    ) -> BatchPlan:
        """The cheapest way through a number of requests that are all there at the start.

        Args:
            model: As in `serving`.
            gpu: One GPU kind, or several to compare.
            requests: How many there are.
            gpu_price: The price of one GPU-hour of each kind.
            options: `deadline_h`, `max_gpus`, `pessimistic`, `top`, and the arguments of `simulate` that describe the
                requests or a replica.

        Example:
            >>> plan = opcost.load().plan_batch("Qwen/Qwen3-8B", gpu="h100", requests=1e6, deadline_h=4, tp=1, pp=1)
            >>> plan.best[0]["hours"] <= 4
            True
        """
        from opcost.plan.batch.request import batch_request
        from opcost.plan.batch.search import plan_batch

        flags = options | {"model": model, "gpu": gpu, "requests": requests, "gpu_price": gpu_price}
        return plan_batch(self._context, *batch_request(flags))

    def plan_training(
        self,
        model: str | Path,
        *,
        gpu: str | Path | Sequence[str | Path],
        gpu_price: float | Sequence[float] = (),
        **options: Any,
    ) -> Plan:
        """The training configurations that fit: the fastest first, or with prices the cheapest.

        Args:
            model: As in `training`.
            gpu: One GPU kind, or several to compare.
            gpu_price: The price of one GPU-hour of each kind.
            options: `global_batch` (sequences per optimizer step), `top` (configurations to list), and
                any argument of `training`, which pins that choice.

        Example:
            >>> plan = opcost.load().plan_training("Llama-3.1-8B", gpu=["h100", "h200"], gpu_price=[2.5, 3.5], gpus=8)
            >>> plan.best[0]["gpu"]
            'h100_sxm'
        """
        from opcost.plan.training.request import training_request
        from opcost.plan.training.search import plan_training

        return plan_training(
            self._context, training_request(options | {"model": model, "gpu": gpu, "gpu_price": gpu_price})
        )
