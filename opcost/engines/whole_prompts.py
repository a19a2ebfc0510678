"""The token budget of an engine that does not chunk prompts. A step must hold a whole one beside all that decodes."""

from __future__ import annotations

from typing import TypeVar

from opcost.engines.interface import SchedulerRules
from opcost.engines.placement import Placement
from opcost.engines.rules import engine_of
from opcost.features.ops.declaration import Floats, Ints

_Tokens = TypeVar("_Tokens", int, Ints, Floats)

# Tokens of a step that are kept for the sequences that decode.
DECODING_ROOM = 256


def whole_tokens(rules: SchedulerRules, input_len: _Tokens, output_len: _Tokens) -> _Tokens:
    """The tokens of a request that one step must be able to hold."""
    return input_len + output_len if rules.budget_bounds_context else input_len


def over_budget(placement: Placement, token_budget: int) -> str:
    return (
        f"over the token budget of {token_budget:,}: {placement.runtime.engine} does not chunk prompts here,"
        " so raise --token-budget or give --chunked-prefill"
    )


def roomy_budget(token_budget: int, longest_prompt: int, decoding_tokens: float) -> int:
    """With less, the longest prompt waits until every running sequence has ended."""
    return max(token_budget, longest_prompt + min(round(decoding_tokens), DECODING_ROOM))


def raised_budget_note(placement: Placement, token_budget: int, raised_to: int) -> str:
    return (
        f"start {engine_of(placement).title} with a token budget of {raised_to:,}, as here. A step"
        f" must hold a whole prompt beside the sequences that decode, and {token_budget:,} tokens do not."
    )
