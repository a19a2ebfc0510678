"""The op figures of docs/accuracy.md that the pipeline does not give.

    python benchmarks/op_accuracy.py peer         errors on hidden rows, and their ratio to the peer's (5 CPU-minutes)
    python benchmarks/op_accuracy.py geometries   ranges for GPU counts and head counts that a table lacks (2)

peer_op_errors.csv records the errors of aiconfigurator 0.12.0's interpolation when it was given the same rows and asked
for the same hidden ones. The peer is not run here, so the draws below must not change.
"""

from __future__ import annotations

import argparse
import zipfile
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd

from opcost.files.gpu_specs import find_gpu
from opcost.files.op_tables.rows import ParsedTable, TableDefaults, parse_op_table
from opcost.files.op_tables.tables import OpTable, QualityReport, build_tables, measured_parts
from opcost.files.sheet import Sheet
from opcost.models.training import MAX_SCORED_ROWS, Recipe, fit_with_ranges
from opcost.pipeline.config import compose_config
from opcost.pipeline.ops.table_fits import score_rows
from opcost.pipeline.stages.fetch import cached_wheel

SEED = 0
PEER_LANE = "h200_sxm/{family}/trtllm/1.3.0rc20"
NOT_SHAPE = ("latency", "power", "power_limit", "tp_size")
HEADS = ["num_heads", "num_key_value_heads"]


@dataclass(frozen=True)
class PeerTable:
    family: str
    size: str
    geometry: list[str]


PEER_TABLES = {
    "gemm": PeerTable("gemm", "m", ["n", "k"]),
    "context_attention": PeerTable("attention", "isl", HEADS),
    "generation_attention": PeerTable("attention", "step", HEADS),
    "context_mla": PeerTable("mla", "isl", ["num_heads"]),
    "moe": PeerTable("moe", "num_tokens", ["hidden_size", "inter_size", "topk", "num_experts"]),
}
# Each is (folder, table, the column whose values are hidden in turn).
FEW_GEOMETRIES = [
    ("h100_sxm/comm/vllm/0.24.0", "custom_allreduce", "num_gpus"),
    ("b200_sxm/comm/sglang/0.5.14", "custom_allreduce", "num_gpus"),
    ("h200_sxm/comm/trtllm/1.3.0rc20", "custom_allreduce", "num_gpus"),
    ("h100_sxm/comm/nccl/2.23", "nccl", "num_gpus"),
    ("h200_sxm/mla/trtllm/1.3.0rc20", "generation_mla", "num_heads"),
    ("b200_sxm/mla/sglang/0.5.14", "generation_mla", "num_heads"),
]


def public_rows(wheel: zipfile.ZipFile, folder: str, table: str) -> pd.DataFrame:
    return pd.read_parquet(BytesIO(wheel.read(f"aiconfigurator_core/systems/data/{folder}/{table}_perf.parquet")))


def parse(rows: pd.DataFrame, folder: str) -> ParsedTable:
    return parse_op_table(Sheet(folder, rows), TableDefaults(gpu=find_gpu(folder.split("/")[0])))


def clean_table(rows: pd.DataFrame, folder: str) -> OpTable:
    report = QualityReport()
    return build_tables(measured_parts(parse(rows, folder), report), report)[0]


def hide_groups(rows: pd.DataFrame, columns: list[str], share: float) -> pd.Series:
    number = rows.groupby(columns, dropna=False).ngroup()
    groups = number.nunique()
    return number.isin(np.random.default_rng(SEED).choice(groups, max(1, round(share * groups)), replace=False))


def hidden_from_both(rows: pd.DataFrame, table: PeerTable, split: str) -> pd.Series:
    """The splits of `opcost.models.splits`, drawn on the file's own rows and columns, as the peer's were."""
    sizes = rows[table.size]
    shape = [name for name in rows.columns if name not in NOT_SHAPE]
    match split:
        case "random":
            return hide_groups(rows, shape, 0.2)
        case "sparse":
            return hide_groups(rows, shape, 0.95)
        case "shapes":
            return hide_groups(rows, table.geometry, 0.2)
        case "offgrid":
            return sizes.isin(np.unique(sizes)[1:-1:3])
        case _:
            return sizes > sizes.max() / 4


def against_peer(wheel: zipfile.ZipFile) -> None:
    peer = pd.read_csv(Path(__file__).with_name("peer_op_errors.csv"))
    # With 5% of the shapes, opcost is held to what the peer does with 80%.
    peer = pd.concat([peer, peer[peer.split == "random"].assign(split="sparse")], ignore_index=True)
    scores = []
    for split, name in zip(peer.split, peer.table, strict=True):
        folder = PEER_LANE.format(family=PEER_TABLES[name].family)
        rows = public_rows(wheel, folder, name)
        hidden = hidden_from_both(rows, PEER_TABLES[name], split)
        asked = rows[hidden].sample(min(MAX_SCORED_ROWS, hidden.sum()), random_state=SEED)
        seen = clean_table(rows[~hidden], folder)
        model = fit_with_ranges(seen, Recipe(seed=SEED)).model
        scores.append(score_rows(seen, parse(asked, folder).parts[0].rows, model.predict))
        print(split, name, *scores[-1].values(), flush=True)
    both = peer.merge(pd.DataFrame(scores), left_index=True, right_index=True, suffixes=("_peer", ""))
    ratio = both.mean_error_pct / both.mean_error_pct_peer
    print(both.to_string(index=False))
    print(f"Geometric mean of the ratios: {np.exp(np.log(ratio).mean()):.3f}.")
    print(f"Ahead in {(ratio < 1).sum()} of {len(ratio)}.")
    print(f"Mean of the offgrid errors: {both.mean_error_pct[both.split == 'offgrid'].mean():.2f}%.")


def unseen_geometries(wheel: zipfile.ZipFile) -> None:
    scores = []
    for folder, name, column in FEW_GEOMETRIES:
        table = clean_table(public_rows(wheel, folder, name), folder)
        for value in np.unique(table.rows[column]):
            hidden = table.rows[column] == value
            model = fit_with_ranges(replace(table, rows=table.rows[~hidden]), Recipe(seed=SEED)).model
            scores.append({"op": table.op.name, **score_rows(table, table.rows[hidden], model.predict)})
            print(table.name, column, int(value), scores[-1], flush=True)
    print(pd.DataFrame(scores).groupby("op").mean().round(1).to_string())


def main() -> None:
    figures = {"peer": against_peer, "geometries": unseen_geometries}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", choices=figures)
    chosen = figures[parser.parse_args().figures]
    with zipfile.ZipFile(cached_wheel(compose_config([]).data.wheel, None)) as wheel:
        chosen(wheel)


if __name__ == "__main__":
    main()
