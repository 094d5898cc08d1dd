"""Open MPI 4.1 and 5."""

from __future__ import annotations

import os
import re
import shutil
import subprocess

from ..protocol import Job, Mpi, Watch
from . import openmpi_settings
from .base import Launcher

WATCHED: Watch = {
    "signal": (r"exited on\s+signal \d+", ["exited on"]),
    "worker-signal": (r"\*\*\* Process received signal \*\*\*", ["Process received signal"]),
    "abort": (r"MPI_ABORT was invoked on rank (?P<rank>\d+)", ["MPI_ABORT was invoked"]),
    "unfinalized": (
        r"due to process rank (?P<rank>\d+) with PID \d+ on\s+node \S+ exiting",
        ["due to process rank"],
    ),
}
_REMEDIES = {
    r"pml_ucx\S* +Error: ucp_ep_create": (
        "MPI runs over UCX, which cannot reach a peer. Spawned workers need a network device other than loopback: "
        "check UCX_NET_DEVICES and `network` under [container], or set OMPI_MCA_pml=ob1."
    ),
    r"Read -1, expected": "Single-copy transfers were denied: allow ptrace, or set OMPI_MCA_smsc=^cma.",
}
# These calls end in a jump, so they are not in the stack under their own names.
_TAIL_CALLED = {"ompi_mpi_finalize": "MPI_Finalize", "ompi_mpi_init": "MPI_Init"}


class OpenMpi(Launcher):
    name = "openmpi"
    title = "Open MPI"
    version_pattern = r"Open (?:MPI|RTE)\) (\S+)"
    tool_variables = ("OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX")
    rank_variable = "OMPI_COMM_WORLD_RANK"
    job_variables = ("OMPI_COMM_WORLD_*", "PMIX_RANK", "PMIX_SERVER*")
    helpers = frozenset({"mpirun", "mpiexec", "orterun", "orted", "prte", "prted", "prterun"})
    watched = WATCHED
    killed = re.compile(r"process rank (?P<rank>\d+) .*exited on\s+signal 9\b")
    remedies = _REMEDIES

    def inspect(self) -> Mpi:
        mpirun = shutil.which(self.program)
        variables = {name: value for name, value in os.environ.items() if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))}
        info = _ompi_info(mpirun, variables) if mpirun else ""
        values = dict(re.findall(r'^mca:\w+:\w+:param:(\w+):value:"?(.*?)"?$', info, re.MULTILINE))
        from_file = re.findall(r"^mca:\w+:\w+:param:(\w+):source:file", info, re.MULTILINE)
        components = re.findall(r"^mca:(pml|btl):(\w+):version:", info, re.MULTILINE)
        return Mpi(
            mpirun=mpirun,
            cuda=values.get("mpi_built_with_cuda_support") == "true",
            components=sorted({f"{framework}/{name}" for framework, name in components}),
            variables=variables,
            file={f"OMPI_MCA_{name}": values[name] for name in from_file if name in values},
        )

    def settings(self, job: Job, shared_memory: str) -> dict[str, str]:
        return openmpi_settings.settings(job, shared_memory)

    def command(self, job: Job, program: list[str]) -> list[str]:
        variables = {**job["mpi"]["variables"], **job["env"]}
        return openmpi_settings.command(job["ranks"], job["mpirun_args"], program, variables)

    def call_of(self, function: str) -> str | None:
        return _TAIL_CALLED.get(function) or super().call_of(function)


def _ompi_info(mpirun: str, variables: dict[str, str]) -> str:
    """Without the variables and the user's file, so that the installation's own file shows."""
    program = shutil.which("ompi_info", path=os.path.dirname(mpirun))
    if not program:
        return ""
    env = {name: value for name, value in os.environ.items() if name not in variables}
    env["HOME"] = "/nonexistent"
    argv = [program, "--parsable", "--all"]
    return subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace").stdout
