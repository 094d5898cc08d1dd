"""Finds the MPI library of a launch's program, which must be that of the launcher."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress

from .protocol import Job

_MPI = re.compile(r"^\s*libmpi(?:ch\w*|_cray)?\.so\S* => (/.*) \(0x", re.MULTILINE)


def programs_of(job: Job) -> list[str]:
    """Those that it names by their path."""
    words = job["argv"][:1]
    if job["shell"] is not None:
        with suppress(ValueError):
            words = shlex.split(job["shell"])
    paths = [os.path.join(job["cwd"], word) for word in words if "/" in word]
    return [path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]


def mpi_of(job: Job, env: dict[str, str]) -> set[str]:
    """Those that its programs are linked to."""
    programs = programs_of(job)
    ldd = shutil.which("ldd", path=env["PATH"])
    if not programs or not ldd:
        return set()
    listing = subprocess.run([ldd, *programs], env=env, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return set(_MPI.findall(os.fsdecode(listing)))
