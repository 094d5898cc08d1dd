"""Prints, as JSON, what an environment holds. Run as a script by that environment's own Python."""

from __future__ import annotations

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from importlib.util import find_spec

VERSIONS = {
    "mpi": (["mpirun", "--version"], r"Open (?:MPI|RTE)\) (\S+)"),
    "cuda": (["nvcc", "--version"], r"release [\d.]+, V(\S+)"),
    "ucx": (["ucx_info", "-v"], r"[Vv]ersion[:=] ?(\d\S*)"),
    "c++": ([os.environ.get("CXX") or "c++", "--version"], r"(\d+\.\d+\.\d+)"),
    "cmake": (["cmake", "--version"], r"version (\S+)"),
}


def tools() -> dict[str, str]:
    running = {
        name: subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        for name, (argv, _) in VERSIONS.items()
        if shutil.which(argv[0])
    }
    found = {"python": sys.version.split()[0]}
    for name, process in running.items():
        version = re.search(VERSIONS[name][1], process.communicate()[0].decode(errors="replace"))
        found[name] = version[1] if version else "unknown"
    return found


def open_mpi() -> dict[str, object]:
    """As protocol.Mpi describes it."""
    mpirun = shutil.which("mpirun")
    ompi_info = mpirun and shutil.which("ompi_info", path=os.path.dirname(mpirun))
    variables = {name: value for name, value in os.environ.items() if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))}
    info = ""
    if ompi_info:
        # Without the variables and the user's file, so that the installation's own file shows.
        env = {name: value for name, value in os.environ.items() if name not in variables}
        env["HOME"] = "/nonexistent"
        argv = [ompi_info, "--parsable", "--all"]
        info = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace").stdout
    values = dict(re.findall(r'^mca:\w+:\w+:param:(\w+):value:"?(.*?)"?$', info, re.MULTILINE))
    from_file = re.findall(r"^mca:\w+:\w+:param:(\w+):source:file", info, re.MULTILINE)
    components = re.findall(r"^mca:(pml|btl):(\w+):version:", info, re.MULTILINE)
    return {
        "mpirun": mpirun,
        "cuda": values.get("mpi_built_with_cuda_support") == "true",
        "components": sorted({f"{framework}/{name}" for framework, name in components}),
        "variables": variables,
        "file": {f"OMPI_MCA_{name}": values[name] for name in from_file if name in values},
    }


def packages() -> dict[str, str]:
    """Read from folder names, which is ten times quicker than importlib.metadata."""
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


if __name__ == "__main__":
    del sys.path[0]  # the modules beside this script, or in the working folder, are not the environment's
    missing = [name for name in sys.argv[1:] if not has_module(name)]
    facts = {"tools": tools(), "mpi": open_mpi(), "packages": packages(), "limits": limits(), "missing": missing}
    print(json.dumps(facts))
