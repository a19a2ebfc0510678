"""Speculative decoding: what drafting costs. The target's wider verify step is priced as any other step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opcost.architectures.attention import Attention, LatentAttention
from opcost.architectures.layers import Architecture, Layer, Mlp
from opcost.architectures.weight_formats import Quantization
from opcost.serving.step.table import Chunk, StepTable

# EAGLE-3 heads draft from the commonest tokens only.
_EAGLE_VOCABULARY = 32_000
_USUAL_MLP_WIDTHS = 3.5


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


def drafter_architecture(target: Architecture, method: str) -> Architecture:
    """One layer and an output head. MTP's layer is like the target's own; EAGLE's is dense and in bf16."""
    layers = [layer for layer, _ in target.layers]
    attending = [layer for layer in layers if isinstance(layer.mixer, Attention | LatentAttention)] or layers
    mixer = attending[-1].mixer
    if isinstance(mixer, Attention):
        mixer = replace(mixer, window=None)
    if method == "mtp":
        block = target.experts or next(layer.feed_forward for layer in layers if layer.feed_forward)
        return replace(target, layers=((Layer(mixer, block), 1),))
    dense = (layer.feed_forward for layer in layers if isinstance(layer.feed_forward, Mlp))
    mlp = next(dense, Mlp(width=int(_USUAL_MLP_WIDTHS * target.hidden)))
    return replace(
        target,
        layers=((Layer(mixer, mlp), 1),),
        vocabulary=min(target.vocabulary, _EAGLE_VOCABULARY),
        quantization=Quantization(),
    )
