"""Refuses a pass that may rest on a file which an earlier run left in a read-only checkout.

Only a container keeps launches from writing there, and gpumatrix removes nothing from a checkout.
"""

import json
import os
import re
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TypedDict

from gpumatrix.build.checkout_writes import in_folders_changed_since
from gpumatrix.build.stale_files import remove_bytecode_of
from gpumatrix.errors import Unavailable
from gpumatrix.results import LaunchResult, Record
from gpumatrix.results.source.fingerprint import WorkingTree
from gpumatrix.results.source.leftovers import PROGRAM_TEXT, NonCodeFiles
from gpumatrix.runner.killed_runs import KilledRun, killed_runs, noted_while_alive
from gpumatrix.runner.session import SessionRun
from gpumatrix.store.file_uses import FileWatch, Uses, own_read
from gpumatrix.store.paths import cache, digest, read_state, write_whole
from gpumatrix.store.sources import OF_EDITORS

CLOCK_TICK = 0.01  # seconds by which a file's time may lag
_HEAD = 1 << 16  # so many bytes tell a file that was appended to from one that was written anew
_NEVER_INPUT = (*OF_EDITORS, ".gcda")  # gcov reads its counters only to add to them
_NO_CODE = ""  # of a file whose writers were cut short, and so have neither vouched for it nor failed without it


class _Leftover(TypedDict):
    changed: int  # the file's change time, in nanoseconds
    size: int
    head: int  # a checksum of its first bytes
    code: str  # that of the run which left it
    passed: dict[str, bool]  # by SESSION/LAUNCH, for those that were running at that time
    is_built_in: bool  # a build or a prepare step has read it, and need not do so again to hand it on


class _State(TypedDict):
    files: dict[str, _Leftover]
    passes: dict[str, str]  # by SESSION/LAUNCH and filter: the code of its last pass that was not refused


