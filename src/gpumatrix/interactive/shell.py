"""Opens a shell in a session's environment, built and ready."""

import os
import shlex
import sys

from gpumatrix.errors import GpumatrixError
from gpumatrix.progress import ShellOpening
from gpumatrix.runner.group import BuildGroup
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.agent import in_thread
from gpumatrix.workspace.jobs import launch_job, shell_line


async def open_shell(group: BuildGroup, session: SessionRun) -> int:
    """Runs a shell with the variables of the session's first launch, and returns its status."""
    plan, workspace = session.plan, group.workspace
    gpus = [gpu.uuid for gpu in plan.gpus]
    jobs = {launch.name: launch_job(workspace, plan, launch, session.folder, gpus) for launch in plan.launches}
    first = plan.launches[0]
    problem = None
    try:
        group.require_prepared(session, first)
    except GpumatrixError as error:  # a shell is the place to find out why
        problem = str(error)
    commands = {name: shell_line(job) for name, job in jobs.items()}
    group.context.emit(ShellOpening(commands, problem))
    job = jobs[first.name]
    env = workspace.mpi.launcher.settings(job, "/dev/shm") | job["env"]
    env |= {"TERM": os.environ.get("TERM", "xterm"), "PS1": f"({plan.session.name}) \\w \\$ "}
    return await in_thread(lambda: group.agent.channel.interact(_shell(job["path"]), workspace.values["source"], env))


def _shell(folders: list[str]) -> list[str]:
    path = "".join(f"{shlex.quote(folder)}:" for folder in folders)
    flag = "-i" if sys.stdin.isatty() else ""
    return ["sh", "-c", f'PATH={path}"$PATH"; command -v bash >/dev/null && exec bash --norc {flag}; exec sh {flag}']
