"""Makes one session ready for a person: for a shell, or a debugger."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from gpumatrix.matrix import Session
from gpumatrix.plan.options import Options
from gpumatrix.progress import RunEventHandler
from gpumatrix.projects import Project
from gpumatrix.results import Record
from gpumatrix.runner.group import BuildGroup
from gpumatrix.runner.run import MatrixRun
from gpumatrix.runner.session import SessionRun
from gpumatrix.store.locks import using
from gpumatrix.store.paths import cache

Interaction = Callable[[BuildGroup, SessionRun], Awaitable[int | None]]  # returns its exit status, if it came to one


def with_ready_session(
    project: Project, session: Session, options: Options, listener: RunEventHandler, interaction: Interaction
) -> int | Record:
    """Returns the status of the stay, or else the record that says why there was none."""
    statuses: list[int | None] = [None]

    async def when_ready(group: BuildGroup, run: SessionRun) -> None:
        statuses.append(await interaction(group, run))

    # A folder of its own, so that the results that the user is looking into stay.
    with using(cache() / "scratch" / "shell") as out:
        (record,) = MatrixRun(project, [session], replace(options, out=out), listener, when_ready).execute()
    return record if statuses[-1] is None else statuses[-1]
