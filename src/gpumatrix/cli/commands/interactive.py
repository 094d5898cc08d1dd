"""`shell` and `debug`, which build one session and hand it over."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from gpumatrix.cli.commands.choosing import choose, options_from
from gpumatrix.errors import UsageError
from gpumatrix.interactive.debug import Debugged, open_debugger, to_debug
from gpumatrix.interactive.ready_session import with_ready_session
from gpumatrix.interactive.shell import open_shell
from gpumatrix.matrix import Session
from gpumatrix.projects import Project
from gpumatrix.reports.terminal import Terminal
from gpumatrix.reports.terminal.errors import interactive_exit_code


def shell(arguments: Namespace) -> int:
    """Opens the environment of a session's launch, with that launch's command to paste."""
    project, session = _choose_one(arguments)
    with Terminal() as terminal:
        ending = with_ready_session(project, session, options_from(arguments), terminal, open_shell)
    return interactive_exit_code(ending)


def debug(arguments: Namespace) -> int:
    """Opens one rank of a launch under gdb or cuda-gdb, while the others run."""
    project, session = _choose_one(arguments)
    debugged = Debugged(arguments.rank)
    session = to_debug(session, debugged)
    with Terminal() as terminal:
        options = replace(options_from(arguments), build_only=False)
        ending = with_ready_session(project, session, options, terminal, partial(open_debugger, debugged=debugged))
    return interactive_exit_code(ending)


def _choose_one(arguments: Namespace) -> tuple[Project, Session]:
    project, (session, *others) = choose(arguments)
    if others:
        raise UsageError(
            f"{arguments.sessions[0]!r} matches {len(others) + 1} sessions; name one, such as {session.name!r}"
        )
    return project, session
