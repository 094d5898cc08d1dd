"""`shell`: the environment of a session's launch, built and ready, with that launch's command to paste."""

import os
import shlex
import sys
from argparse import Namespace
from dataclasses import replace

from gpumatrix.commands.choosing import choose
from gpumatrix.commands.run import options_from, print_errors
from gpumatrix.errors import BuildFailed, UsageError
from gpumatrix.execution.group import Group
from gpumatrix.execution.jobs import as_typed, launch_job
from gpumatrix.execution.run import Run
from gpumatrix.execution.session import SessionRun
from gpumatrix.locks import using
from gpumatrix.paths import cache
from gpumatrix.reports.terminal import Terminal
from gpumatrix.results import overall_exit_code
from gpumatrix.runtime.agent import in_thread
from gpumatrix.supervisor import mpi


def main(arguments: Namespace) -> int:
    project, sessions = choose(arguments)
    if len(sessions) > 1:
        raise UsageError(
            f"{arguments.sessions[0]!r} matches {len(sessions)} sessions; name one, such as {sessions[0].name!r}"
        )
    statuses: list[int] = []

    async def visit(group: Group, session: SessionRun) -> None:
        statuses.append(await open_shell(group, session))

    # A folder of its own, so that the results that the user is looking into stay.
    with using(cache() / "scratch" / "shell") as out, Terminal() as terminal:
        records = Run(project, sessions, replace(options_from(arguments), out=out), terminal, visit).execute()
    print_errors([] if statuses else records)
    return statuses[0] if statuses else overall_exit_code(records)


async def open_shell(group: Group, session: SessionRun) -> int:
    plan, terminal = session.plan, group.context.terminal
    gpus = [gpu.uuid for gpu in plan.gpus]
    jobs = [launch_job(group.workspace, plan, each, session.folder, group.mpi_version, gpus) for each in plan.launches]
    terminal.say(f"\nThe shell has the variables of launch {plan.launches[0].name}; --only chooses another.")
    for launch, job in zip(plan.launches, jobs, strict=True):
        terminal.say(f"# {launch.name}", "dim")
        terminal.say(group.context.secrets.hide(as_typed(job)))
    try:
        group.require_prepared(session, plan.launches[0])
    except BuildFailed as error:  # a shell is the place to find out why
        terminal.say(str(error), "red")
    terminal.hand_over()
    job = jobs[0]
    env = mpi.settings(job, "/dev/shm") | job["env"]
    env |= {"TERM": os.environ.get("TERM", "xterm"), "PS1": f"({plan.session.name}) \\w \\$ "}
    path = "".join(f"{shlex.quote(folder)}:" for folder in job["path"])
    flag = "-i" if sys.stdin.isatty() else ""
    start = f'PATH={path}"$PATH"; command -v bash >/dev/null && exec bash --norc {flag}; exec sh {flag}'
    return await in_thread(
        lambda: group.agent.channel.interact(["sh", "-c", start], group.workspace.values["source"], env)
    )
