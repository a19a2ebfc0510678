"""The Python interface. It mirrors the command line, and takes its defaults from the case classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from opcost.context import Context
from opcost.models.export import SHIPPED, read_export
from opcost.results import ServingEstimate, StepEstimate
from opcost.serving.closed_loop import estimate_serving
from opcost.serving.simulate.case import SimulationCase
from opcost.serving.static_batch import estimate_step
from opcost.spec.cases import DeploymentCase, ServingCase, StepCase, check_choice
from opcost.spec.limits import slo_texts
from opcost.training.case import TrainingCase

if TYPE_CHECKING:
    import pandas as pd

    from opcost.plan.result import Plan, ServingPlan
    from opcost.serving.simulate.result import Simulation
    from opcost.serving.simulate.step_timer import StepTimer
    from opcost.training.result import TrainingEstimate

_DEPLOYMENT = DeploymentCase(model="", gpu="")
_STEP = StepCase(model="", gpu="")
_SERVING = ServingCase(model="", gpu="")
_TRAFFIC = SimulationCase(model="", gpu="")
_TRAINING = TrainingCase(model="", gpu="")


def _flags(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name != "self"}


def open_context(path: str | Path | None = None) -> Context:
    return Context(read_export(SHIPPED if path is None or path == "default" else Path(path)))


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

    It can be pickled. These arguments describe a deployment in `step`, `serving`, `simulate` and `step_timer`:

        model: A built-in name, a config.json or its folder, or a Hugging Face id.
        gpu: A GPU's name or spec file.
        engine: vllm, sglang or trtllm.
        engine_version: Blank means the newest that was measured.
        weights: bf16, fp8, fp8_block, nvfp4, mxfp4, int4 or int8. None takes the checkpoint's formats.
        kv_cache: bf16 or fp8. None takes the checkpoint's, or else the engine's default.
        tp: Tensor-parallel size.
        pp: Pipeline-parallel size.
        ep: Expert-parallel size. It divides tp x attention_dp.
        attention_dp: Attention-data-parallel groups, each of tp GPUs.
    """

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
        column: str | None = None,
        unit: str | None = None,
    ) -> pd.DataFrame:
        """The rows of an op table, with `predicted_ms`, `low_ms`, `high_ms` and `basis`.

        Args:
            rows: The table, or its file.
            gpu: The GPU, in place of any that the table names.
            engine: The engine, if the table names none.
            engine_version: Its version, likewise.
            dtype: The dtype, if the table has none.
            op: The op, if the columns do not tell.
            column: The column of measurements, if its name does not tell.
            unit: That column's unit: s, ms, us, ns, tflops or gflops.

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

        defaults = table_defaults(
            self._context,
            gpu,
            engine=engine,
            engine_version=engine_version,
            dtype=dtype,
            op=op,
            column=column,
            unit=unit,
        )
        if isinstance(rows, pd.DataFrame):
            parsed = parse_op_table(Sheet("rows", rows), defaults)
        else:
            parsed = read_op_table(Path(rows), defaults)
        return join_answers(parsed.sheet.cells, estimate_ops(self._context.bank, parsed))

    def step(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        engine: str = _DEPLOYMENT.engine,
        engine_version: str = _DEPLOYMENT.engine_version,
        weights: str | None = None,
        kv_cache: str | None = None,
        tp: int = _DEPLOYMENT.tp,
        pp: int = _DEPLOYMENT.pp,
        ep: int = _DEPLOYMENT.ep,
        attention_dp: int = _DEPLOYMENT.attention_dp,
        batch: int = _STEP.batch,
        input_len: int = _STEP.input_len,
    ) -> StepEstimate:
        """A static batch: the time to prefill all its prompts, and to decode the next token.

        Args:
            model: This and the arguments up to `attention_dp` describe the deployment; see `Predictor`.
            batch: Sequences in the batch.
            input_len: Prompt tokens of each.

        Example:
            >>> step = opcost.load().step("Llama-3.1-8B", gpu="h100", batch=8)
            >>> step.prefill_ms > step.decode_ms
            True
        """
        return estimate_step(self._context, StepCase(**_flags(locals())))

    def serving(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        engine: str = _DEPLOYMENT.engine,
        engine_version: str = _DEPLOYMENT.engine_version,
        weights: str | None = None,
        kv_cache: str | None = None,
        tp: int = _DEPLOYMENT.tp,
        pp: int = _DEPLOYMENT.pp,
        ep: int = _DEPLOYMENT.ep,
        attention_dp: int = _DEPLOYMENT.attention_dp,
        concurrency: int = _SERVING.concurrency,
        input_len: int = _SERVING.input_len,
        output_len: int = _SERVING.output_len,
        token_budget: int | None = None,
        max_seqs: int | None = None,
        memory_fraction: float | None = None,
        chunked_prefill: bool | None = None,
        requests: int | None = None,
        gpu_price: float | None = None,
    ) -> ServingEstimate:
        """Mean latencies and throughput under steady load. For real traffic, see `simulate`.

        Args:
            model: This and the arguments up to `attention_dp` describe the deployment; see `Predictor`.
            concurrency: Clients that each send a new request when the last one ends.
            input_len: Prompt tokens.
            output_len: Generated tokens.
            token_budget: Most tokens in one step. None takes the engine's default, as in the next three.
            max_seqs: Most running sequences.
            memory_fraction: The engine's memory fraction.
            chunked_prefill: Whether prompts are cut to fit the token budget.
            requests: Requests in the whole run. The fewer, the more its opening burst counts.
            gpu_price: The price of one GPU-hour, which adds the costs.

        Example:
            >>> load = opcost.load().serving("Qwen/Qwen3-8B", gpu="h100", concurrency=32)
            >>> load.ranges["tpot_ms"].low < load.tpot_ms < load.ranges["tpot_ms"].high
            True
        """
        return estimate_serving(self._context, ServingCase(**_flags(locals())))

    def simulate(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        engine: str = _DEPLOYMENT.engine,
        engine_version: str = _DEPLOYMENT.engine_version,
        weights: str | None = None,
        kv_cache: str | None = None,
        tp: int = _DEPLOYMENT.tp,
        pp: int = _DEPLOYMENT.pp,
        ep: int = _DEPLOYMENT.ep,
        attention_dp: int = _DEPLOYMENT.attention_dp,
        request_rate: float | None = None,
        burstiness: float = _TRAFFIC.burstiness,
        concurrency: int | None = None,
        requests: int | None = None,
        seed: int = _TRAFFIC.seed,
        input_len: int = _TRAFFIC.input_len,
        input_len_std: float = _TRAFFIC.input_len_std,
        output_len: int = _TRAFFIC.output_len,
        output_len_std: float = _TRAFFIC.output_len_std,
        lengths: str | Path | None = None,
        trace: str | Path | None = None,
        speed_up: float = _TRAFFIC.speed_up,
        prefix_len: int = _TRAFFIC.prefix_len,
        prefix_count: int = _TRAFFIC.prefix_count,
        prefix_cache: bool | None = None,
        draft_method: str | None = None,
        draft_tokens: int | None = None,
        accepted_length: float | None = None,
        replicas: int = _TRAFFIC.replicas,
        prefill_workers: int = _TRAFFIC.prefill_workers,
        prefill_tp: int | None = None,
        prefill_token_budget: int | None = None,
        prefill_max_seqs: int | None = None,
        token_budget: int | None = None,
        max_seqs: int | None = None,
        memory_fraction: float | None = None,
        chunked_prefill: bool | None = None,
        kv_cache_tokens: int | None = None,
        slo: Mapping[str, float] | Sequence[str] = _TRAFFIC.slo,
        gpu_price: float | None = None,
    ) -> Simulation:
        """Send requests one by one through the engine's scheduler: percentiles, throughput, and whether it keeps up.

        Args:
            model: This and the arguments up to `attention_dp` describe the deployment; see `Predictor`.
            request_rate: Requests a second. Infinity, or no rate, concurrency or trace, sends all at once.
            burstiness: The shape of the gaps between requests: below 1 is bursty, 1 Poisson, infinity even.
            concurrency: Alone, the clients of a closed loop. With a rate or a trace, the most requests in flight.
            requests: How many to send. None lets a rate run until it has settled, and is ten a client in a closed
                loop, or the whole trace.
            seed: The same seed gives the same result.
            input_len: Mean prompt tokens, the shared prefix included.
            input_len_std: Their standard deviation.
            output_len: Mean generated tokens.
            output_len_std: Their standard deviation.
            lengths: A table or trace to draw length pairs from.
            trace: A file of arrivals and lengths to replay: our own, Azure's, Mooncake's or BurstGPT's.
            speed_up: How many times faster the trace is replayed.
            prefix_len: Tokens that prompts share at their start.
            prefix_count: Different shared prefixes.
            prefix_cache: Whether their cache is reused. None takes the engine's default.
            draft_method: eagle, mtp or ngram, for speculative decoding.
            draft_tokens: Tokens drafted in each step.
            accepted_length: Mean tokens that a step yields, the target's own included.
            replicas: Copies of the engine behind a least-loaded router.
            prefill_workers: Separate prefill workers. The replicas then only decode.
            prefill_tp: Their tensor-parallel size. None gives them the replicas' layout.
            prefill_token_budget: Their own token budget. None is the replicas', if they have as many attention groups.
            prefill_max_seqs: Their own cap on sequences, likewise.
            token_budget: Most tokens in one step. None takes the engine's default, as in the next three.
            max_seqs: Most running sequences.
            memory_fraction: The engine's memory fraction.
            chunked_prefill: Whether prompts are cut to fit the token budget.
            kv_cache_tokens: The cache's size from the engine's log, in place of our estimate.
            slo: Limits on results, such as {"ttft_p99_ms": 1500}. They decide `meets_limits` and the goodput.
            gpu_price: The price of one GPU-hour, which adds the costs.

        Example:
            >>> run = opcost.load().simulate("Llama-3.1-8B", gpu="h100", request_rate=10, slo={"ttft_p99_ms": 1500})
            >>> run.saturated, run.meets_limits
            (False, True)
        """
        slo = slo_texts(slo)
        case = SimulationCase(**_flags(locals()))
        from opcost.serving.simulate.run import simulate

        return simulate(self._context, case)

    def step_timer(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        engine: str = _DEPLOYMENT.engine,
        engine_version: str = _DEPLOYMENT.engine_version,
        weights: str | None = None,
        kv_cache: str | None = None,
        tp: int = _DEPLOYMENT.tp,
        pp: int = _DEPLOYMENT.pp,
        ep: int = _DEPLOYMENT.ep,
        attention_dp: int = _DEPLOYMENT.attention_dp,
    ) -> StepTimer:
        """A picklable function that prices one mixed step in microseconds, for a simulator of your own.

        Args:
            model: This and the other arguments describe the deployment; see `Predictor`.

        Example:
            >>> timer = opcost.load().step_timer("Llama-3.1-8B", gpu="h100")
            >>> 10 < timer(prompts=[(512, 2048)], decoding=[900, 1200]) < 50
            True
        """
        case = DeploymentCase(**_flags(locals()))
        from opcost.serving.simulate.step_timer import make_step_timer

        return make_step_timer(self._context, case)

    def training(
        self,
        model: str | Path,
        *,
        gpu: str | Path,
        gpus: int = _TRAINING.gpus,
        precision: str = _TRAINING.precision,
        seq_len: int = _TRAINING.seq_len,
        micro_batch: int = _TRAINING.micro_batch,
        grad_accum: int = _TRAINING.grad_accum,
        tp: int = _TRAINING.tp,
        pp: int = _TRAINING.pp,
        sharding: str = _TRAINING.sharding,
        recompute: str = _TRAINING.recompute,
        compile: bool = _TRAINING.compile,
        tokens: float | None = None,
        stack: str | None = None,
        cp: int = _TRAINING.cp,
        ep: int = _TRAINING.ep,
        virtual_stages: int = _TRAINING.virtual_stages,
        lora_rank: int = _TRAINING.lora_rank,
        lora_targets: str | None = None,
        base_weights: str | None = None,
        loss: str | None = None,
        fused_kernels: bool | None = None,
        optimizer: str = _TRAINING.optimizer,
        grad_dtype: str | None = None,
        gpu_price: float | None = None,
    ) -> TrainingEstimate:
        """One optimizer step: its time and memory, and with `tokens` the whole run's days and cost.

        Args:
            model: A built-in name, a config.json or its folder, or a Hugging Face id.
            gpu: A GPU's name or spec file.
            gpus: GPUs in the whole job. Data parallelism is gpus / (tp x pp x cp).
            precision: amp (fp32 weights, autocast), mixed (fp32 master copy), pure (all bf16) or fp8.
            seq_len: Tokens per sequence.
            micro_batch: Sequences per data-parallel rank and pass.
            grad_accum: Micro-batches per optimizer step.
            tp: Tensor-parallel size.
            pp: Pipeline-parallel size.
            sharding: none, zero1 (optimizer state), zero2 (and gradients) or full (and weights).
            recompute: none, selective (attention), per-op (every second matrix product) or full.
            compile: Whether torch.compile fuses the element-wise work.
            tokens: Tokens in the whole run.
            stack: transformers, torchtune, torchtitan, megatron or other. It decides the arguments left as None.
            cp: Context-parallel size: the GPUs that share one sequence.
            ep: Expert-parallel size. It takes no GPUs of its own.
            virtual_stages: Interleaved chunks per pipeline stage.
            lora_rank: The adapters' rank. 0 trains every weight.
            lora_targets: qv, attention or all (the default).
            base_weights: The frozen weights under adapters: bf16, int8, nf4 (QLoRA) or int4 (GPTQ). None takes the
                checkpoint's.
            loss: plain, fused (holds the logits once) or chunked (never holds them all).
            fused_kernels: Whether norms, rotary embedding and activation are fused kernels, such as Liger's.
            optimizer: adamw or adamw8bit.
            grad_dtype: bf16 or fp32.
            gpu_price: The price of one GPU-hour.

        Example:
            >>> run = opcost.load().training(
            ...     "Llama-3.1-8B", gpu="rtx_4090", lora_rank=16, base_weights="nf4", recompute="full", tokens=1e8
            ... )
            >>> run.device_memory_gb < 24
            True
        """
        case = TrainingCase(**_flags(locals()))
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

        check_choice("kind", kind, KINDS)
        if "slo" in defaults:
            defaults["slo"] = slo_texts(defaults["slo"])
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
            options: The flags of `opcost plan serving`. `slo` is as in `simulate`; `engine` and `concurrency` take
                lists. A `request_rate`, an `slo` or any of `simulate`'s traffic options makes the search simulate.

        Example:
            >>> plan = opcost.load().plan_serving("Qwen/Qwen3-8B", gpu="h100", engine="vllm", max_gpus=1)
            >>> plan.best[0]["tp"], plan.commands[0].split()[:3]
            (1, ['vllm', 'serve', 'Qwen/Qwen3-8B'])
        """
        from opcost.plan.serving.request import ServingRequest
        from opcost.plan.serving.search import plan_serving

        gpus = [gpu] if isinstance(gpu, str | Path) else list(gpu)
        prices = list(gpu_price) if isinstance(gpu_price, Sequence) else [gpu_price]
        return plan_serving(self._context, ServingRequest(model=model, gpus=gpus, gpu_prices=prices, **options))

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

        return plan_training(self._context, training_request(model, gpu, gpu_price, options))
