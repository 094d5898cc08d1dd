"""Describes the source that a run tests, and notices what is written into it: by the user, or by launches."""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TypedDict

from gpumatrix.build.checkout_writes import in_folders_changed_since
from gpumatrix.errors import Unavailable
from gpumatrix.projects import Project
from gpumatrix.results import LaunchResult, Record, Source
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.results.source.fingerprint import WorkingTree
from gpumatrix.results.source.leftovers import PROGRAM_TEXT, NonCodeFiles
from gpumatrix.results.source.provenance import describe_source
from gpumatrix.runner.session import SessionRun
from gpumatrix.store.paths import cache, digest, read_state, write_whole

CLOCK_TICK = 0.01  # seconds by which a file's time may lag


class SourceWatch:
    """Watches the checkout of one run."""

    def __init__(self, project: Project) -> None:
        self._project, self._mode = project, project.manifest.project.source
        self.checkout = WorkingTree(project.source)
        self._launch_writes = _LaunchWrites(self.checkout)

    def describe(self, secrets: Secrets, with_untracked: bool) -> Source:
        return describe_source(self._project, self.checkout, secrets, with_untracked)

    def check(self, session: SessionRun, run_started: float) -> None:
        """Tells a session that has ended of edits during the run, and of passes that may rest on left-over files."""
        if session.results and (edited := self.checkout.edited_since(run_started)):
            session.record_edits(edited, run_started)
        if self._mode == "read-only":
            self._launch_writes.check(session)

    def remember_writes(self, sessions: Sequence[SessionRun], is_isolated: bool) -> None:
        """Notes what launches may have written into the checkout, so that later runs do not take it for other code."""
        may_write = self._mode == "writable" or (self._mode == "read-only" and not is_isolated)
        starts = [launch.started for session in sessions for launch in session.results.values() if launch.started]
        span = None
        if may_write and starts:
            span = (min(starts) - CLOCK_TICK, time.time() - CLOCK_TICK)
            if self._mode == "read-only":
                self._launch_writes.remember(sessions, min(starts))
        if may_write:
            self.checkout.note_own_writes()
        NonCodeFiles(self.checkout.top).note_run(span)


class _Write(TypedDict):
    changed: int  # the file's change time, in nanoseconds
    code: str  # the code of the run that left it
    passed: dict[str, bool]  # by SESSION/LAUNCH, for those that were running at that time


class _LaunchWrites:
    """Refuses a pass that may rest on a file which an earlier run left in a read-only checkout.

    Only a container keeps launches from writing there, and gpumatrix removes nothing from a checkout.
    """

    def __init__(self, checkout: WorkingTree) -> None:
        self._checkout = checkout
        self._file = cache() / "state" / f"writes-{digest(checkout.top)}.json"

    def check(self, session: SessionRun) -> None:
        """Fails the session if a launch has passed without writing anew what it left in an earlier run."""
        record, writes = session.record, self._untouched()
        for launch in session.results.values():
            doubtful = (path for path, write in writes.items() if _may_rest_on(path, write, record, launch))
            if paths := sorted(self._checkout.not_among_code(doubtful)):
                more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                message = (
                    f"{launch.name} may have passed only because an earlier run left {paths[0]}{more} in the source, "
                    'which is read-only; remove that, and write under {out} or set source = "copy" under [project]. '
                    "If the file is your own, `touch` it"
                )
                session.fail(Unavailable(message))

    def remember(self, sessions: Sequence[SessionRun], started: float) -> None:
        """Remembers the files that have appeared since the first launch `started`."""
        checkout, moment = self._checkout, round((started - CLOCK_TICK) * 1e9)
        times = {path: _change_time(path) for path in in_folders_changed_since(checkout.top, moment)}
        new = checkout.not_among_code(
            path for path, changed in times.items() if changed >= moment and not path.endswith(PROGRAM_TEXT)
        )
        if not new and not self._file.exists():
            return
        writes, leftovers = self._untouched(), NonCodeFiles(checkout.top)
        for path in (*new, *self._rewritten(moment)):
            changed = _change_time(path)
            if not leftovers.is_log(path) and (passed := _running_at(changed / 1e9, sessions)):
                writes[path] = _Write(changed=changed, code=sessions[0].record.code, passed=passed)
        with suppress(OSError):
            write_whole(self._file, json.dumps(writes))

    def _untouched(self) -> dict[str, _Write]:
        known = read_state(self._file, dict[str, _Write])
        return {path: write for path, write in known.items() if _change_time(path) == write["changed"]}

    def _rewritten(self, moment: int) -> list[str]:
        return [path for path in read_state(self._file) if _change_time(path) >= moment]


def _change_time(path: str) -> int:
    with suppress(OSError):
        return os.lstat(path).st_ctime_ns
    return 0


def _running_at(moment: float, sessions: Sequence[SessionRun]) -> dict[str, bool]:
    return {
        f"{session.record.session}/{name}": launch.status == "passed"
        for session in sessions
        for name, launch in session.results.items()
        if launch.started and launch.started - CLOCK_TICK <= moment <= session.ended_at(name)
    }


def _may_rest_on(path: str, write: _Write, record: Record, launch: LaunchResult) -> bool:
    """Says whether a launch may have passed because of a file that this run has not written anew."""
    had_passed = write["passed"].get(f"{record.session}/{launch.name}")
    if launch.status != "passed":
        return False
    if had_passed is False:
        return True
    # It was left by a launch that passed. That vouches for it until the code changes, and the launch may not make it.
    if write["code"] == record.code or os.path.isdir(path) or _has_new_sibling(path, record.started):
        return False
    if had_passed:
        return record.settings.filter is None and not launch.partial
    return bool(record.whole) and any(writer.startswith(f"{record.session}/") for writer in write["passed"])


def _has_new_sibling(path: str, since: float) -> bool:
    """Says whether a file has appeared beside it whose name differs only in its numbers, such as a time or a pid."""
    folder, name = os.path.split(path)
    pattern = re.compile(r"[\da-f]+".join(map(re.escape, re.split(r"[\da-f]*\d[\da-f]*", name))))
    siblings = (os.path.join(folder, each) for each in os.listdir(folder) if each != name and pattern.fullmatch(each))
    return any(_change_time(each) >= since * 1e9 for each in siblings)