class LaunchLeftovers:
    """Follows what one run does with the files that appeared during earlier runs' launches, and notes new ones."""

    def __init__(
        self, checkout: WorkingTree, sessions: Sequence[SessionRun], may_write: bool, cleanup: ExitStack
    ) -> None:
        self._checkout, self._sessions = checkout, sessions
        self._file = cache() / "state" / f"leftovers-{digest(checkout.top)}.json"
        for killed in killed_runs(checkout.top):
            self._remember_killed(killed)
        state = self._stored()
        self._known = {path: state["files"][path] for path in checkout.untracked_among(state["files"])}
        self._passes = state["passes"]
        self._refused: set[str] = set()
        self._watch = FileWatch(self._known) if self._known else None
        if self._watch:
            cleanup.callback(self._watch.close)
            remove_bytecode_of(self._known)  # or Python would import them without reading them
        self._cleanup, self._needs_note = cleanup, may_write
        cleanup.callback(self._remember, may_write)

    def before_launches(self) -> None:
        if self._needs_note:
            self._needs_note = False
            self._cleanup.enter_context(noted_while_alive(self._checkout.top, self._chosen, self._own_files))

    def check(self, session: SessionRun) -> None:
        """Fails the session if one of its launches may have passed because of a leftover."""
        for launch in session.results.values():
            if launch.status != "passed":
                continue
            if paths := sorted(path for path in self._known if self._may_rest_on(path, session, launch)):
                self._refused.add(_label(session.record, launch))
                more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                message = (
                    f"{launch.name} may have passed only because an earlier run left {paths[0]}{more} in the source, "
                    'which is read-only; remove that, and write under {out} or set source = "copy" under [project]. '
                    "If the file is your own, `touch` it"
                )
                session.fail(Unavailable(message))

    def _remember(self, may_write: bool) -> None:
        """Stores what later runs need to know, once every session has been checked."""
        files = self._stored()["files"]  # another run may have added some
        starts = [launch.started for session in self._sessions for launch in session.results.values() if launch.started]
        written = self._written_since(min(starts), self._known, self._own_files) if may_write and starts else {}
        for path, status in written.items():
            if running := self._running_at(status.st_ctime):
                passed = {_label(*each): self._has_passed(*each) for each in running}
                is_cut_short = {launch.status for _, launch in running} - {"passed"} == {"cancelled"}
                files[path] = _leftover(path, status, _NO_CODE if is_cut_short else self._code, passed)
        for path in files.keys() & self._known.keys():
            files[path]["is_built_in"] = self._is_built_in(path)
        self._store(_State(files=files, passes=self._passes_so_far()))

    def _remember_killed(self, run: KilledRun) -> None:
        """Does the same for a run that could not. None of its launches is known to have passed."""
        state, earlier = self._stored(), read_state(self._file, _State).get("files", {})
        for path, status in self._written_since(run.started, earlier, run.own_files).items():
            if status.st_ctime <= run.ended:
                state["files"].setdefault(path, _leftover(path, status, _NO_CODE, dict.fromkeys(run.launches, False)))
        self._store(state)

    def _store(self, state: _State) -> None:
        with suppress(OSError):
            if state["files"]:
                write_whole(self._file, json.dumps(state))
            else:
                self._file.unlink()

    def _stored(self) -> _State:
        """Reads the state, less the files that the user has changed or removed since."""
        state = read_state(self._file, _State)
        files = {path: each for path, each in state.get("files", {}).items() if _change_time(path) == each["changed"]}
        return _State(files=files, passes=state.get("passes", {}))

    @cached_property
    def _code(self) -> str:
        settings = self._sessions[0].record.settings
        return digest(self._checkout.code_without(self._known), settings.package, settings.env)

    @cached_property
    def _non_code(self) -> NonCodeFiles:
        return NonCodeFiles(self._checkout.top)

    @cached_property
    def _own_files(self) -> set[str]:
        return self._checkout.untracked_code - self._known.keys()

    @cached_property
    def _chosen(self) -> set[str]:
        return {f"{each.record.session}/{launch.name}" for each in self._sessions for launch in each.plan.launches}

    def _written_since(self, started: float, earlier: Iterable[str], own_files: set[str]) -> dict[str, os.stat_result]:
        """Finds the new files, and the earlier leftovers that were written anew. Their folders do not show that."""
        moment, written = round((started - CLOCK_TICK) * 1e9), {}
        for path in {*in_folders_changed_since(self._checkout.top, moment), *earlier} - own_files:
            with suppress(OSError):
                status = os.lstat(path)
                is_input = not path.endswith(_NEVER_INPUT) and not self._non_code.is_output(path)
                if status.st_ctime_ns >= moment and is_input:
                    written[path] = status
        return {path: written[path] for path in self._checkout.untracked_among(written)}

    def _running_at(self, moment: float) -> list[tuple[Record, LaunchResult]]:
        return [
            (session.record, launch)
            for session in self._sessions
            for launch in session.results.values()
            if launch.started and launch.started - CLOCK_TICK <= moment <= session.ended_at(launch.name)
        ]

    def _has_passed(self, record: Record, launch: LaunchResult) -> bool:
        return launch.status == "passed" and _label(record, launch) not in self._refused

    def _passes_so_far(self) -> dict[str, str]:
        return {key: code for key, code in self._stored()["passes"].items() if code == self._code} | {
            _selection(session.record, launch): self._code
            for session in self._sessions
            for launch in session.results.values()
            if self._has_passed(session.record, launch)
        }

    def _uses(self, path: str) -> Uses | None:
        return self._watch.uses_of(path) if self._watch else None

    def _may_rest_on(self, path: str, session: SessionRun, launch: LaunchResult) -> bool:
        if self._was_read(path, session, launch) and not self._would_be_made_again(path, session.record, launch):
            return True
        is_untouched = _change_time(path) == self._known[path]["changed"]
        return is_untouched and self._may_need_it_to_exist(path, session.record, launch)

    def _was_read(self, path: str, session: SessionRun, launch: LaunchResult) -> bool:
        """Says whether what the earlier run wrote into the file may have reached the launch."""
        leftover, uses = self._known[path], self._uses(path) or Uses()
        reads = uses.reads | (uses.later_reads if uses.later_reads and _was_appended_to(path, leftover) else set())
        if self._non_code.is_log(path):
            return any((launch.started or 0) <= moment <= session.ended_at(launch.name) for moment in reads)
        # An earlier reader may have compiled or copied it.
        return leftover["is_built_in"] or any(moment <= session.ended_at(launch.name) for moment in reads)

    def _is_built_in(self, path: str) -> bool:
        reads = (self._uses(path) or Uses()).reads
        ends = [session.ended_at(name) for session in self._sessions for name in session.results]
        last = max(ends, default=time.time())
        return self._known[path]["is_built_in"] or any(each < last and not self._running_at(each) for each in reads)

    def _would_be_made_again(self, path: str, record: Record, launch: LaunchResult) -> bool:
        """Says whether the file is a mere cache: this code has made it and passed, and all who may have made it run."""
        leftover = self._known[path]
        passes = (self._passes.get(key) for key in (_label(record, launch), _selection(record, launch)))
        return leftover["code"] == self._code and self._code in passes and self._chosen >= leftover["passed"].keys()

    def _may_need_it_to_exist(self, path: str, record: Record, launch: LaunchResult) -> bool:
        """Judges a file that this run has not written anew. Nothing tells who has looked whether it is there."""
        leftover = self._known[path]
        had_passed, is_same_code = leftover["passed"].get(_label(record, launch)), leftover["code"] == self._code
        if path.endswith((*PROGRAM_TEXT, ".log")):  # these are there to be read
            if self._uses(path) and not launch.nodes:  # and a read would have been seen
                return had_passed is False and is_same_code and not _has_new_sibling(path, record.started)
        elif self._non_code.is_log(path):
            return False
        if is_same_code:  # a launch that passed has left it, and so vouches for it
            return had_passed is False and not _has_new_sibling(path, record.started)
        if (had_passed is not False and os.path.isdir(path)) or _has_new_sibling(path, record.started):
            return False
        is_near = had_passed is not None or any(each.startswith(f"{record.session}/") for each in leftover["passed"])
        return is_near and all(map(self._has_made_all_it_makes, leftover["passed"]))

    def _has_made_all_it_makes(self, label: str) -> bool:
        """Says whether a launch of an earlier run has passed all its tests in this one, or exists no more."""
        name, _, launch = label.partition("/")
        if not (session := next((each for each in self._sessions if each.record.session == name), None)):
            return False
        if result := session.results.get(launch):
            return result.status == "passed" and _selection(session.record, result) == label
        return session.is_whole and all(each.name != launch for each in session.plan.session.launches)


