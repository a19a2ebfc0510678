"""Plan a batch: the closed form bounds each design's cost, short runs rank them, and a settled run prices them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from opcost.context import Context
from opcost.errors import DoesNotFitError
from opcost.interruption import INTERRUPTED_NOTE, is_interrupted
from opcost.money import against_api
from opcost.parallel import in_parallel
from opcost.plan.batch.request import BATCH_FLAGS
from opcost.plan.batch.trials import BatchTrials, Job, Settled
from opcost.plan.result import BatchPlan, Row
from opcost.plan.serving.bill import api_cost_per_request
from opcost.plan.serving.commands import start_of
from opcost.plan.serving.designer import Designer
from opcost.plan.serving.designs import Design
from opcost.plan.serving.request import ServingRequest
from opcost.plan.serving.rows import PlanRow, counted, describe_fleet
from opcost.plan.serving.search import saved_flags, surveyed
from opcost.plan.serving.space import too_few_gpus
from opcost.progress import progress
from opcost.serving.description import deployment_notes
from opcost.spec.search import MAX_GPUS, BatchSearch

# A design that is further behind the best on its GPU keeps its usual settings.
_TUNABLE = 1.1
_MOST_DESIGNS_PER_GPU = 40
_ROOM_TO_MENTION = 1.5


def _least_cost(trials: BatchTrials, design: Design) -> float:
    return design.choice.cost * trials.search.requests / design.ceiling.most_per_s / 3600


def _most_per_s(trials: BatchTrials, design: Design) -> float:
    return trials.counts(design)[-1] * design.ceiling.most_per_s


def _sketches(trials: BatchTrials, designs: Sequence[Design]) -> list[Job]:
    """Of one kind of GPU, best first. It ends when no design that is left could make the list."""
    needed_per_s = trials.search.requests / 3600 / (trials.search.deadline_h or math.inf)
    hopeful = [each for each in designs if _most_per_s(trials, each) >= needed_per_s]
    hopeful.sort(key=lambda each: _least_cost(trials, each) * each.doubt)
    tried = hopeful[:_MOST_DESIGNS_PER_GPU] or [max(designs, key=lambda each: _most_per_s(trials, each) / each.doubt)]
    shared = [part for each in tried for part in (each.choice, each.ceiling)]
    jobs: list[Job] = []
    with closing(in_parallel(trials.sketch, tried, shared)) as answers:
        for place, job in enumerate(progress(answers, len(tried), f"Simulating designs on {tried[0].gpu}"), start=1):
            jobs = sorted([*jobs, *filter(None, [job])], key=lambda each: each.order)
            last = jobs[trials.search.top - 1 : trials.search.top]
            hopes = [(1, _least_cost(trials, each) * each.doubt) for each in tried[place : place + 1]]
            if is_interrupted() or (last and hopes and hopes[0] > last[0].order):
                break
    return jobs


def _shortlist(trials: BatchTrials, designs: Sequence[Design]) -> list[Job]:
    """The list, the best on each kind of GPU, and the one that looks cheapest on paper."""
    gpus = dict.fromkeys(each.gpu for each in designs)
    by_gpu = [_sketches(trials, [each for each in designs if each.gpu == gpu]) for gpu in gpus]
    jobs = sorted((job for its_jobs in by_gpu for job in its_jobs), key=lambda each: each.order)
    if not jobs:
        raise DoesNotFitError(f"no deployment can serve this batch: {trials.refusal(designs[0])}.")
    leaders = [its_jobs[0] for its_jobs in by_gpu if its_jobs]
    on_paper = min(jobs, key=lambda each: (each.order[0], each.cost))
    return list(dict.fromkeys([*jobs[: trials.search.top], *leaders, on_paper]))


def _too_late(trials: BatchTrials, late: Sequence[Settled]) -> DoesNotFitError:
    search = trials.search
    quickest = min(late, key=lambda each: each.job.lateness)
    row = trials.row(quickest, quickest.job.replicas).flat
    slow_end = " at the slow end" * search.pessimistic
    message = (
        f"nothing ends within --deadline-h {search.deadline_h:g}: {describe_fleet(row)} takes"
        f" {row['hours_high' if search.pessimistic else 'hours']:,.4g} hours{slow_end}."
    )
    design = quickest.job.design
    larger = trials.settled(design, range(1, MAX_GPUS // design.choice.gpus + 1)).job
    if larger.lateness > 1:
        return DoesNotFitError(f"{message} Not even {MAX_GPUS:,} GPUs would do.")
    gpus = larger.replicas * design.choice.gpus
    remedies = [f"--max-gpus {gpus}"] * (gpus > search.max_gpus)
    if (cost_per_hour := larger.cost / larger.hours) > (trials.request.hourly_budget or math.inf):
        remedies.append(f"--slo cost_per_hour={math.ceil(100 * cost_per_hour) / 100:g}")
    if trials.request.pinned("replicas") or not remedies:
        remedies.append(f"--replicas {larger.replicas}")
    return DoesNotFitError(f"{message} It would with {counted(gpus, 'GPU')}: give {' and '.join(remedies)}.")


def _ranked(trials: BatchTrials, designs: Sequence[Design]) -> list[Settled]:
    jobs = _shortlist(trials, designs)
    best_on = {job.design.gpu: job for job in sorted(jobs, key=lambda each: each.order, reverse=True)}

    def tuned(job: Job) -> Job:
        is_close = job.standing <= _TUNABLE * best_on[job.design.gpu].standing
        return trials.tuned(job) if is_close and not is_interrupted() else job

    shared = [part for job in jobs for part in (job.design.choice, job.design.ceiling)]
    jobs = list(progress(in_parallel(tuned, jobs, shared), len(jobs), "Trying other budgets and caps"))
    settled = [trials.settled(job.design) for job in progress(jobs, len(jobs), "Simulating what is shown")]
    if not (in_time := [each for each in settled if each.job.lateness <= 1]):
        raise KeyboardInterrupt if is_interrupted() else _too_late(trials, settled)
    return sorted(in_time, key=lambda each: each.job.order)


def _other_sizes(trials: BatchTrials, winner: Settled) -> list[PlanRow]:
    counts = trials.counts(winner.job.design)
    doublings = (2**power for power in range(counts[-1].bit_length()))
    sizes = {winner.job.replicas, counts[-1], *filter(counts.__contains__, doublings)}
    return [trials.row(winner, replicas) for replicas in sorted(sizes)]


def _against_api(trials: BatchTrials, winner: Row) -> dict[str, Any]:
    if not trials.request.api.api_price:
        return {}
    # A prefix is not yet cached when it first comes.
    uses = trials.search.requests / trials.request.base.prefix_count
    demand = replace(trials.demand, shared_len=trials.demand.shared_len * (1 + math.expm1(-uses) / uses))
    per_request = api_cost_per_request(trials.request, demand)
    rate_per_s = winner["requests_per_s"]
    costs = against_api(per_request, rate_per_s, winner.get("cost_per_hour"), rate_per_s)
    return {"api_cost": per_request * trials.search.requests, **costs}


def _notes(trials: BatchTrials, winner: Settled) -> Iterator[str]:
    design = winner.job.design
    placement = design.choice.placement
    yield from [INTERRUPTED_NOTE] * is_interrupted()
    yield from winner.pace.scenario.traffic.notes
    yield "the hours leave out loading the model, and assume that every replica always has requests waiting."
    room = design.choice.flooded().max_sequences[0] / placement.layout.attention_dp
    if room > _ROOM_TO_MENTION * design.max_seqs and not (trials.request.pinned("max_seqs") or trials.demand.is_pooled):
        yield (
            f"the KV cache has room for more than {design.max_seqs:,} sequences, so a larger --max-seqs may cost less."
            " Caps above the engine's own are not searched."
        )
    yield from deployment_notes(trials.context.bank, placement)


def plan_batch(context: Context, search: BatchSearch, request: ServingRequest) -> BatchPlan:
    request, demand, space = surveyed(context, request)
    trials = BatchTrials(context, search, request, demand)
    offered = Designer(context, request, demand, space).designs()
    if is_interrupted():
        raise KeyboardInterrupt
    if not (designs := [each for each in offered if trials.counts(each)]):
        raise too_few_gpus(request)
    ranked = _ranked(trials, designs)
    winner, *others = (trials.row(each, each.job.replicas) for each in ranked)
    api = _against_api(trials, winner.flat)
    rows = [{**winner.flat, **api}, *(row.flat for row in others)]
    on_paper = min(rows, key=lambda row: row.get("cost", row["gpu_hours"]))
    start = start_of(winner, demand)
    best_per_gpu = {gpu: next((row for row in rows if row["gpu"] == gpu), None) for gpu in space.gpu_names}
    notes = [*_notes(trials, ranked[0]), *start.notes, *space.notes]
    verdict = "ends in time with the GPUs allowed" if search.deadline_h else "qualifies"
    notes += [f"nothing on {gpu} {verdict}." for gpu, row in best_per_gpu.items() if not row]
    inputs = {name: value for name, value in request.inputs.items() if name in BATCH_FLAGS or name == "gpu_prices"}
    return BatchPlan(
        inputs={**inputs, **vars(search), "model": rows[0]["model"], "gpus": space.gpu_names},
        best=tuple(rows[: search.top]),
        frontier=tuple(rows[0] if row.flat == winner.flat else row.flat for row in _other_sizes(trials, ranked[0])),
        searched=len(designs),
        qualified=len(ranked),
        notes=tuple(dict.fromkeys(notes)),
        config=saved_flags(request, winner) | {"requests": search.requests},
        ranked_by="cost" if request.has_prices else "gpu_hours",
        best_per_gpu=tuple(row for row in rows if row in best_per_gpu.values()),
        worth_a_trial=() if on_paper is rows[0] else (on_paper,),
        **start.plan_fields,
        **api,
    )
