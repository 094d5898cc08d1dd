"""Remembers which conda packages were chosen for an [environment]. A later run then needs no network."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from gpumatrix.environment.conda import toolchain
from gpumatrix.environment.wanted import Wanted
from gpumatrix.store.locks import using
from gpumatrix.store.paths import cache, digest, read_state, write_whole
from gpumatrix.store.pins import Pins, this_platform


class Question(NamedTuple):
    """What the solver is asked for."""

    variant: str
    mpi: str
    cuda: int
    specs: Sequence[str]
    recorded: Sequence[str] = ()  # pins that only limit versions: they add no package


def question_of(wanted: Wanted, variant: str) -> Question:
    return Question(variant, wanted.mpi, wanted.cuda, sorted(wanted.packages.conda), wanted.pins.conda)


def recall(question: Question) -> tuple[str, ...]:
    """Returns the pins that were chosen earlier, if any."""
    with _folder(question) as folder:
        pins = tuple(read_state(folder / "pins.json", dict[str, list[str]]).get("conda", ()))
    return () if Pins(conda=pins).misshapen() else pins


def remember(question: Question, pins: Sequence[str]) -> None:
    with _folder(question) as folder:
        write_whole(folder / "pins.json", json.dumps({"conda": pins}))


def _folder(question: Question) -> AbstractContextManager[Path]:
    key = digest(question, toolchain.identity(question.variant), this_platform())
    return using(cache() / "packages" / f"choice-{key}")
