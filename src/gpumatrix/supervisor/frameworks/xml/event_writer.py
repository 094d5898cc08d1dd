"""Tells the events of one rank of Catch2 or doctest, which run their tests in the same way."""

from __future__ import annotations

import signal
import time
from typing import Callable

from ...events import (
    Dying,
    Problem,
    ProblemWithdrawn,
    RankEvent,
    TestEnded,
    TestOutcome,
    TestsEnded,
    TestsListed,
    TestsStarted,
    TestStarted,
)
from ...protocol import shorten
from .catalogue import Catalogue, DeclaredTest, PartSelection

MOST_PROBLEMS = 20  # of one test; a check in a loop may fail a million times
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL")


class RankEventWriter:
    def __init__(
        self, send: Callable[[RankEvent], None], catalogue: Catalogue, selection: PartSelection | None
    ) -> None:
        self.send, self._catalogue, self._selection = send, catalogue, selection
        self._wanted = set(selection.to_run) if selection else None
        self.test: str | None = None  # that is running
        self._entry = DeclaredTest("", "", 0)
        self._since = 0.0
        self._may_fail = False
        self._problems: list[Problem] = []
        self._any_failed = self._last_failed = False

    def start_run(self) -> None:
        self.send(TestsStarted(event="tests-started"))
        for test, reason in self._selection.waived.items() if self._selection else ():
            self.send(TestEnded(event="test-ended", test=test, outcome="skipped", seconds=0, message=reason))

    def end_run(self, failed_tests: int) -> None:
        """The framework's own count is a second witness."""
        if failed_tests and not self._any_failed:
            message = f"its summary counts failed tests ({failed_tests}), but it has named none"
            self.send(Problem(event="problem", cause="assertion", test=None, message=message))
        if self._selection and self._last_failed:  # it may have stopped for that, and owe the rest
            self.send(TestsListed(event="tests-listed", tests=self._selection.to_run))
        self.send(TestsEnded(event="tests-ended"))

    def report_not_run(self, entry: DeclaredTest, reason: str) -> None:
        """Reports a test that the framework has not run, unless we have left it out ourselves."""
        test = self._catalogue.name_of(entry)
        if self._wanted is None or test in self._wanted:
            self.send(TestEnded(event="test-ended", test=test, outcome="skipped", seconds=0, message=reason))

    def start_test(self, entry: DeclaredTest, may_fail: bool) -> None:
        self.test, self._entry, self._may_fail = self._catalogue.name_of(entry), entry, may_fail
        self._since, self._problems = time.monotonic(), []
        self.send(TestStarted(event="test-started", test=self.test))

    def fail(self, message: str, file: str, line: int) -> None:
        """Reports a failed assertion at once, because the test may never end; but not where the test may expect it."""
        if len(self._problems) == MOST_PROBLEMS:
            return
        problem = Problem(event="problem", cause="assertion", test=self.test, message=shorten(message))
        problem["file"], problem["line"] = file or None, line or None
        self._problems.append(problem)
        if not self._may_fail:
            self.send(problem)

    def die(self, message: str) -> None:
        """Reports a fault that the signal handler of the framework names. It also catches harmless signals."""
        name = message.partition(" ")[0]
        if name in _FAULTS:
            self.send(Dying(event="dying", signal=int(getattr(signal, name))))

    def end_failed(self, otherwise: str) -> None:
        """Ends the test as failed. `otherwise` says why, where no assertion has."""
        if not self._problems:
            self.fail(otherwise, self._entry.file, self._entry.line)
        for problem in self._problems if self._may_fail else ():
            self.send(problem)
        self._any_failed = True
        self._end("failed")

    def end_without_failure(self, why_skipped: str | None = None) -> None:
        if self._problems and not self._may_fail:
            self.send(ProblemWithdrawn(event="problem-withdrawn", test=self.test))
        if self._problems:
            self._end("xfailed", f"expected to fail: {self._problems[0]['message']}")
        elif why_skipped is None:
            self._end("passed")
        else:
            self._end("skipped", why_skipped)

    def _end(self, outcome: TestOutcome, message: str = "") -> None:
        if self.test is not None:
            seconds = time.monotonic() - self._since
            self.send(TestEnded(event="test-ended", test=self.test, outcome=outcome, seconds=seconds, message=message))
        self.test, self._may_fail = None, False
        self._last_failed = outcome in ("failed", "xfailed")