def _leftover(path: str, status: os.stat_result, code: str, passed: dict[str, bool]) -> _Leftover:
    head = _checksum(path, status.st_size)
    return _Leftover(
        changed=status.st_ctime_ns, size=status.st_size, head=head, code=code, passed=passed, is_built_in=False
    )


def _label(record: Record, launch: LaunchResult) -> str:
    return f"{record.session}/{launch.name}"


def _selection(record: Record, launch: LaunchResult) -> str:
    """Names the launch and the tests that it ran. For all of its tests, that is its label."""
    if record.settings.filter is None and not launch.partial:
        return _label(record, launch)
    return f"{_label(record, launch)} {digest(sorted(case.name for case in launch.cases), record.settings.filter)}"


def _change_time(path: str) -> int:
    with suppress(OSError):
        return os.lstat(path).st_ctime_ns
    return 0


def _checksum(path: str, size: int) -> int:
    with suppress(OSError):
        if os.path.isfile(path):
            with own_read(path), open(path, "rb") as file:
                return zlib.crc32(file.read(min(size, _HEAD)))
    return 0


def _was_appended_to(path: str, leftover: _Leftover) -> bool:
    with suppress(OSError):
        return 0 < leftover["size"] < os.path.getsize(path) and _checksum(path, leftover["size"]) == leftover["head"]
    return False


def _has_new_sibling(path: str, since: float) -> bool:
    """Says whether a file has appeared beside it whose name differs only in its numbers, such as a time or a pid."""
    folder, name = os.path.split(path)
    pattern = re.compile(r"[\da-f]+".join(map(re.escape, re.split(r"[\da-f]*\d[\da-f]*", name))))
    siblings = (os.path.join(folder, each) for each in os.listdir(folder) if each != name and pattern.fullmatch(each))
    return any(_change_time(each) >= since * 1e9 for each in siblings)
