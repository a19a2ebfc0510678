"""`opcost estimate step` and `opcost estimate serving`."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

from opcost.cli import options as o
from opcost.cli.explain import Explain, show_explained
from opcost.cli.output import Destination
from opcost.errors import InputError
from opcost.features.engine_names import engine_name
from opcost.predictor import load, open_context
from opcost.spec.cases import check_count

_NAME_LISTS = ("gpu", "engine", "engine_version", "weights", "kv_cache")
_COUNT_LISTS = ("tp", "pp", "ep", "attention_dp", "batch", "concurrency", "input_len", "output_len")
_MAX_PAIRINGS = 100_000


def _listed(text: str, default: object = None) -> Any:
    return o.option(f"{text} Several, with commas, are compared.", default)


Gpus = Annotated[str | None, _listed("A name from `opcost list gpus`, an alias such as h100, or a spec file.")]
Engines = Annotated[str | None, _listed("vllm, sglang or trtllm.", "vllm")]
Tps = Annotated[str | None, _listed("Tensor-parallel size.")]
Pps = Annotated[str | None, _listed("Pipeline-parallel size.")]
Eps = Annotated[str | None, _listed("Expert-parallel size; it divides tp x attention-dp.")]
AttentionDps = Annotated[str | None, _listed("Attention-data-parallel groups, each of tp GPUs.")]
InputLens = Annotated[str | None, _listed("Prompt tokens.", 1024)]


def answer(
    kind: str, flags: dict[str, Any], predictor: str | None, runs: Path | None, to: Destination, explain: bool = False
) -> None:
    if explain:
        show_explained(kind, flags, predictor, to)
        return
    if runs is not None:
        from opcost.cli.many import estimate_runs

        estimate_runs(open_context(predictor), kind, runs, flags, to)
        return
    o.require_model_and_gpu(flags)
    to.show_estimate(getattr(load(predictor), kind)(**flags))


def _choices(flags: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """For each flag, the settings that it lists. A GPU and its price are one setting."""
    values = {name: [value] for name, value in flags.items()}
    for name, text in flags.items():
        if name in _COUNT_LISTS:
            values[name] = o.comma_list(name, text, int)
        elif name == "gpu_price":
            values[name] = o.comma_list(name, text, float)
        elif name in _NAME_LISTS and "," in text and not Path(text).is_file():
            values[name] = o.comma_list(name, text)
    choices = []
    if len(values.get("gpu", [])) > 1 and "gpu_price" in values:
        gpus = values.pop("gpu")
        prices = values.pop("gpu_price")
        if len(prices) != len(gpus):
            raise InputError(f"--gpu names {len(gpus)} GPUs, so --gpu-price needs as many prices, not {len(prices)}.")
        choices.append([{"gpu": gpu, "gpu_price": price} for gpu, price in zip(gpus, prices, strict=True)])
    for engine in values.get("engine", []):
        engine_name(engine)  # a slip in a list should stop the command, not leave a row blank
    for name in values.keys() & _COUNT_LISTS:
        for count in values[name]:
            check_count(name, count)
    return choices + [[{name: value} for value in listed] for name, listed in values.items()]


def _answer_lists(
    kind: str, flags: dict[str, Any], predictor: str | None, runs: Path | None, to: Destination, explain: bool
) -> None:
    """One estimate, or where flags list several values, a table with every pairing of them."""
    choices = _choices(flags)
    shared = {name: value for choice in choices if len(choice) == 1 for name, value in choice[0].items()}
    varied = [choice for choice in choices if len(choice) > 1]
    if not varied:
        answer(kind, shared, predictor, runs, to, explain)
        return
    if explain:
        raise InputError("--explain shows one estimate, so give each flag one value.")
    if runs is not None:
        flag = next(iter(varied[0][0])).replace("_", "-")
        raise InputError(f"--{flag} lists several values, but with --runs a flag gives one for every row.")
    o.require_model_and_gpu(flags)
    if (count := prod(map(len, varied))) > _MAX_PAIRINGS:
        raise InputError(f"the lists make {count:,} pairings; at most {_MAX_PAIRINGS:,} are answered. Use --runs.")

    import pandas as pd

    from opcost.cli.many import estimate_table

    rows = [{name: value for setting in pairing for name, value in setting.items()} for pairing in product(*varied)]
    estimate_table(open_context(predictor), kind, pd.DataFrame(rows), shared, to)


def step(
    model: o.Model = None,
    gpu: Gpus = None,
    engine: Engines = None,
    engine_version: o.EngineVersion = None,
    weights: o.Weights = None,
    kv_cache: o.KvCache = None,
    tp: Tps = None,
    pp: Pps = None,
    ep: Eps = None,
    attention_dp: AttentionDps = None,
    batch: Annotated[str | None, _listed("Sequences in the batch.", 1)] = None,
    input_len: InputLens = None,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
    explain: Explain = False,
) -> None:
    """A static batch: prefill_ms for all its prompts, and decode_ms for the next token."""
    _answer_lists("step", o.given(locals()), predictor, runs, Destination(as_json, out, report, runs), explain)


def serving(
    model: o.Model = None,
    gpu: Gpus = None,
    engine: Engines = None,
    engine_version: o.EngineVersion = None,
    weights: o.Weights = None,
    kv_cache: o.KvCache = None,
    tp: Tps = None,
    pp: Pps = None,
    ep: Eps = None,
    attention_dp: AttentionDps = None,
    concurrency: Annotated[str | None, _listed("Clients that each send a new request when the last one ends.")] = None,
    requests: Annotated[
        int | None, o.option("Requests in the whole run. The fewer, the more its opening burst counts.")
    ] = None,
    input_len: InputLens = None,
    output_len: Annotated[str | None, _listed("Generated tokens.", 256)] = None,
    token_budget: o.TokenBudget = None,
    chunked_prefill: o.ChunkedPrefill = None,
    max_seqs: o.MaxSeqs = None,
    memory_fraction: o.MemoryFraction = None,
    gpu_price: Annotated[str | None, o.option("The price of one GPU for an hour; one for each --gpu.")] = None,
    predictor: o.PredictorFolder = None,
    runs: o.Runs = None,
    out: o.Out = None,
    report: o.Report = None,
    as_json: o.Json = False,
    explain: Explain = False,
) -> None:
    """Steady load: mean TTFT and TPOT, throughput, memory and cost."""
    _answer_lists("serving", o.given(locals()), predictor, runs, Destination(as_json, out, report, runs), explain)
