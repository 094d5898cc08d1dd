"""Turns what unittest tells its result into the supervisor's events.

A test begins before the set-up that it is the first to need, and ends after the tear-down that follows it. A
failure in that tear-down is not the test's.
"""

from __future__ import annotations

import inspect
import os
import sys
import time
import unittest
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, Sequence

if TYPE_CHECKING:
    from gpumatrix.supervisor.events import Problem, RankEvent, TestOutcome
    from gpumatrix.supervisor.plugin import gpumatrix_connection, gpumatrix_early_exits, gpumatrix_problems
else:
    import gpumatrix_connection
    import gpumatrix_early_exits
    import gpumatrix_problems

LONGEST_TEXT, problem_of = gpumatrix_problems.LONGEST_TEXT, gpumatrix_problems.of_error
MOST_PROBLEMS = 20  # of one test; each of a million subtests may fail


class UnittestEvents:
    def __init__(self, send: Callable[[RankEvent], None]) -> None:
        self._send = send
        self._name: str | None = None  # of the test that has begun
        self._test: Any = None
        self._since = 0.0
        self._has_entered = False
        self._outcomes: dict[TestOutcome, str] = {}  # of its parts, with their messages
        self._problems = 0
        self._suite: str | None = None  # that is being set up
        self._broken: dict[str, Problem] = {}  # by suite
        self._skipped: dict[str, str] = {}  # reasons by suite
        self.listeners: dict[str, Callable[..., None]] = {  # by the result's method
            "addSuccess": self._pass,
            "addFailure": self._fail,
            "addError": self._fail,
            "addSubTest": self._end_subtest,
            "addSkip": self._skip,
            "addExpectedFailure": self._fail_as_expected,
            "addUnexpectedSuccess": self._pass_unexpectedly,
        }

    def start_run(self, tests: list[str], waived: dict[str, str]) -> None:
        self._send({"event": "tests-started"})
        gpumatrix_connection.send_list(self._send, tests)
        gpumatrix_connection.send_mpi_library(self._send)
        for test, reason in waived.items():
            self._send({"event": "test-ended", "test": test, "outcome": "skipped", "seconds": 0, "message": reason})

    def end_run(self) -> None:
        self._end()
        gpumatrix_connection.send_mpi_library(self._send)
        self._send({"event": "tests-ended"})

    def end_by(self, error: Exception) -> None:
        """Ends the run by an error that no runner has caught, as when the file does not compile."""
        self._send({"event": "tests-started"})
        if isinstance(error, unittest.SkipTest):
            name = os.path.basename(problem_of(None, (type(error), error, error.__traceback__)).get("file") or "")
            self.start_run([], {os.path.splitext(name)[0]: str(error)})
            self.end_run()
            sys.exit(0)
        self._report(problem_of(self._name, (type(error), error, error.__traceback__)))
        self.end_run()

    def begin(self, name: str, test: Any) -> None:
        if name == self._name and not self._has_entered:
            return
        self._end()
        self._name, self._test, self._since = name, test, time.monotonic()
        self._has_entered, self._outcomes, self._problems = False, {}, 0
        _mark(f"starts {name}")
        self._send({"event": "test-started", "test": name})

    def enter(self) -> None:
        self._has_entered = True

    def set_up(self, suite: str) -> None:
        self._suite = suite
        self._broken.pop(suite, None)
        self._skipped.pop(suite, None)
        self._send({"event": "setting-up", "suite": suite, "name": None})

    def tear_down(self, name: str | None) -> None:
        self._send({"event": "tearing-down", "name": name})

    def end_set_up(self, suites: Sequence[str]) -> None:
        """unittest passes over a test without a word where one of these has failed or skipped."""
        if self._suite is not None:
            self._send({"event": "setting-up", "suite": None, "name": None})
        self._suite = None
        for suite in suites:
            if suite in self._broken:
                self._report({**self._broken[suite], "test": self._name, "suite": suite, "shared": "set-up"})
            elif suite in self._skipped:
                self._skip(None, self._skipped[suite])
            else:
                continue
            self._has_entered = True
            return

    def _end(self) -> None:
        if self._name is None:
            return
        order: list[TestOutcome] = ["failed", "xfailed", "passed", "skipped"]
        outcome: TestOutcome = next((each for each in order if each in self._outcomes), "skipped")
        seconds, message = time.monotonic() - self._since, self._outcomes.get(outcome, "")
        _mark(f"ends {self._name}")
        self._send(
            {"event": "test-ended", "test": self._name, "outcome": outcome, "seconds": seconds, "message": message}
        )
        self._name = self._test = None

    def _pass(self, _: Any) -> None:
        self._outcomes["passed"] = ""

    def _fail(self, test: Any, error: Any) -> None:
        problem = problem_of(self._name, error, getattr(self._test, "_testMethodName", None))
        is_shared = not isinstance(test, unittest.TestCase)  # it stands for a set-up or a tear-down
        if self._suite is not None:
            problem["message"] += f"\nin {test.id()}"
            self._broken.setdefault(self._suite, problem)
        elif is_shared:
            self._send({**problem, "test": test.id(), "shared": "tear-down"})
        elif type(test).__name__ == "_FailedTest":  # a module that could not be imported
            self._report({**problem, "shared": "set-up"})
        else:
            self._report(problem)
        self._note_early_exit(error)

    def _end_subtest(self, test: Any, subtest: Any, error: Any) -> None:
        if error is None:
            self._pass(test)
            return
        problem = problem_of(self._name, error, getattr(test, "_testMethodName", None))
        problem["message"] += f"\nin subTest{subtest.id()[len(test.id()) :][:LONGEST_TEXT]}"
        self._report(problem)
        self._note_early_exit(error)

    def _note_early_exit(self, error: Any) -> None:
        if self._problems <= MOST_PROBLEMS and (place := gpumatrix_early_exits.place_of_early_exit(error[1])):
            self._send({"event": "left-early", "test": self._name, "place": place})

    def _skip(self, _: Any, reason: Any) -> None:
        message = str(reason)[:LONGEST_TEXT]
        if self._suite is not None:
            self._skipped[self._suite] = message
        elif self._name is not None:
            self._outcomes.setdefault("skipped", message)
            self._send({"event": "skipping", "test": self._name, "message": message})

    def _fail_as_expected(self, _: Any, error: Any) -> None:
        self._outcomes["xfailed"] = f"expected to fail: {problem_of(self._name, error)['message']}"
        self._note_early_exit(error)

    def _pass_unexpectedly(self, test: Any) -> None:
        message = "passed, although it is marked expectedFailure"
        problem: Problem = {"event": "problem", "cause": "assertion", "test": self._name, "message": message}
        with suppress(AttributeError):
            code = inspect.unwrap(getattr(test, test._testMethodName)).__code__
            problem["file"], problem["line"] = code.co_filename, code.co_firstlineno
        self._pass(test)
        self._send({**problem, "unexpected_pass": True})

    def _report(self, problem: Problem) -> None:
        self._outcomes["failed"] = ""
        self._problems += 1
        if self._problems <= MOST_PROBLEMS:
            self._send(problem)


def _mark(words: str) -> None:
    """Marks the log, so that what it holds can be given to the right test."""
    with suppress(OSError):
        os.write(2, f"\n[gpumatrix] {words}\n".encode(errors="backslashreplace"))
