"""What the models of export format 1 left unsaid: the names, in order, of their terms and features. Frozen."""

from __future__ import annotations

from opcost.features.matrix import BASE_FEATURES
from opcost.features.ops.declaration import Op

REVISION = 1
_TERMS = {
    ("gemm",): (
        "serial.launch serial.k_loop serial.k_split serial.quantize serial.epilogue serial.per_row compute.flops"
        " compute.row_padding compute.column_padding compute.one_tile compute.host memory.weights memory.weights_in_l2"
        " memory.input memory.output"
    ),
    ("compute_scale", "scale_matrix"): (
        "serial.launch serial.row_length compute.per_row memory.matrix memory.matrix_in_l2"
    ),
    ("context_attention",): (
        "serial.launch serial.longest_tile serial.per_head serial.per_tile serial.per_sequence serial.per_token"
        " serial.prepare serial.cache_write serial.per_kv_head compute.flops compute.diagonal_tiles memory.operands"
        " memory.operands_in_l2"
    ),
    ("generation_attention",): (
        "serial.launch serial.per_kv_head serial.per_head serial.split_setup serial.ramp_up serial.unsplit_stream"
        " serial.skipped_pages compute.flops compute.one_stream compute.short_stream compute.tile_steps"
        " compute.per_query_head memory.cache memory.cache_in_l2 memory.queries memory.reread"
    ),
    ("mla_context",): (
        "serial.launch serial.longest_tile serial.per_head serial.per_tile serial.per_sequence serial.per_token"
        " serial.prepare compute.flops compute.diagonal_tiles memory.operands memory.operands_in_l2"
    ),
    ("mla_generation",): (
        "serial.launch serial.per_kv_head serial.per_head serial.split_setup serial.ramp_up compute.flops"
        " compute.one_stream compute.short_stream compute.tile_steps memory.cache memory.cache_in_l2 memory.queries"
    ),
    ("mla_bmm",): ("serial.launch serial.per_head compute.flops memory.operands memory.operands_in_l2"),
    ("mla_context_module", "mla_generation_module", "dsa_context_module", "dsa_generation_module"): (
        "serial.launches serial.weights compute.projections compute.attention compute.head_padding compute.indexer"
        " compute.cache compute.one_stream compute.token_rows compute.head_rows memory.host"
    ),
    ("moe",): (
        "serial.launches serial.k_loop serial.expert_k_loop serial.routing serial.sorting serial.tokens"
        " serial.all_rows serial.all_activations serial.local_rows serial.hot_rows serial.activation"
        " serial.expert_tiles serial.expert_setup compute.flops compute.hot_flops compute.row_padding memory.weights"
        " memory.weights_in_l2"
    ),
    ("gdn",): (
        "serial.launch serial.per_head compute.sequential_chunks memory.operands memory.operands_in_l2"
        " memory.chunk_states"
    ),
    ("all_reduce", "nccl"): ("serial.hops serial.ramp_up compute.host memory.wire"),
}
_OWN_FEATURES = {
    ("gemm",): (
        "weight_elements input_elements tiles row_tile_fill row_alignment wave_fill wide_wave_fill tall_wave_fill"
        " aspect"
    ),
    ("compute_scale", "scale_matrix", "mla_bmm", "all_reduce", "nccl"): (""),
    ("context_attention",): ("tokens head_rows tiles wave_fill group_size kv_rows"),
    ("generation_attention",): ("streams head_rows group_size wave_fill cached_rows"),
    ("mla_context",): ("tokens head_rows tiles wave_fill"),
    ("mla_generation",): ("head_rows wave_fill"),
    ("mla_context_module", "mla_generation_module", "dsa_context_module", "dsa_generation_module"): (
        "tokens length head_rows"
    ),
    ("moe",): ("local_rows local_experts local_width rows_per_expert routed_rows expert_weights active_experts"),
    ("gdn",): ("tokens head_rows"),
}


def _names(table: dict[tuple[str, ...], str], op_name: str) -> tuple[str, ...]:
    by_op = {name: names for op_names, names in table.items() for name in op_names}
    return tuple(by_op[op_name].split())


def term_names(op_name: str) -> tuple[str, ...]:
    return _names(_TERMS, op_name)


def feature_names(op: Op, *, has_base: bool) -> tuple[str, ...]:
    names = (*op.numbers, "flops", "bytes_moved", "ridge_ratio", *_names(_OWN_FEATURES, op.name))
    return (*names, *BASE_FEATURES) if has_base else names
