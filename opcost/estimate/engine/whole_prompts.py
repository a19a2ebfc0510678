"""The token budget of an engine that does not chunk prompts. A step must hold a whole one beside all that decodes."""

from __future__ import annotations

from opcost.estimate.engine.rules import ENGINE_RULES
from opcost.estimate.forward.deployment import Deployment

# Tokens of a step that are kept for the sequences that decode.
DECODING_ROOM = 256


def over_budget(deployment: Deployment, token_budget: int) -> str:
    return (
        f"over the token budget of {token_budget:,}: {deployment.source.engine} does not chunk prompts,"
        " so raise --token-budget"
    )


def roomy_budget(token_budget: int, longest_prompt: int, decoding_tokens: float) -> int:
    """With less, the longest prompt waits until every running sequence has ended."""
    return max(token_budget, longest_prompt + min(round(decoding_tokens), DECODING_ROOM))


def raised_budget_note(deployment: Deployment, token_budget: int, raised_to: int) -> str:
    return (
        f"start {ENGINE_RULES[deployment.source.engine].title} with a token budget of {raised_to:,}, as here. A step"
        f" must hold a whole prompt beside the sequences that decode, and {token_budget:,} tokens do not."
    )
