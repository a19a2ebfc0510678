"""The real routers' cache-aware policy, against the simulator's."""

from collections import Counter
from types import SimpleNamespace

import pytest

from opcost.serving.simulate.request import Request
from opcost.serving.simulate.routers import PrefixTree, RouterSettings

WORKERS = 4
# Each prompt as (its family, the tokens that it shares with that, its length). No request ends.
GROWING_SESSIONS = [(session, 400 + 90 * turn, 400 + 90 * turn) for turn in range(2) for session in range(7)]
SCENARIOS = {
    "sessions, one of them long": [(9, 9000, 9000), *GROWING_SESSIONS],
    "a hot prefix": [(0, 300, 400)] * 70,
    "a prefix below the threshold": [(0, 100, 400)] * 12,
    "a prefix just above it": [(0, 130, 400)] * 12,
}


def text(row, family, shared_len, length):
    return (
        chr(ord("A") + family) * shared_len
        + f"{chr(ord('0') + row % 10)}{row // 10}".ljust(length, "z")[: length - shared_len]
    )


def our_choices(prompts):
    workers = [SimpleNamespace(ranks=[()], number=number) for number in range(WORKERS)]
    router = PrefixTree(workers, RouterSettings())
    requests = (
        Request(row, length, 1, ((family, shared),), 0.0) for row, (family, shared, length) in enumerate(prompts)
    )
    return [router.route(request)[0].number for request in requests]


def loads_after_each(choices):
    """Which of several idle workers is chosen is chance, so the workers' names are left out."""
    return [sorted(Counter(choices[: count + 1]).values()) for count in range(len(choices))]


def moves(prompts, choices):
    """How many prompts go elsewhere than the first of their family."""
    homes = {}
    return sum(homes.setdefault(prompt[0], choice) != choice for prompt, choice in zip(prompts, choices, strict=True))


@pytest.mark.parametrize("package", ["sglang_router", "vllm_router"])
def test_the_simulator_routes_as_the_router_does(ask, package):
    questions = [
        {"package": package, "workers": WORKERS, "prompts": [text(row, *each) for row, each in enumerate(prompts)]}
        for prompts in SCENARIOS.values()
    ]
    for (name, prompts), theirs in zip(SCENARIOS.items(), ask("engines", "route_prompts", questions), strict=True):
        ours = our_choices(prompts)
        assert loads_after_each(ours)[:8] == loads_after_each(theirs)[:8], name
        assert moves(prompts, ours) == moves(prompts, theirs), name
