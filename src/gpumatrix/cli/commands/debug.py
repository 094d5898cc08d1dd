"""`debug`: one rank of a launch under gdb or cuda-gdb, at a prompt, while the others run."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from gpumatrix.cli.commands.choosing import choose_one, options_from
from gpumatrix.interactive.debug import Debugged, open_debugger, to_debug
from gpumatrix.interactive.ready_session import visit
from gpumatrix.reports.errors import status_of_visit
from gpumatrix.reports.terminal import Terminal


def main(arguments: Namespace) -> int:
    project, session = choose_one(arguments)
    debugged = Debugged(arguments.rank)
    session = to_debug(session, debugged)
    with Terminal() as terminal:
        options = replace(options_from(arguments), build_only=False)
        ending = visit(project, session, options, terminal, partial(open_debugger, debugged=debugged))
    return status_of_visit(ending)
