"""Remembers which conda packages were chosen for an [environment]. A later run then needs no network."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from gpumatrix.environment.conda import toolchain
from gpumatrix.environment.wanted import EnvironmentSpec
from gpumatrix.store.locks import using
from gpumatrix.store.paths import cache, digest, read_state, write_whole
from gpumatrix.store.pins import Pins, this_platform


class CondaRequest(NamedTuple):
    """What the solver is asked for."""

    variant: str
    mpi: str
    cuda: int
    specs: Sequence[str]
    recorded: Sequence[str] = ()  # pins that only limit versions: they add no package


def request_for(wanted: EnvironmentSpec, variant: str) -> CondaRequest:
    return CondaRequest(variant, wanted.mpi, wanted.cuda, sorted(wanted.packages.conda), wanted.pins.conda)


def recall(request: CondaRequest) -> tuple[str, ...]:
    """Returns the pins that were chosen earlier, if any."""
    with _folder(request) as folder:
        pins = tuple(read_state(folder / "pins.json", dict[str, list[str]]).get("conda", ()))
    return () if Pins(conda=pins).misshapen() else pins


def remember(request: CondaRequest, pins: Sequence[str]) -> None:
    with _folder(request) as folder:
        write_whole(folder / "pins.json", json.dumps({"conda": pins}))


def _folder(request: CondaRequest) -> AbstractContextManager[Path]:
    key = digest(request, toolchain.identity(request.variant), this_platform())
    return using(cache() / "packages" / f"choice-{key}")
