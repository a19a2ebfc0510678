"""What engines, trainers and load generators call the settings that opcost has flags for."""

from __future__ import annotations

_NAMES = {
    "model": "model_path model_name_or_path",
    "kv_cache": "kv_cache_dtype",
    "weights": "quantization",
    "tp": "tensor_parallel_size tp_size tensor_parallel tensor_model_parallel_size tensor_parallel_degree",
    "pp": "pipeline_parallel_size pp_size pipeline_parallel pipeline_model_parallel_size pipeline_parallel_degree",
    "ep": "expert_parallel_size ep_size moe_expert_parallel_size expert_model_parallel_size expert_parallel_degree",
    "attention_dp": "attn_dp_size attention_dp_size",
    "token_budget": "max_num_batched_tokens chunked_prefill_size max_num_tokens",
    "chunked_prefill": "enable_chunked_prefill",
    "max_seqs": "max_num_seqs max_running_requests max_batch_size",
    "memory_fraction": (
        "gpu_memory_utilization mem_fraction_static kv_cache_free_gpu_memory_fraction free_gpu_memory_fraction"
    ),
    "kv_cache_tokens": "max_total_num_tokens max_total_tokens",
    "prefix_cache": "enable_prefix_caching enable_block_reuse",
    "draft_tokens": "num_speculative_tokens max_draft_len",
    "batch": "batch_size",
    "concurrency": "max_concurrency",
    "requests": "num_prompts num_requests request_count",
    "input_len": "isl random_input_len input_length input_sequence_length",
    "output_len": "osl random_output_len output_length output_sequence_length",
    "gpus": "world_size num_gpus",
    "seq_len": "seq_length max_seq_length sequence_length",
    "micro_batch": "micro_batch_size per_device_train_batch_size train_micro_batch_size_per_gpu local_batch_size",
    "grad_accum": "gradient_accumulation_steps",
    "cp": "context_parallel_size context_parallel_degree",
    "virtual_stages": "virtual_pipeline_model_parallel_size",
    "lora_rank": "lora_r",
    "compile": "torch_compile",
}
FLAG_BY_OPTION = {option: flag for flag, options in _NAMES.items() for option in options.split()}
# A method that only names a family of checkpoints is blank: the checkpoint's own config has the format.
_WEIGHTS_BY_METHOD = {
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16"), "int4"),
    **dict.fromkeys(("modelopt_fp8", "w8a8_fp8", "fbgemm_fp8"), "fp8"),
    **dict.fromkeys(("modelopt_fp4", "petit_nvfp4"), "nvfp4"),
    **dict.fromkeys(("auto", "modelopt", "modelopt_mixed", "compressed-tensors", "compressed_tensors", "quark"), ""),
    "gpt_oss_mxfp4": "mxfp4",
    "w8a8_int8": "int8",
}


def names_of(flag: str) -> tuple[str, ...]:
    return (flag, *_NAMES.get(flag, "").split())


def weights_format(method: str) -> str:
    """The `weights` that an engine's `quantization` stands for. Blank means the checkpoint's."""
    return _WEIGHTS_BY_METHOD.get(method.lower(), method.lower())


def cache_dtype(label: str) -> str:
    """The `kv_cache` that an engine's `kv_cache_dtype` stands for. Blank means the checkpoint's."""
    label = label.lower()
    if label == "auto":
        return ""
    return "fp8" if label.startswith("fp8") else label
