"""Registers a manifest's sessions with nox. Listing them needs only the standard library.

from gpumatrix.nox import register

register(__file__)
"""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import nox

from gpumatrix.cli import bootstrap, open_closed_streams, report_error
from gpumatrix.errors import GpumatrixError, from_os_error
from gpumatrix.manifest import FILE_NAME
from gpumatrix.store.paths import complete_environment, python_calling

PR_SET_PDEATHSIG = 1


def register(noxfile: str | os.PathLike[str] | None = None) -> None:
    """Adds a session for each one of the gpumatrix.toml beside `noxfile`, or of the project that the arguments name."""
    open_closed_streams()
    folder = Path(noxfile).resolve().parent if noxfile else Path.cwd()
    given = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    arguments = bootstrap.parse_project_arguments(given)
    # nox runs in the noxfile's folder, which is then where gpumatrix looks by itself.
    elsewhere = folder != Path.cwd() and (folder / FILE_NAME).exists() and not arguments.folder
    if elsewhere:
        arguments.folder = folder
    try:
        complete_environment()
        sessions = bootstrap.nox_sessions_of_checkout(given) if arguments.source else bootstrap.nox_sessions(arguments)
    except (GpumatrixError, OSError) as error:
        sys.exit(report_error(error))
    for session in sessions:
        _add(session, ["-C", str(folder)] if elsewhere else [])


def _add(session: bootstrap.NoxSession, project_arguments: list[str]) -> None:
    def run(nox_session: nox.Session) -> None:
        _run(nox_session, [*project_arguments, "run", session.name, *nox_session.posargs])

    run.__doc__ = session.description
    nox.session(name=session.name, python=False, tags=session.tags, default=False)(run)


def _run(session: nox.Session, arguments: list[str]) -> None:
    """Runs gpumatrix as a child, and passes signals on to it.

    `session.run` would kill its child half a second after Ctrl-C, and would not pass SIGTERM on.
    """
    from gpumatrix.reports.github import inert
    from gpumatrix.reports.wording import printable

    try:
        python = bootstrap.python_with_dependencies(session.log)
    except (GpumatrixError, OSError) as error:
        known = from_os_error(error) if isinstance(error, OSError) else error
        session.error(inert(printable(str(known))))
    child = subprocess.Popen(
        [*python_calling("gpumatrix.cli:main", python), *arguments],
        env=os.environ | {"GPUMATRIX_BY_NOX": "1"},
        preexec_fn=_end_with_parent(),
    )
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        child.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    status = child.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    if received:
        sys.exit(128 + received[0])
    if status:
        session.error(f"gpumatrix exited with {status}")


def _end_with_parent() -> "partial[int]":
    """Returns a `preexec_fn` by which even SIGKILL to nox ends the run."""
    import ctypes

    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
