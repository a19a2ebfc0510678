"""Hold `plan batch` against simulating all of its 200,000 requests, and time it for few requests and for many.

python benchmarks/batch_plans.py
"""

import time

import opcost

REQUESTS = 200_000
SPREAD = {"input_len": 2000, "input_len_std": 1500, "output_len": 300, "output_len_std": 300}
# A model, a GPU, and the other arguments.
CASES = {
    "equal lengths": ("Qwen3-8B", "h100", {"input_len": 1000, "output_len": 200}),
    "equal lengths, SGLang": ("Qwen3-8B", "h100", {"input_len": 4000, "output_len": 500, "engine": "sglang"}),
    "equal lengths, TensorRT-LLM": ("Qwen3-8B", "l40s", {"input_len": 500, "output_len": 500, "engine": "trtllm"}),
    "long tails": ("Qwen3-32B-FP8", "h100", SPREAD),
    "long answers, a full cache": ("Llama-3.1-8B", "l4", {"input_len": 300, "output_len": 1500, "output_len_std": 900}),
    "shared prefixes": ("Qwen3-8B", "h100", {"input_len": 3000, "prefix_len": 2500, "prefix_count": 200}),
    "a deadline, 40 replicas or so": ("Qwen3-8B", "h100", SPREAD | {"deadline_h": 0.15, "max_gpus": 64, "tp": 1}),
    "a deadline of a minute": ("Qwen3-8B", "h100", SPREAD | {"deadline_h": 1 / 60, "max_gpus": 1024, "tp": 1}),
    "experts": ("Qwen3-30B-A3B", "h200", SPREAD),
    "DP attention": ("DeepSeek-V3", "h200", SPREAD | {"attention_dp": 8, "ep": 8, "engine": "sglang"}),
    "a pipeline": ("Llama-3.3-70B-Instruct", "h100", SPREAD | {"pp": 2, "tp": 2, "engine": "vllm"}),
    "embeddings": ("Qwen3-Embedding-0.6B", "l4", {"input_len": 400, "input_len_std": 200}),
}


def planning_s(requests: int) -> float:
    start = time.perf_counter()
    opcost.load().plan_batch("Qwen3-8B", gpu="h100", requests=requests, **SPREAD)
    return time.perf_counter() - start


def main() -> None:
    predictor = opcost.load()
    for name, (model, gpu, flags) in CASES.items():
        plan = predictor.plan_batch(model, gpu=gpu, requests=REQUESTS, **flags)
        whole_h = predictor.simulate(**plan.config).duration_s / 3600
        winner = plan.best[0]
        print(f"{name}: {winner['total_gpus']} GPUs, {whole_h:.4g} h whole, {winner['hours'] / whole_h - 1:+.1%}")
    few_s, many_s = (min(planning_s(requests) for _ in range(3)) for requests in (10**4, 10**8))
    print(f"10,000 requests: {few_s:.2f} s; 100,000,000: {many_s:.2f} s; ratio {many_s / few_s:.2f}")


if __name__ == "__main__":
    main()
