"""Turns what gtest sends to --gtest_stream_result_to into events.

The stream does not tell a skip from a failure: both send a message and `passed=0`. So a message counts as a failure
at once only by the macro on its source line or by gtest's own wording. The end of the suite, which does tell, and
the XML report settle the rest.
"""

from __future__ import annotations

import re
from typing import Callable, Iterator

from ..events import (
    SET_UP,
    TEAR_DOWN,
    Problem,
    ProblemWithdrawn,
    SettingUp,
    Skipping,
    TestEnded,
    TestEvent,
    TestOutcome,
    TestsEnded,
    TestsStarted,
    TestStarted,
)
from ..protocol import shorten

MOST_PROBLEMS = 5  # of one test
_FAILURE = re.compile(
    r"(Expected equality of these values:|Expected: |Value of: |Failed(\n|$)|The difference between |Death test: "
    r"|(Unknown )?C\+\+ exception |Actual function call count |\s*(Unexpected|Uninteresting) mock function call"
    r"|Mock function called more times|.{1,2000}? evaluates to false, where\n)"
)
_ASSERTION = re.compile(r"\b((ASSERT|EXPECT)_PRED_FORMAT\d|GTEST_(NON)?FATAL_FAILURE_)\(")
_GLOBAL_SET_UP, _GLOBAL_TEARDOWN = "Environment.SetUp", "Environment.TearDown"
_START = re.compile(rb"event=(Test(?:Case)?Start)&name=(.*)", re.DOTALL)
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")


def _fields(line: bytes) -> dict[str, str]:
    if found := _START.fullmatch(line):  # gtest does not escape these names
        return {"event": found[1].decode(), "name": found[2].decode(errors="backslashreplace")}
    fields = {}
    for field in line.split(b"&"):
        name, _, escaped = field.partition(b"=")
        value = _ESCAPE.sub(lambda code: bytes([int(code[1], 16)]), escaped)
        fields[name.decode(errors="replace")] = value.decode(errors="backslashreplace")
    return fields


def _problem(test: str | None, message: str) -> Problem:
    return Problem(event="problem", cause="assertion", test=test, message=message)


def _is_failure(message: str, code: str) -> bool:
    """Whether a message is a failure's. `code` is the source line that it came from, if that could be read."""
    skips, asserts = "GTEST_SKIP" in code, bool(_ASSERTION.search(code))
    if skips != asserts:
        return asserts
    return bool(_FAILURE.match(message))


