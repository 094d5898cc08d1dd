"""Finds the MPI library of a launch's program, which must be that of the launcher."""

from __future__ import annotations

import mmap
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from functools import lru_cache

from .. import elf, processes
from ..protocol import Job
from . import DEFAULT, HELPERS, LAUNCHERS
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
    programs, launcher = programs_of(job), LAUNCHERS[job["launcher"] or DEFAULT.name]
    shared = _LIBRARY.findall(_linked_to(programs, env))
    return _of_mpi(shared, launcher) or _foreign_archives([*programs, *_users(job, shared)], launcher)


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


def mpi_in(pid: int, job: Job, launcher: Launcher) -> set[str]:
    """The MPI libraries that a process has loaded."""
    loaded = loaded_files(pid)
    return _of_mpi(loaded, launcher) or _foreign_archives([*loaded[:1], *_users(job, loaded)], launcher)


def loaded_files(pid: int) -> list[str]:
    """The program of a process, and then its libraries."""
    return list(dict.fromkeys(_LOADED.findall(processes.read(pid, "maps"))))


def _users(job: Job, paths: list[str]) -> list[str]:
    folders = tuple(f"{folder}/" for folder in job["user_code"]["folders"])
    return [path for path in paths if path.startswith(folders)]


def _foreign_archives(paths: list[str], launcher: Launcher) -> set[str]:
    """The other MPIs that are linked into these files statically, each as FILE/ARCHIVE."""
    others = [each for each in LAUNCHERS.values() if each is not launcher]
    paths = [path for path in paths if os.path.basename(os.path.realpath(path)) not in HELPERS]
    return {f"{path}/{other.archive}" for path in paths for other in others if _is_linked_into(path, other)}


@lru_cache(maxsize=None)
def _is_linked_into(path: str, launcher: Launcher) -> bool:
    """The text is in its messages, which stay when a program is stripped."""
    return any(launcher.archive_text in elf.section(path, name) for name in (".rodata", ".strtab"))


def _of_mpi(paths: list[str], launcher: Launcher) -> set[str]:
    """The MPI libraries among these paths, and any that spoil the launcher's own library."""
    found = {path for path in paths if _MPI.match(os.path.basename(path))}
    if any(launcher.library.match(os.path.basename(path)) for path in found):
        found.update(path for path in paths if os.path.basename(path).startswith(tuple(launcher.spoilers)))
    return found
