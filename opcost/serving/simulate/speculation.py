"""Speculative decoding: what drafting costs. The target's wider verify step is priced as any other step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opcost.serving.step.table import Chunk, StepTable


@dataclass(frozen=True, slots=True)
class Drafter:
    """`table` is the drafter's own model. Looking up n-grams has none."""

    tokens: int
    table: StepTable | None = None

    def step_ms(self, chunks: Sequence[Chunk], decodes: int, context_len: float) -> float:
        """One pass over all the step's tokens, then one with a token a sequence for each further draft."""
        if self.table is None:
            return 0.0
        first_ms = self.table.step_ms(chunks, decodes, context_len, 1 + self.tokens)
        sequences = decodes + len(chunks)
        length = (decodes * context_len + sum(new + cached for new, cached in chunks)) / sequences
        return first_ms + (self.tokens - 1) * self.table.step_ms((), sequences, length)