class GtestStream:
    def __init__(self, source_line: Callable[[str, int], str], fails_fast: bool = False) -> None:
        self.source_line, self.fails_fast = source_line, fails_fast
        self.suite = ""
        self.test: str | None = None
        self.step = _GLOBAL_SET_UP  # the name of what runs when no test does
        self.problems = 0  # in this test or step
        self.of_gpu = 0  # this test's problems that mention CUDA
        self.unclear: Problem | None = None  # this test's message, if it may be a skip's
        self.is_skip = False  # its source line says so
        self.doubts: list[Problem] = []  # those of this suite's tests
        self.blamed: list[str | None] = []  # this suite's tests that we called failed
        self.unsure: list[str] = []  # and those whose skip we doubted
        self.any_failed = False

    def feed(self, line: bytes) -> Iterator[TestEvent]:
        fields = _fields(line)
        event, passed = fields.get("event"), fields.get("passed") == "1"
        if event == "TestProgramStart":
            yield TestsStarted(event="tests-started")
        elif event == "TestIterationStart":
            self.step = _GLOBAL_SET_UP
        elif event == "TestCaseStart":
            self.suite, self.doubts, self.blamed, self.problems = fields.get("name", ""), [], [], 0
            self.step, self.unsure = self._set_up, []
            yield SettingUp(event="setting-up", suite=self.suite, name=self.step)
        elif event == "TestStart":
            self.test, self.problems, self.unclear = f"{self.suite}.{fields.get('name')}", 0, None
            self.step, self.of_gpu = f"{self.suite}.TearDownTestSuite", 0
            yield TestStarted(event="test-started", test=self.test)
        elif event == "TestPartResult":
            yield from self._message(fields)
        elif event == "TestEnd":
            yield from self._test_ended(passed, fields.get("elapsed_time", ""))
        elif event == "TestCaseEnd":
            yield from self._suite_ended(passed)
        elif event == "TestProgramEnd":
            yield from self._program_ended(passed)

    @property
    def _set_up(self) -> str:
        return f"{self.suite}.SetUpTestSuite"

    def _message(self, fields: dict[str, str]) -> Iterator[Problem | Skipping]:
        message, file, line = fields.get("message", ""), fields.get("file", ""), fields.get("line", "")
        if message.startswith("Succeeded"):
            return
        problem = _problem(self.test or self.step, shorten(message.strip()))
        if self.test is None:
            problem["shared"] = SET_UP if self.step in (self._set_up, _GLOBAL_SET_UP) else TEAR_DOWN
        if problem["test"] == self._set_up:
            problem["suite"] = self.suite
        problem["file"] = file or None
        problem["line"] = int(line) if line.isdigit() else None
        code = self.source_line(file, int(line)) if line.isdigit() else ""
        if _is_failure(message, code):
            self.problems += 1
            self.of_gpu += "cuda" in message.lower()
            # An error of the GPU among the later ones still tells why the next tests fail.
            if self.problems <= MOST_PROBLEMS or ("cuda" in message.lower() and self.of_gpu <= MOST_PROBLEMS):
                yield self._blame(problem)
        elif not self.unclear:
            self.unclear, self.is_skip = problem, "SKIP" in code.upper()
            yield Skipping(event="skipping", test=self.test or self.step, message=problem["message"])

    def _blame(self, problem: Problem) -> Problem:
        self.blamed.append(problem["test"])
        self.any_failed = True
        return problem

    def _test_ended(self, passed: bool, elapsed: str) -> Iterator[TestEnded]:
        if self.test is None:
            return  # a forked child has ended it already
        if self.fails_fast and self._follows_a_failure():
            test, self.test, self.unclear = self.test, None, None
            yield TestEnded(event="test-ended", test=test, outcome="skipped", seconds=0, message="", passed_over=True)
            return
        outcome: TestOutcome = "passed" if passed else "failed"
        message, is_doubtful = "", False
        if not passed and not self.problems:
            doubt = self.unclear or _problem(self.test, "")
            self.doubts.append(doubt)
            is_doubtful = bool(doubt["message"]) and not self.is_skip
            outcome, message = "skipped", doubt["message"]
        milliseconds = elapsed[: -len("ms")]
        seconds = int(milliseconds) / 1000 if milliseconds.isdigit() else 0
        test, self.test, self.problems, self.unclear = self.test, None, 0, None
        ending = TestEnded(event="test-ended", test=test, outcome=outcome, seconds=seconds, message=message)
        if is_doubtful:
            ending["doubtful"] = True
            self.unsure.append(test)
        yield ending

    def _follows_a_failure(self) -> bool:
        """Whether --gtest_fail_fast has skipped this test: without a message, or a line that asks for it."""
        is_bare_skip = self.unclear is not None and not self.unclear["message"] and not self.is_skip
        return is_bare_skip and (self.any_failed or bool(self.unsure))

    def _suite_ended(self, passed: bool) -> Iterator[TestEvent]:
        if self.step == self._set_up:  # no test has followed it
            yield SettingUp(event="setting-up", suite=None, name=None)
        if passed:
            yield from (ProblemWithdrawn(event="problem-withdrawn", test=test) for test in (*self.blamed, *self.unsure))
        elif not self.blamed:
            yield self._blame(self._suspect())
        self.step, self.unclear, self.problems = _GLOBAL_TEARDOWN, None, 0

    def _suspect(self) -> Problem:
        """Something in the suite failed. If we pick a skip by mistake, the rank's XML report corrects us."""
        if self.unclear:
            return self.unclear
        if self.doubts:
            return self.doubts[-1]
        problem = _problem(f"{self.suite} (set-up or teardown)", f"the set-up or teardown of {self.suite} failed")
        return {**problem, "shared": TEAR_DOWN}

    def _program_ended(self, passed: bool) -> Iterator[Problem | TestsEnded]:
        if not passed and not self.any_failed:
            yield self._blame(self.unclear or _problem(None, "gtest failed outside any test"))
        yield TestsEnded(event="tests-ended")
