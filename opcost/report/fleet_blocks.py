"""What the pages of a serving plan and of a batch plan share."""

from __future__ import annotations

from collections.abc import Sequence

from opcost.plan.result import FleetPlan, Row, WorkerGroup
from opcost.plan.serving.rows import counted, describe_reuse, describe_workers, gpus_by_kind
from opcost.report.labels import part_label, settings_text
from opcost.report.page import Block, Command, Page, Script, Table

TRIAL_CAPTION = "It looks better than the winner, but by less than its uncertainty: measure it before you rely on it."
_LISTED_ADDRESSES = 4
_ROLES = {"replica": "replica", "prefill": "prefill worker", "decode": "decode worker"}


def configuration(row: Row) -> str:
    return f"{' and '.join(gpus_by_kind(row))}, {row['engine']}, {describe_workers(row)}{describe_reuse(row)}"


def margin_caption(rows: Sequence[Row]) -> str:
    """For rows that are marked with a star."""
    if not (margins := [row["margin"] for row in rows if row["margin"]]):
        return ""
    shares = dict.fromkeys(f"{margin:.0%}" for margin in (min(margins), max(margins)))
    return (
        " * Unmeasured GPUs and kernels, pipelines, DP attention and disaggregation are predicted less"
        f" surely, so they rank as if {' to '.join(shares)} worse."
    )


def workers_memory_table(workers: Sequence[WorkerGroup]) -> Table:
    header = ["role", *(f"{part_label(name)} (GB)" for name in workers[0].memory_gb), "KV cache (tokens)"]
    rows = [
        [_ROLES[each.role], *(f"{size:,.1f}" for size in each.memory_gb.values()), f"{each.kv_cache_tokens:,}"]
        for each in workers
    ]
    return Table("Memory per GPU", header, rows)


def _worker_comment(worker: WorkerGroup) -> str:
    addresses = worker.addresses
    if len(addresses) > _LISTED_ADDRESSES:
        addresses = (*addresses[: _LISTED_ADDRESSES - 1], f"and so on to {addresses[-1]}")
    comment = f"{counted(worker.count, _ROLES[worker.role])} on {counted(worker.gpus, 'GPU')}"
    if worker.count == 1:
        return f"{comment}, at {addresses[0]}"
    comment += f" each, at {', '.join(addresses)}"
    return f"{comment}. This starts the first; give each its own ports and GPUs"


def launch_script(plan: FleetPlan) -> Script:
    launch = [
        Command(f"Write {name}", f"cat > {name} <<'EOF'\n{text}\nEOF") for name, text in plan.config_files.items()
    ]
    launch += [Command(_worker_comment(worker), worker.command) for worker in plan.workers]
    if plan.router:
        launch.append(Command("The router, which clients call", plan.router))
    return Script(f"Launch with {plan.release}, the release that was priced", launch)


def fleet_page(plan: FleetPlan, blocks: Sequence[Block], lead: str) -> Page:
    hidden = ("gpus", "input_len", "output_len") if plan.inputs.get("trace") or plan.inputs["lengths"] else ("gpus",)
    settings = {name.replace("prices", "price"): value for name, value in plan.inputs.items() if name not in hidden}
    title = f"{plan.inputs['model']} on {', '.join(plan.inputs['gpus'])}"
    return Page(title, blocks, settings_text(settings), lead, plan.notes)
