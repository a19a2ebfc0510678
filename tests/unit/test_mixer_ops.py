import pandas as pd
import pytest

from opcost import InputError
from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import TableDefaults, label_groups, parse_op_table
from opcost.files.sheet import Sheet


def read(row):
    (part,) = parse_op_table(Sheet("rows", pd.DataFrame([row])), TableDefaults(gpu=find_gpu("h100"))).parts
    ((_, shape),) = label_groups(part.op, part.rows)
    return part.op, shape


@pytest.mark.parametrize(
    ("kernel", "part"),
    [("causal_conv1d_fn_qkv3", "convolution"), ("flashkda_fwd", "recurrence"), ("fused_kda_decode", "fused")],
)
def test_a_kernel_that_does_several_parts_of_delta_attention_is_not_added_to_them(kernel, part):
    row = {"op_name": "kda", "phase": "generation", "batch_size": 1, "num_v_heads": 8, "kernel_source": kernel}
    assert read(row)[1]["part"] == part


def test_a_delta_net_table_without_an_op_name_is_still_a_delta_net():
    assert read({"phase": "context", "batch_size": 1, "num_k_heads": 2, "num_v_heads": 4})[0].name == "gdn"


def test_a_mamba_scan_is_not_taken_for_the_convolution():
    row = {"phase": "context", "batch_size": 1, "nheads": 64, "n_groups": 8, "d_state": 128}
    _, shape = read(row | {"kernel_source": "mamba_chunk_scan_combined"})
    assert (shape["part"], shape["channels"]) == ("scan", 64 * 64 + 2 * 8 * 128)


def test_compressed_attention_takes_its_widths_from_the_models_heads():
    row = {"op_name": "dsv4_csa_generation_module", "batch_size": 1, "step": 9, "compress_ratio": 4}
    row |= {"gemm_type": "fp8_block", "num_heads": 16}
    assert read(row | {"tp_size": 4})[1]["hidden_size"] == 4096
    assert read(row | {"tp_size": 8})[1]["hidden_size"] == 7168
    with pytest.raises(InputError, match="names no known model"):
        read(row)
