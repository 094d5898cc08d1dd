"""Describes work to a supervisor. Building a command is apart from running it."""

import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpumatrix import globs, variables
from gpumatrix.execution.context import passed_variables, transport_variables
from gpumatrix.execution.workspace import Workspace
from gpumatrix.matrix import Launch, Session
from gpumatrix.placeholders import fill, fill_shell
from gpumatrix.plan import Plan
from gpumatrix.supervisor import mpi
from gpumatrix.supervisor.protocol import UNKNOWN_MPI, Job
from gpumatrix.tables import AXES
from gpumatrix.verdict import WATCHED, WATCHED_IN_COMMANDS


def plain_job(log: Path, argv: Sequence[str] = (), shell: str | None = None, secrets: Sequence[str] = ()) -> Job:
    return Job(
        kind="step",
        argv=list(argv),
        shell=shell,
        cwd="/",
        env={},
        unset=[],
        path=[],
        ranks=0,
        mpirun_args=[],
        mpi_version="",
        mpi=UNKNOWN_MPI,
        without_mpi=False,
        on_gpu=False,
        shares_gpu=False,
        timeout=6 * 3600,
        log=str(log),
        watch={},
        junit=[],
        skip={},
        secrets=list(secrets),
        holds=[],
    )


def fill_all(env: Mapping[str, str], values: Mapping[str, str]) -> dict[str, str]:
    return {name: fill(value, values) for name, value in env.items()}


def workspace_job(workspace: Workspace, log: Path, mpi_version: str, alone: bool, gpus: Sequence[str] = ()) -> Job:
    """`alone`: it changes the build tree, which launches only read."""
    context, manifest = workspace.context, workspace.context.project.manifest
    job = plain_job(log, secrets=context.secrets.values)
    job["unset"] = [*variables.TEST_SELECTORS, *transport_variables(manifest), "PYTHONDONTWRITEBYTECODE"]
    job["path"] = [fill(folder, workspace.values) for folder in manifest.project.path]
    job["mpi_version"], job["mpi"], job["on_gpu"] = mpi_version, workspace.mpi, bool(gpus)
    job["holds"] = [(str(workspace.tree / "busy"), alone)]
    if context.gpu_locks:
        job["holds"] += [(str(context.gpu_locks.busy_file(uuid)), True) for uuid in sorted(gpus)]
    return job


def session_env(session: Session, device: str, gpus: Sequence[str]) -> dict[str, str]:
    axes = {f"GPUMATRIX_{axis.upper()}": session.axes[axis] for axis in AXES if axis in session.axes}
    return axes | {"GPUMATRIX_DEVICE": device, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def launch_job(
    workspace: Workspace, plan: Plan, launch: Launch, out: Path, mpi_version: str, gpus: Sequence[str]
) -> Job:
    context = workspace.context
    values = workspace.values | plan.session.axes | {"out": str(out), "ranks": str(launch.ranks)}
    job = workspace_job(workspace, out, mpi_version, alone=False, gpus=gpus)
    job["kind"], job["timeout"] = launch.kind, launch.timeout
    job["cwd"] = os.path.join(values["source"], fill(launch.cwd, values))
    arguments = [fill(each, values) for each in launch.args]
    if launch.kind == "command":
        job["shell"] = " ".join([fill_shell(launch.program, values).strip(), *map(shlex.quote, arguments)])
    else:
        job["argv"] = (_gtest if launch.kind == "gtest" else _pytest)(launch, values, arguments)
    seed = str(context.options.seed)
    job["env"] = {
        **workspace.base_env(),
        # One seed for all ranks, or they would collect and shuffle their tests differently.
        **{"GPUMATRIX_SEED": seed, "PYTHONHASHSEED": seed, "GTEST_RANDOM_SEED": seed, "OMP_NUM_THREADS": "1"},
        **session_env(plan.session, plan.device, gpus),
        **passed_variables(context.project.manifest, context.options.passed_env),
        **fill_all(launch.env, values),
        **context.options.env,
    }
    job["ranks"] = launch.ranks if launch.start == "mpirun" else 0
    job["mpirun_args"] = [fill(each, values) for each in launch.mpirun_args]
    job["shares_gpu"] = context.project.manifest.project.share_gpus and 0 < len(gpus) < job["ranks"]
    own = {"evidence": launch.evidence, "forbid": launch.forbid, "expect": launch.expect}
    job["watch"] = WATCHED | (WATCHED_IN_COMMANDS if launch.kind == "command" else {})
    job["watch"] |= {name: (pattern, []) for name, pattern in own.items() if pattern}
    escaped = {name: glob.escape(value) for name, value in values.items()}
    job["junit"] = [os.path.join(glob.escape(job["cwd"]), fill(each, escaped)) for each in launch.junit]
    if not all("{out}" in each for each in launch.junit):
        job["holds"].append((str(workspace.tree / "junit"), True))  # another launch may write the same file
    job["skip"] = {
        "(?:.*::)?" + globs.portable_regex(test): f"waived: {reason}" for test, reason in launch.skipped_tests.items()
    }
    return job


def _gtest(launch: Launch, values: Mapping[str, str], arguments: list[str]) -> list[str]:
    selected = launch.filter and fill(launch.filter, values)
    if launch.skipped_tests:
        selected = globs.narrow_gtest_filter(selected or "*", "-" + ":".join(launch.skipped_tests))
    binary = os.path.join(values["build"], fill(launch.program, values))
    return [binary, *([f"--gtest_filter={selected}"] if selected else []), *arguments]


def _pytest(launch: Launch, values: Mapping[str, str], arguments: list[str]) -> list[str]:
    return [
        *("python3", "-m", "pytest", os.path.join(values["source"], fill(launch.program, values))),
        # Output must reach the log at once: pytest's capture would hide the evidence, and lose the rest in a crash.
        *("-v", "--color=no", "--capture=no"),
        *(["-k", fill(launch.filter, values)] if launch.filter else []),
        *(["-n", str(launch.workers)] if launch.workers else []),
        *arguments,
    ]


def as_typed(job: Job) -> str:
    """The job as a person would start it in `gpumatrix shell`."""
    program = job["argv"] if job["shell"] is None else ["bash", "-c", job["shell"]]
    if job["ranks"]:
        program = mpi.launching(job, program)
    return f"cd {shlex.quote(job['cwd'])} && {shlex.join(program)}"
