"""Passes on what a launch says of its tests: as they run, and afterwards in its JUnit files."""

from __future__ import annotations

import glob
import os
import time
from functools import partial
from typing import Any

from ..events import RankEvent, ReportEvent, ReportRead, TestsListed
from ..frameworks import LISTENERS, CommandAdditions, RankContext
from ..loop import Loop, Reader
from ..protocol import Emitter, Job
from ..scrubber import Scrubber
from .junit import read_report

MOST_TROUBLED = 200  # failed tests of one rank whose own output is looked for
LISTED_AT_ONCE = 1000


class Reporting:
    def __init__(self, job: Job, scratch: str, loop: Loop, emit: Emitter) -> None:
        self._job, self._scratch, self._loop, self._emit = job, scratch, loop, emit
        self.scrubber = Scrubber(job["secrets"])
        self.listener = LISTENERS.get(job["framework"])
        self.last_progress = time.monotonic()  # when a test last started or ended
        self.started: dict[str, int] = {}  # the tests that any rank has started, with their place in that order
        self._contexts: list[RankContext] = []
        self._old_files: dict[str, dict[str, int]] = {}
        self._failed: dict[int, dict[str, None]] = {}  # tests, by rank
        self._running: dict[int, dict[str, None]] = {}
        self._any_reported_failed = False

    def begin(self) -> None:
        self._old_files = self._junit_files()

    def listen_to(self, rank: int, env: dict[str, str], log: Reader) -> CommandAdditions:
        if not self.listener:
            return CommandAdditions([], {})
        self._failed[rank], self._running[rank] = {}, {}
        report, send = f"{self._scratch}/report-{rank}.xml", partial(self._send, rank)
        self._contexts.append(RankContext(self._job, rank, env, self._scratch, report, self._loop, send, log))
        return self.listener.listen(self._contexts[-1])

    def running(self, rank: int | None) -> list[str]:
        return [] if rank is None else list(self._running.get(rank, ()))

    def troubled_tests(self, rank: int) -> list[str]:
        """The rank's tests that have failed, or have not ended."""
        return list({**self._failed[rank], **self._running[rank]})

    @property
    def had_trouble(self) -> bool:
        return self._any_reported_failed or any(map(self.troubled_tests, self._failed))

    def read_list(self) -> None:
        """Every rank has listed its tests, and the first speaks for all."""
        tests = self.listener.listed(self._contexts[0]) if self.listener and self._contexts else []
        for start in range(0, len(tests), LISTED_AT_ONCE):
            self._emit.send(TestsListed(event="tests-listed", rank=0, tests=tests[start : start + LISTED_AT_ONCE]))

    def read_reports(self) -> None:
        reports: list[tuple[int | None, str]] = [(each.rank, each.report) for each in self._contexts]
        for pattern, files in self._junit_files().items():
            before = self._old_files.get(pattern, files)
            fresh = sorted(path for path, changed in files.items() if before.get(path) != changed)
            reports += [(None, path) for path in fresh]
            if not fresh:
                self._emit.send(ReportRead(event="report", rank=None, error=f"wrote no report at {pattern}"))
        for rank, path in reports:
            for event in read_report(path):
                self._relay(event, rank)
                self._any_reported_failed |= event.get("outcome") == "failed"

    def _junit_files(self) -> dict[str, dict[str, int]]:
        """The JUnit files by pattern, with their change times, so that an earlier run's report is never judged."""
        return {
            pattern: {path: os.stat(path).st_ctime_ns for path in glob.glob(pattern, recursive=True)}
            for pattern in self._job["junit"]
        }

    def _send(self, rank: int, event: RankEvent) -> None:
        self._relay(event, rank)
        if event["event"] == "test-started":
            self._running[rank][event["test"]] = None
            self.started.setdefault(event["test"], len(self.started))
        elif event["event"] == "test-ended":
            self._running[rank].pop(event["test"], None)
        elif event["event"] == "problem" and event["test"] and len(self._failed[rank]) < MOST_TROUBLED:
            self._failed[rank][event["test"]] = None
        if event["event"] in ("tests-started", "test-started", "test-ended"):
            self.last_progress = time.monotonic()

    def _relay(self, event: RankEvent | ReportEvent, rank: int | None) -> None:
        """Secrets go first: reports cut these texts short, after which a part of one would not be found."""
        texts: Any = event
        for key in ("message", "details", "output"):
            if texts.get(key):
                texts[key] = self.scrubber.hide(texts[key])
        self._emit.relay(event, rank)
