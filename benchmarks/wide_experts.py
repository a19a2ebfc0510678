"""Predict what LMSYS measured with DeepSeek-V3 on nodes of eight H100s.

The figures are from "Deploying DeepSeek with PD Disaggregation and Large-Scale Expert Parallelism on 96 H100 GPUs",
lmsys.org/blog/2025-05-05-large-scale-ep.
"""

from __future__ import annotations

import opcost

NODE_GPUS = 8
PREFILL_TOKENS_A_GPU = 16_384
# Tokens a second on one node, by the prompts' length.
PREFILL = {1024: 57_674, 2048: 54_543, 4096: 50_302}
DECODE = 22_282
# What overlap gains in decode, by the sequences on a GPU.
OVERLAP_GAINS = {32: -0.27, 256: 0.255}


def main() -> None:
    predictor = opcost.load()

    def step(gpus: int, batch_a_gpu: int, input_len: int, *, overlap: bool = True):
        return predictor.step(
            "deepseek-ai/DeepSeek-V3",
            gpu="h100",
            engine="sglang",
            attention_dp=gpus,
            ep=gpus,
            expert_exchange="deepep",
            redundant_experts=32,
            batch_overlap=overlap,
            batch=gpus * batch_a_gpu,
            input_len=input_len,
        )

    print("| Tokens/s on a node | Published | opcost |\n| --- | --- | --- |")
    for input_len, published in PREFILL.items():
        prefill_ms = step(32, PREFILL_TOKENS_A_GPU // input_len, input_len).prefill_ms
        tokens_per_s = 1000 * NODE_GPUS * PREFILL_TOKENS_A_GPU / prefill_ms
        print(f"| Prefill of {input_len:,} tokens on 32 GPUs | {published:,} | {tokens_per_s:,.0f} |")
    tokens_per_s = 1000 * NODE_GPUS * 256 / step(72, 256, 2000).decode_ms
    print(f"| Decode on 72 GPUs, with 256 sequences each | {DECODE:,} | {tokens_per_s:,.0f} |")
    for batch, published_gain in OVERLAP_GAINS.items():
        gain = step(72, batch, 2000, overlap=False).decode_ms / step(72, batch, 2000).decode_ms - 1
        print(f"| What overlap gains at {batch} sequences | {published_gain:+.0%} | {gain:+.0%} |")


if __name__ == "__main__":
    main()
