"""`shell`: the environment of a session's launch, built and ready, with that launch's command to paste."""

from argparse import Namespace
from dataclasses import replace

from gpumatrix.cli.commands.choosing import choose, options_from
from gpumatrix.errors import UsageError
from gpumatrix.execution.group import Group
from gpumatrix.execution.run import Run
from gpumatrix.execution.session import SessionRun
from gpumatrix.execution.shell import open_shell
from gpumatrix.reports.errors import print_errors
from gpumatrix.reports.terminal import Terminal
from gpumatrix.results import overall_exit_code
from gpumatrix.store.locks import using
from gpumatrix.store.paths import cache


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
    if statuses:
        return statuses[0]
    print_errors(records)
    return overall_exit_code(records)
