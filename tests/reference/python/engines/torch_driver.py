"""Lets one process drive a model whose ranks must all make the same calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import Any

import workers
from mpi4py import MPI
from torch import Tensor

from engines.interface import Model, Output, Sampling, Share, Unsupported

_held: dict[str, Model] = {}  # A worker's part of the model, from one task to the next.


class DrivenModel(Model):
    def __init__(self, on_ranks: Callable[[methodcaller], list[Any]]) -> None:
        self.on_ranks = on_ranks

    def generate(self, prompts: Sequence[str], samplings: Sequence[Sampling]) -> list[list[Output]]:
        first, *others = self.on_ranks(methodcaller("generate", prompts, samplings))
        for rank, batch in enumerate(others, 1):
            assert _tokens(batch) == _tokens(first), f"rank {rank} chose {_tokens(batch)}, rank 0 {_tokens(first)}"
        return first

    def stream(self, prompt: str, sampling: Sampling) -> Iterator[list[int]]:
        raise Unsupported("transformers streams only from a model in the calling process")

    def encode(self, prompt: str) -> list[int]:
        return self.on_ranks(methodcaller("encode", prompt))[0]

    def logits(self, prompt: str, tokens: Sequence[int]) -> Tensor:
        return self.on_ranks(methodcaller("logits", prompt, tokens))[0]

    def answer(self, prompts: Sequence[str], max_tokens: int) -> list[str]:
        return self.on_ranks(methodcaller("answer", prompts, max_tokens))[0]

    def shares(self) -> list[Share]:
        return [share for (share,) in self.on_ranks(methodcaller("shares"))]


def _tokens(batch: list[list[Output]]) -> list[list[int]]:
    return [output.tokens for outputs in batch for output in outputs]


@contextmanager
def drive(ranks: int, load: Callable[[], Model]) -> Iterator[Model | None]:
    """`load` runs on every rank of the model: the job's own, or new workers if the job is one process."""
    world = MPI.COMM_WORLD
    if world.size == 1:
        with workers.pool(ranks) as on_each:
            on_each(lambda: _hold(load))
            yield DrivenModel(lambda call: on_each(lambda: _call_held(call)))
    elif world.size != ranks:
        raise ValueError(f"this layout needs {ranks} ranks, not {world.size}; run it alone or with mpirun -n {ranks}")
    elif world.rank == 0:
        part = load()
        try:
            yield DrivenModel(lambda call: world.gather(world.bcast(call)(part)))
        finally:
            world.bcast(None)
    else:
        part = load()
        while call := world.bcast(None):
            world.gather(call(part))
        yield None


def _hold(load: Callable[[], Model]) -> None:
    _held["model"] = load()


def _call_held(call: methodcaller) -> Any:
    return call(_held["model"])
