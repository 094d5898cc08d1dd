"""Finds the MPI library of a launch's program, which must be that of the launcher."""

from __future__ import annotations

import mmap
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress

from .. import processes
from ..protocol import Job
from . import DEFAULT, LAUNCHERS
from .base import Launcher

_LIBRARY = re.compile(r"(?: => |\t)(/.*) \(0x")  # one without a soname has no arrow
_MPI = re.compile(r"libmpi(ch\w*|_cray|_abi)?\.so")
_LOADED = re.compile(r" ..x. \S+ \S+ \S+ +(/.*)")


def programs_of(job: Job) -> list[str]:
    """The programs that the job's command names by their path."""
    words = job["argv"][:1]
    if job["shell"] is not None:
        with suppress(ValueError):
            words = shlex.split(job["shell"])
    paths = [os.path.join(job["cwd"], word) for word in words if "/" in word]
    return [path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]


def mpi_of(job: Job, env: dict[str, str]) -> set[str]:
    """The MPI libraries that the job's programs are linked to."""
    return _of_mpi(_LIBRARY.findall(_linked_to(programs_of(job), env)), LAUNCHERS[job["launcher"] or DEFAULT.name])


def has_text(job: Job, env: dict[str, str], text: bytes) -> bool:
    """Whether the text is in one of the job's programs, or in a library that they are linked to."""
    programs = programs_of(job)
    return any(file_holds(path, text) for path in [*programs, *_LIBRARY.findall(_linked_to(programs, env))])


def file_holds(path: str, text: bytes) -> bool:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).find(text) >= 0
    return False


def _linked_to(programs: list[str], env: dict[str, str]) -> str:
    """What ldd says of the programs."""
    ldd = shutil.which("ldd", path=env["PATH"])
    if not programs or not ldd:
        return ""
    return os.fsdecode(subprocess.run([ldd, *programs], env=env, stdin=subprocess.DEVNULL, capture_output=True).stdout)


def mpi_in(pid: int, launcher: Launcher) -> set[str]:
    """The MPI libraries that a process has loaded."""
    maps = processes.read(pid, "maps")
    return _of_mpi(_LOADED.findall(maps), launcher) if "/libmpi" in maps else set()


def _of_mpi(paths: list[str], launcher: Launcher) -> set[str]:
    """The MPI libraries among these paths, and any that spoil the launcher's own library."""
    found = {path for path in paths if _MPI.match(os.path.basename(path))}
    if any(launcher.library.match(os.path.basename(path)) for path in found):
        found.update(path for path in paths if os.path.basename(path).startswith(tuple(launcher.spoilers)))
    return found
