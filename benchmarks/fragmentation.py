"""Our `device_memory_gb` against what PyTorch's default allocator reserves for real `transformers` and `peft` steps.

python benchmarks/fragmentation.py

It needs what training_memory.py needs. The steps run on fake tensors, and their allocations are replayed by the rules
of c10/cuda/CUDACachingAllocator.cpp.
"""

import statistics
import tempfile
import weakref
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_memory import MODELS, Step, decoder, estimate, fake_training

from opcost.training.memory import CONTEXT_BYTES

MIB = 2**20
WHOLE_MODELS = MODELS | {
    "Llama-2-13B": decoder("llama", 5120, 13824, 40, 40, 40, vocab_size=32000),
    "Llama-3.1-8B": decoder("llama", 4096, 14336, 32, 32, 8, vocab_size=128256),
    "Llama-3.3-70B": decoder("llama", 8192, 28672, 80, 64, 8, vocab_size=128256),
}
STEPS = [
    ("Llama-3.2-1B", Step("pure", None, "none", 2)),
    ("Llama-3.2-1B", Step("pure", None, "full", 4)),
    ("Llama-3.2-1B", Step("mixed", "all", "full", 2, 2048, "nf4")),
    ("Mistral-7B", Step("pure", "all", "full", 4, 4096)),
    ("Mistral-7B", Step("pure", "all", "full", 4, 4096, "nf4")),
    ("Mistral-7B", Step("mixed", "all", "none", 1, 1024, "nf4")),
    ("Mistral-7B", Step("mixed", "all", "full", 4, 2048, "nf4")),
    ("Llama-3.1-8B", Step("mixed", "all", "full", 1, 2048, "nf4")),
    ("Llama-3.1-8B", Step("mixed", "attention", "full", 2, 8192, "nf4")),
    ("Llama-2-13B", Step("mixed", "all", "full", 1, 4096, "nf4")),
    ("Llama-2-13B", Step("mixed", "attention", "full", 2, 8192, "nf4")),
    ("Llama-3.3-70B", Step("mixed", "all", "full", 1, 6916, "nf4")),
]


@dataclass(eq=False)
class Block:
    size: int
    segment: list["Block"]
    is_free: bool = True


class LargePool:
    """Requests of over a MiB. Each takes the smallest free block that holds it, or else a new segment."""

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self._free: list[Block] = []

    def take(self, size: int) -> Block:
        block = min((each for each in self._free if each.size >= size), key=lambda each: each.size, default=None)
        if block:
            self._free.remove(block)
        else:
            block = Block(20 * MIB if size < 10 * MIB else 2 * MIB * ceil(size / (2 * MIB)), [])
            block.segment.append(block)
            self.reserved_bytes += block.size
        if block.size - size > MIB:
            self._free.append(Block(block.size - size, block.segment))
            block.segment.insert(block.segment.index(block) + 1, self._free[-1])
            block.size = size
        block.is_free = False
        return block

    def give_back(self, block: Block) -> None:
        place = block.segment.index(block)
        for neighbour in block.segment[max(place - 1, 0) : place + 2]:
            if neighbour.is_free:
                block.size += neighbour.size
                block.segment.remove(neighbour)
                self._free.remove(neighbour)
        block.is_free = True
        self._free.append(block)


class Replay(TorchDispatchMode):
    """Small tensors have a pool of their own. Those that last count at their size."""

    def __init__(self) -> None:
        super().__init__()
        self.pool = LargePool()
        self.small_bytes = 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def hold(self, tensors: object, *, lasting: bool = False) -> None:
        for storage in (each.untyped_storage() for each in tree_leaves(tensors) if isinstance(each, torch.Tensor)):
            if storage in self._seen:
                continue
            self._seen.add(storage)
            if storage.nbytes() > MIB:
                weakref.finalize(storage, self.pool.give_back, self.pool.take(storage.nbytes()))
            elif lasting:
                self.small_bytes += storage.nbytes()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **(kwargs or {}))
        self.hold(outputs)
        return outputs


def replayed_gb(config: dict, step: Step) -> float:
    """Over two steps, since the second meets the blocks that the first has left."""
    with fake_training(config, step) as ((model, optimizer, *scales), run_step):
        replay = Replay()
        replay.hold([*model.parameters(), *scales, *optimizer.state.values()], lasting=True)
        with replay:
            run_step()
            run_step()
        return (replay.pool.reserved_bytes + replay.small_bytes + CONTEXT_BYTES) / 1e9


def main() -> None:
    errors_pct = []
    print("model         precision base adapters  recompute tokens  replayed GB  ours GB   error")
    with tempfile.TemporaryDirectory() as folder:
        for name, step in STEPS:
            reserved_gb = replayed_gb(WHOLE_MODELS[name], step)
            our_gb = estimate(Path(folder), WHOLE_MODELS[name], step).device_memory_gb
            errors_pct.append(100 * (our_gb / reserved_gb - 1))
            flags = f"{name:14}{step.precision:10}{step.base_weights:5}{step.targets or '-':10}{step.recompute:10}"
            tokens = step.micro_batch * step.seq_len
            print(f"{flags}{tokens:6}{reserved_gb:13.1f}{our_gb:9.1f}{errors_pct[-1]:+7.1f}%", flush=True)
    print(f"Mean error {statistics.mean(map(abs, errors_pct)):.1f}%, worst {max(errors_pct, key=abs):+.1f}%.")


if __name__ == "__main__":
    main()
