"""`shell`: the environment of a session's launch, built and ready, with that launch's command to paste."""

from argparse import Namespace

from gpumatrix.cli.commands.choosing import choose_one, options_from
from gpumatrix.interactive.ready_session import visit
from gpumatrix.interactive.shell import open_shell
from gpumatrix.reports.errors import status_of_visit
from gpumatrix.reports.terminal import Terminal


def main(arguments: Namespace) -> int:
    project, session = choose_one(arguments)
    with Terminal() as terminal:
        ending = visit(project, session, options_from(arguments), terminal, open_shell)
    return status_of_visit(ending)
