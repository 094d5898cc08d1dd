"""Describes the source that a run tests, and notices what is written into it: by the user, or by launches."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

from gpumatrix.projects import Project
from gpumatrix.results import Source
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.results.source.fingerprint import WorkingTree
from gpumatrix.results.source.leftovers import NonCodeFiles
from gpumatrix.results.source.provenance import describe_source
from gpumatrix.runner.launch_leftovers import CLOCK_TICK, LaunchLeftovers
from gpumatrix.runner.session import SessionRun


class SourceWatch:
    """Watches the checkout of one run."""

    def __init__(self, project: Project) -> None:
        self._project, self._mode = project, project.manifest.project.source
        self.checkout = WorkingTree(project.source)
        self._leftovers: LaunchLeftovers | None = None

    def describe(self, secrets: Secrets, with_untracked: bool) -> Source:
        return describe_source(self._project, self.checkout, secrets, with_untracked)

    def follow(self, sessions: Sequence[SessionRun], is_isolated: bool, cleanup: ExitStack) -> None:
        """Starts to follow what the build and the launches do in the checkout. `cleanup` notes it for later runs."""
        may_write = self._mode == "writable" or (self._mode == "read-only" and not is_isolated)
        cleanup.callback(self._remember_writes, sessions, may_write)
        if self._mode == "read-only":
            self._leftovers = LaunchLeftovers(self.checkout, sessions, may_write, cleanup)

    def before_launches(self) -> None:
        if self._leftovers:
            self._leftovers.before_launches()

    def check(self, session: SessionRun, run_started: float) -> None:
        """Tells a session that has ended of edits during the run, and of passes that may rest on left-over files."""
        if session.results and (edited := self.checkout.edited_since(run_started)):
            session.record_edits(edited, run_started)
        if self._leftovers:
            self._leftovers.check(session)

    def _remember_writes(self, sessions: Sequence[SessionRun], may_write: bool) -> None:
        """Notes what launches may have written into the checkout, so that later runs do not take it for other code."""
        starts = [launch.started for session in sessions for launch in session.results.values() if launch.started]
        span = (min(starts) - CLOCK_TICK, time.time() - CLOCK_TICK) if may_write and starts else None
        if may_write:
            self.checkout.note_own_writes()
        NonCodeFiles(self.checkout.top).note_run(span)
