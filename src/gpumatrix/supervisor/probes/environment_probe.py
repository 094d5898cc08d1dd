"""Prints, as JSON, what an environment holds. That environment's own Python runs it."""

from __future__ import annotations

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from importlib.util import find_spec
from typing import TypedDict

from ..launchers import DEFAULT, LAUNCHERS
from ..protocol import Mpi

# The command that prints a tool's version, and the pattern that finds it.
VERSIONS = {
    "mpi": ([DEFAULT.program, "--version"], "|".join(each.version_pattern for each in LAUNCHERS.values())),
    "cuda": (["nvcc", "--version"], r"release [\d.]+, V(\S+)"),
    "ucx": (["ucx_info", "-v"], r"[Vv]ersion[:=] ?(\d\S*)"),
    "c++": ([os.environ.get("CXX") or "c++", "--version"], r"(\d+\.\d+\.\d+)"),
    "cmake": (["cmake", "--version"], r"version (\S+)"),
}
UNKNOWN = "unknown"  # the version of a tool that is there, but answers in a way that we do not know
_OTHER_MPIS = {"Intel(R) MPI": "Intel MPI"}  # by what `mpirun --version` prints


class Facts(TypedDict):
    tools: dict[str, str]  # versions
    launcher: str  # the name of the one that the environment has; without any, that of the default
    other_mpi: str  # whose mpirun it has, if that is no launcher of ours
    mpi: Mpi
    packages: dict[str, str]
    limits: dict[str, str]
    missing: list[str]  # of the Python modules that were asked about


def _ask_tools() -> dict[str, str]:
    """What each tool says of its version. They run side by side."""
    running = {
        name: subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for name, (argv, _) in VERSIONS.items()
        if shutil.which(argv[0])
    }
    return {name: process.communicate()[0].decode(errors="replace") for name, process in running.items()}


def _versions(answers: dict[str, str]) -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for name, answer in answers.items():
        _, pattern = VERSIONS[name]
        found = re.search(pattern, answer)
        versions[name] = next(filter(None, found.groups())) if found else UNKNOWN
    return versions


def _other_mpi(answer: str | None) -> str:
    if answer is None or re.search(VERSIONS["mpi"][1], answer):
        return ""
    return next(
        (title for marker, title in _OTHER_MPIS.items() if marker in answer), "an MPI that gpumatrix does not know"
    )


def packages() -> dict[str, str]:
    """The installed packages' versions. Reading folder names is ten times quicker than importlib.metadata."""
    entries = [name for folder in reversed(sys.path) if os.path.isdir(folder) for name in sorted(os.listdir(folder))]
    named = (re.match(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info$", entry) for entry in entries)
    return {each[1].lower().replace("_", "-"): each[2] for each in named if each}


def limits() -> dict[str, str]:
    soft = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[0] for name in ("memlock", "stack")}
    found = {f"limit {name}": "unlimited" if size < 0 else f"{size >> 10} KiB" for name, size in soft.items()}
    if os.path.isdir("/dev/shm"):
        found["limit /dev/shm"] = f"{shutil.disk_usage('/dev/shm').total >> 20} MiB"
    return found


def has_module(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def print_missing() -> None:
    """Prints the modules that are missing. The arguments are a working folder, as for `python -m`, and their names."""
    sys.path[0], *names = sys.argv[1:]
    for name in names:
        if not has_module(name.partition(".")[0]):  # to look for a submodule would run its package
            print(f"missing: {name}")


def main() -> None:
    """Prints the Facts. The arguments are the names of Python modules to look for."""
    del sys.path[0]  # where gpumatrix lies, which is not the environment's
    answers = _ask_tools()
    of_mpirun = answers.get("mpi", "")
    launcher = next((each for each in LAUNCHERS.values() if re.search(each.version_pattern, of_mpirun)), DEFAULT)
    facts = Facts(
        tools=_versions(answers),
        launcher=launcher.name,
        other_mpi=_other_mpi(answers.get("mpi")),
        mpi=launcher.inspect(),
        packages=packages(),
        limits=limits(),
        missing=[name for name in sys.argv[1:] if not has_module(name)],
    )
    print(json.dumps(facts))
