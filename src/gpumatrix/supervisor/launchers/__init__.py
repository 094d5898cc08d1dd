"""The programs that start ranks: one module each, and this table."""

from __future__ import annotations

from posixpath import basename, dirname

from .base import Launcher
from .mpich import Mpich
from .openmpi import OpenMpi

LAUNCHERS: dict[str, Launcher] = {each.name: each for each in (OpenMpi(), Mpich())}
DEFAULT = LAUNCHERS["openmpi"]  # that of the built-in environment, unless the manifest chooses
HELPERS = frozenset(name for each in LAUNCHERS.values() for name in each.helpers)
NEEDS_LAUNCHER = 'the program uses MPI, so each rank was a job of its own; take start = "torchrun" out of the launch'


def mismatch(library: str, launcher: Launcher) -> str:
    """Why ranks with this library cannot form a job under this launcher, with the remedy."""
    name, effect = basename(library), "so each rank was a job of its own"
    if remedy := next((text for start, text in launcher.spoilers.items() if name.startswith(start)), None):
        return f"the program's {launcher.title} uses {library}, which its mpirun does not serve, {effect}; {remedy}"
    remedy = f"build it with {launcher.title}"
    if owner := next((each for each in LAUNCHERS.values() if each.library.match(name) or each.archive == name), None):
        remedy += (
            f', or use {owner.title}: set mpi = "{owner.name}" under [environment], or put its mpirun first on PATH'
        )
    if owner and owner.archive == name:
        library = f"the {owner.title} that is linked statically into {dirname(library)}"
    return f"the program uses {library}, which is not {launcher.title}'s library, {effect}; {remedy}"
