"""The Python interface. It mirrors the command line."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from opcost.estimate.cases import ServingCase, StepCase, check_choice
from opcost.estimate.context import Context
from opcost.estimate.results import ServingEstimate, StepEstimate
from opcost.estimate.steady.estimate import estimate_serving
from opcost.estimate.step import estimate_step
from opcost.estimate.training.case import TrainingCase
from opcost.estimate.training.estimate import estimate_training
from opcost.estimate.training.result import TrainingEstimate
from opcost.models.export import SHIPPED, read_export

if TYPE_CHECKING:
    import pandas as pd

    from opcost.plan.result import Plan


def _flags(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name != "self"}


def open_context(path: str | Path | None = None) -> Context:
    return Context(read_export(SHIPPED if path is None or path == "default" else Path(path)))


def load(path: str | Path | None = None) -> Predictor:
    """Open an export folder, or the predictor that ships in the package."""
    return Predictor(open_context(path))


class Predictor:
    """Made by `load`. Bad input raises `InputError`, and a configuration too large for memory `DoesNotFitError`."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def ops(
        self,
        rows: pd.DataFrame | str | Path,
        *,
        gpu: str | Path | None = None,
        engine: str | None = None,
        engine_version: str | None = None,
        dtype: str | None = None,
        op: str | None = None,
    ) -> pd.DataFrame:
        """The rows of an op table with `predicted_ms`, `low_ms`, `high_ms` and `basis`. Options fill what it lacks."""
        import pandas as pd

        from opcost.estimate.op_queries import estimate_ops, table_defaults
        from opcost.estimate.runs import join_answers
        from opcost.features.columns import KNOWN_HEADERS
        from opcost.features.files.sheet import Sheet
        from opcost.features.files.tabular import read_sheet
        from opcost.features.op_rows import parse_op_table

        defaults = table_defaults(self._context, gpu, engine=engine, engine_version=engine_version, dtype=dtype, op=op)
        sheet = Sheet("rows", rows) if isinstance(rows, pd.DataFrame) else read_sheet(Path(rows), KNOWN_HEADERS)
        parsed = parse_op_table(sheet, defaults)
        return join_answers(parsed.sheet.cells, estimate_ops(self._context.bank, parsed))

    def step(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        engine: str = "vllm",
        engine_version: str = "",
        weights: str | None = None,
        kv_cache: str | None = None,
        tp: int = 1,
        pp: int = 1,
        ep: int = 1,
        attention_dp: int = 1,
        batch: int = 1,
        input_len: int = 1024,
    ) -> StepEstimate:
        """A static batch: the time to prefill all its prompts, and to decode the next token."""
        return estimate_step(self._context, StepCase(**_flags(locals())))

    def serving(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        engine: str = "vllm",
        engine_version: str = "",
        weights: str | None = None,
        kv_cache: str | None = None,
        tp: int = 1,
        pp: int = 1,
        ep: int = 1,
        attention_dp: int = 1,
        concurrency: int = 1,
        input_len: int = 1024,
        output_len: int = 256,
        token_budget: int | None = None,
        max_seqs: int | None = None,
        memory_fraction: float | None = None,
    ) -> ServingEstimate:
        """Steady load from `concurrency` clients. Limits left as None take the engine's defaults."""
        return estimate_serving(self._context, ServingCase(**_flags(locals())))

    def training(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        gpus: int = 1,
        precision: str = "mixed",
        seq_len: int = 2048,
        micro_batch: int = 1,
        grad_accum: int = 1,
        tp: int = 1,
        pp: int = 1,
        sharding: str = "none",
        recompute: str = "none",
        compile: bool = False,
        tokens: float | None = None,
    ) -> TrainingEstimate:
        """One optimizer step, and with `tokens` the whole run."""
        return estimate_training(self._context, TrainingCase(**_flags(locals())))

    def runs(self, kind: Literal["step", "serving", "training"], cases: pd.DataFrame, **defaults: Any) -> pd.DataFrame:
        """Many cases, with that method's arguments as columns or `defaults`. A row with no answer gets an `error`."""
        from opcost.estimate.runs import CASES, estimate_cases, join_answers, parse_cases
        from opcost.features.files.sheet import Sheet

        check_choice("kind", kind, CASES)
        return join_answers(
            cases, estimate_cases(self._context, kind, parse_cases(kind, Sheet("cases", cases), defaults))
        )

    def plan_serving(
        self,
        model: str | Path,
        *,
        gpu: str | Path | Sequence[str | Path],
        gpu_price: float | Sequence[float] = (),
        **options: Any,
    ) -> Plan:
        """The best serving configurations. `options` are the flags of `opcost plan serving`."""
        from opcost.plan.request import ServingRequest
        from opcost.plan.serving import plan_serving

        gpus = [gpu] if isinstance(gpu, str | Path) else list(gpu)
        prices = list(gpu_price) if isinstance(gpu_price, Sequence) else [gpu_price]
        return plan_serving(self._context, ServingRequest(model=model, gpus=gpus, gpu_prices=prices, **options))

    def plan_training(self, model: str | Path, *, gpu: str | Path, **options: Any) -> Plan:
        """The fastest training configurations that fit. `options` are the flags of `opcost plan training`."""
        from opcost.plan.training import plan_training
        from opcost.plan.training_request import TrainingRequest

        return plan_training(self._context, TrainingRequest(model=model, gpu=gpu, **options))
