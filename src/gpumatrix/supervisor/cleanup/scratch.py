"""A job's temporary folders. Their names say whose they are, so that another process can remove them."""

from __future__ import annotations

import glob
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress

from ..protocol import Job, shares_of

PARENTS = ("/tmp", "/var/tmp", "/dev/shm")  # an image's /tmp may be root's alone
LABEL = "GPUMATRIX_AGENT"  # this variable marks an agent, and all that it starts


def of_agent(label: str) -> str:
    """How the names of an agent's supervisors' folders start."""
    return f"gm-{label}-"


def of_job(job: Job, supervisor_pid: int) -> str:
    """How the names of the job's folders start."""
    own_part = job["placement"]["token"] if shares_of(job) else f"{supervisor_pid}-"
    return of_agent(os.environ[LABEL]) + own_part


def make(cleanup: ExitStack, job: Job, suffix: str, *parents: str) -> str:
    """Makes a folder in the first parent that allows it. Its path is short, as sockets need."""
    name = of_job(job, os.getpid())
    parent = next((each for each in parents if os.access(each, os.W_OK)), None)
    if shares_of(job):  # it must have the same path on every node
        return make_at(cleanup, os.path.join(parent or parents[-1], name + suffix))
    folder = tempfile.mkdtemp(prefix=name, dir=parent)
    cleanup.callback(_remove, folder)
    return folder


def make_at(cleanup: ExitStack, folder: str) -> str:
    os.mkdir(folder, 0o700)
    cleanup.callback(_remove, folder)
    return folder


def remove_all(name: str) -> None:
    """Removes the temporary folders whose names start with `name`."""
    for parent in PARENTS:
        for folder in glob.glob(f"{parent}/{name}*"):
            _remove(folder)


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):  # what is left lies in folders that a test has made read-only
        for path in (parent, *(os.path.join(parent, name) for name in folders)):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
