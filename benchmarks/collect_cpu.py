"""Collect on this CPU, fit, and compare the predicted prefill time with a real one in `transformers`.

    python benchmarks/collect_cpu.py [--minutes 3] [--out DIR]

Nothing is mocked. It needs the `collect` and `train` extras, `transformers`, and a machine with no other work.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import opcost

MODEL = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
# (prompts, tokens in each). Only the first is a size that collect times.
BATCHES = ((1, 128), (1, 300), (3, 150))
REPEATS = 3
TOLERANCE = 0.2


def run_opcost(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "opcost", *map(str, arguments)], check=True)


@torch.inference_mode()
def real_prefill_ms(model: LlamaForCausalLM, prompts: int, tokens: int) -> float:
    inputs = torch.randint(MODEL["vocab_size"], (prompts, tokens))
    times_ms = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        model(inputs, logits_to_keep=1)
        times_ms.append(1000 * (time.perf_counter() - started))
    return statistics.median(times_ms)


def compare(folder: Path, minutes: float) -> float:
    """Return the largest error."""
    config = folder / "small.json"
    rows = folder / "rows"
    config.write_text(json.dumps(MODEL))
    run_opcost("collect", "--device", "cpu", "--model", config, "--minutes", minutes, "--out", rows)
    run_opcost("fit", rows, "--gpu", rows / "gpu.yaml", "--base", "default", "--out", folder / "predictor")
    predictor = opcost.load(folder / "predictor")
    model = LlamaForCausalLM(LlamaConfig(**MODEL)).to(torch.bfloat16).eval()
    errors = []
    print(f"\n{'batch':>9} {'real ms':>9} {'predicted':>10} {'error':>7}")
    for prompts, tokens in BATCHES:
        real_ms = real_prefill_ms(model, prompts, tokens)
        predicted_ms = predictor.step(config, gpu="cpu", batch=prompts, input_len=tokens).prefill_ms
        errors.append(predicted_ms / real_ms - 1)
        print(f"{f'{prompts} x {tokens}':>9} {real_ms:9.0f} {predicted_ms:10.0f} {errors[-1]:+7.1%}")
    print(f"{torch.get_num_threads()} threads; load {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores.")
    return max(map(abs, errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--out", type=Path, help="Keep the rows and the predictor in this new folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        worst = compare(folder, arguments.minutes)
    if worst > TOLERANCE:
        sys.exit(f"The largest error, {worst:.0%}, is over {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
