"""Show that a change leaves the answers alone: record them before it, and compare after it.

    python benchmarks/same_answers.py record outputs/answers
    python benchmarks/same_answers.py compare outputs/answers

Every figure, setting and command must agree, the figures to 1e-9. Sentences may be reworded.
"""

import argparse
import io
import json
import math
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pandas as pd

from opcost.cli.main import main as opcost

TOLERANCE = 1e-9
SENTENCES = ("notes", "verdict", "error")
SMALL = "Qwen/Qwen3-8B --gpu h100"
MOE = "Qwen/Qwen3-30B-A3B --gpu h200"
CHAT = "--input-len 2000 --input-len-std 500 --prefix-len 1200 --output-len 200 --output-len-std 80"
TRACE = "data/runs/requests/llmservingsim_rtx4090_llama-3.1-8b.csv"
CLOSED = "--search closed-form"
STORED = "--gpu h100 --predictor tests/fixtures/export_format"
QUESTIONS = {
    "serving runs": "estimate serving --runs data/runs/serving.csv",
    "other sources": "estimate serving --runs data/runs/serving_other_labs.csv",
    "start-up logs": "estimate serving --runs data/runs/memory.csv",
    "traffic runs": "simulate --runs data/runs/traffic.csv",
    "traffic on other GPUs": "simulate --runs data/runs/traffic_other_gpus.csv",
    "training runs": "estimate training --runs data/runs/training.csv",
    "training recipes": "estimate training --runs data/runs/training_recipes.csv",
    "op rows": "estimate ops data/sample/h100_vllm_gemm.csv --gpu mi300x",
    "static batches": "estimate step Qwen/Qwen3-30B-A3B --gpu h100,a100,mi300x --engine vllm,sglang --batch 1,64",
    "GPUs": "estimate serving Qwen/Qwen3-8B --gpu a100,a100_40gb,dgx_spark,b60,mi355x,t4,b200 --concurrency 300",
    "limits": f"estimate serving {MOE} --engine vllm,sglang,trtllm --max-seqs 48 --token-budget 4096 --concurrency 64",
    "one estimate": f"estimate serving {MOE} --tp 2 --ep 2 --concurrency 64 --requests 500 --gpu-price 3",
    "preemption": f"estimate serving {SMALL} --concurrency 200 --input-len 1000 --output-len 4000",
    "load curve": f"simulate {SMALL} {CHAT} --request-rate 5,20,80 --slo ttft_p99_ms=900 --gpu-price 2",
    "speculation": f"simulate {SMALL} --concurrency 16 --draft-method eagle --draft-tokens 3 --accepted-length 2.4",
    "DP attention": f"simulate {MOE} --engine sglang --attention-dp 2 --ep 2 --request-rate 20 --concurrency 30",
    "disaggregated": f"simulate {SMALL} --tp 2 --replicas 2 --prefill-workers 3 --prefill-tp 1 --request-rate 30",
    "hybrid": "simulate Qwen/Qwen3.5-27B --gpu h200 --engine sglang --kv-cache-tokens 300000 --concurrency 40",
    "training sweep": "estimate training Llama-3.1-8B --gpu h100 --gpus 8 --sharding zero1,full --tokens 1e9",
    "format 1 serving": f"estimate serving Qwen3-8B {STORED}_1 --concurrency 1,32",
    "format 1 training": f"estimate training Llama-3.2-1B {STORED}_1 --precision amp,mixed,pure",
    "format 1 compiled": f"estimate training Llama-3.2-1B {STORED}_1 --precision amp,mixed --compile",
    "format 2": f"estimate step Qwen3-8B {STORED}_2 --gpu h200",
    "format 3": f"estimate training Llama-3.2-1B {STORED}_3 --lora-rank 0,8",
    "plan for the most": f"plan serving {MOE} --max-gpus 4",
    "plan in closed form": f"plan serving {SMALL},h200 --gpu-price 2,3 --max-tpot-ms 18 {CLOSED}",
    "plan in two pools": f"plan serving {SMALL} --mode disaggregated --max-gpus 16 --max-ttft-ms 400 {CLOSED}",
    "plan for a rate": f"plan serving {SMALL},l40s --gpu-price 2.5,1 {CHAT} --request-rate 30 --slo tpot_p95_ms=40",
    "plan for a limit": f"plan serving {SMALL} --max-gpus 2 --slo tpot_ms=18",
    "plan for clients": f"plan serving {SMALL} --max-gpus 2 --concurrency 8,32 --slo tpot_p99_ms=30",
    "plan for a trace": f"plan serving {SMALL} --engine vllm --trace {TRACE} --slo ttft_p99_ms=2000",
    "plan of experts": f"plan serving {MOE} --mode disaggregated --request-rate 40 --slo tpot_ms=25",
    "training plan": "plan training Llama-3.1-70B --gpu h100,h200 --gpu-price 2,3 --gpus 64 --global-batch 256",
    "adapter plan": "plan training Llama-3.1-8B --gpu rtx_4090 --lora-rank 16 --base-weights nf4 --tokens 1e8",
}


def answer(question: str) -> object:
    """Tables are read from a file, since their JSON is rounded."""
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.csv")
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err, suppress(SystemExit):
            opcost([*question.split(), "--json", "--out", str(rows)])
        if not rows.exists():
            sys.exit(f"opcost {question}\n{err.getvalue()}")
        result = json.loads(out.getvalue())
        return pd.read_csv(rows).to_dict("records") if "errors" in result else result


def leaves(value: object, place: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in SENTENCES:
                yield from leaves(member, f"{place}/{key}")
    elif value is not None and value == value:
        yield place, value


def agree(before: object, after: object) -> bool:
    if isinstance(before, int | float) and isinstance(after, int | float):
        return math.isclose(before, after, rel_tol=TOLERANCE, abs_tol=1e-12)
    return before == after


def differences(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """One line for each kind of value that changed or is gone. A new value is no difference."""
    counts = Counter[str]()
    examples = {}
    for place, value in before.items():
        if not agree(value, after.get(place)):
            kind = re.sub(r"/\d+", "", place)
            counts[kind] += 1
            examples.setdefault(kind, f"{value!r} became {after.get(place)!r}")
    return [f"  {kind} ({count}): {examples[kind]}" for kind, count in counts.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the questions' names")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    changed = False
    for name in filter(re.compile(arguments.only).search, QUESTIONS):
        values = dict(leaves(answer(QUESTIONS[name])))
        file = arguments.folder / f"{name}.json"
        if arguments.action == "record":
            file.write_text(json.dumps(values))
        lines = differences(json.loads(file.read_text()), values)
        changed |= bool(lines)
        print(f"{name}: {len(values):,} values", *lines, sep="\n", flush=True)
    sys.exit(changed)


if __name__ == "__main__":
    main()
