"""Turns what gtest sends to --gtest_stream_result_to into events.

The stream does not tell a skip from a failure: both send a message and `passed=0`. So a message counts as a failure
at once only by the macro on its source line or by gtest's own wording. The end of the suite, which does tell, and
the XML report settle the rest.
"""

from __future__ import annotations

import re
from typing import Callable, Iterator

from .protocol import Event, shorten

_FAILURE = re.compile(
    r"(Expected equality of these values:|Expected: |Value of: |Failed(\n|$)|The difference between |Death test: "
    r"|(Unknown )?C\+\+ exception |Actual function call count |\s*(Unexpected|Uninteresting) mock function call"
    r"|Mock function called more times|.{1,2000}? evaluates to false, where\n)"
)
_ASSERTION = re.compile(r"\b((ASSERT|EXPECT)_PRED_FORMAT\d|GTEST_(NON)?FATAL_FAILURE_)\(")
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")


def _fields(line: bytes) -> dict[str, str]:
    pairs = (field.partition(b"=") for field in line.split(b"&"))
    return {
        name.decode(errors="replace"): _ESCAPE.sub(lambda code: bytes([int(code[1], 16)]), value).decode(
            errors="backslashreplace"
        )
        for name, _, value in pairs
    }


class GtestStream:
    def __init__(self, source_line: Callable[[str, int], str]) -> None:
        self.source_line = source_line
        self.suite = ""
        self.test: str | None = None
        self.problems = 0  # in this test
        self.unclear: Event | None = None  # this test's message, if it may be a skip's
        self.doubts: list[Event] = []  # those of this suite's tests
        self.blamed: list[str | None] = []  # this suite's tests that we called failed
        self.any_failed = False

    def feed(self, line: bytes) -> Iterator[Event]:
        fields = _fields(line)
        event, passed = fields.get("event"), fields.get("passed") == "1"
        if event == "TestProgramStart":
            yield {"event": "tests-started"}
        elif event == "TestCaseStart":
            self.suite, self.doubts, self.blamed = fields.get("name", ""), [], []
        elif event == "TestStart":
            self.test, self.problems, self.unclear = f"{self.suite}.{fields.get('name')}", 0, None
            yield {"event": "test-started", "test": self.test}
        elif event == "TestPartResult":
            yield from self._message(fields)
        elif event == "TestEnd":
            yield self._test_ended(passed, fields.get("elapsed_time", ""))
        elif event == "TestCaseEnd":
            yield from self._suite_ended(passed)
        elif event == "TestProgramEnd":
            if not passed and not self.any_failed:
                yield self._blame(self.unclear or {"test": None, "message": "gtest failed outside any test"})
            yield {"event": "tests-ended"}

    def _message(self, fields: dict[str, str]) -> Iterator[Event]:
        message, line = fields.get("message", ""), fields.get("line", "")
        if message.startswith("Succeeded"):
            return
        details = {"test": self.test, "message": shorten(message.strip()), "file": fields.get("file") or None}
        problem = {**details, "line": int(line) if line.isdigit() else None}
        code = self.source_line(fields.get("file", ""), int(line)) if line.isdigit() else ""
        skips, asserts = "GTEST_SKIP" in code, _ASSERTION.search(code)
        if not (asserts if bool(asserts) != skips else _FAILURE.match(message)):
            self.unclear = self.unclear or problem
        elif self.problems < 5:
            self.problems += 1
            yield self._blame(problem)

    def _blame(self, problem: Event) -> Event:
        self.blamed.append(problem["test"])
        self.any_failed = True
        return {"event": "problem", "cause": "assertion", **problem}

    def _test_ended(self, passed: bool, elapsed: str) -> Event:
        outcome = "passed" if passed else "failed" if self.problems else "skipped"
        unclear = self.unclear or {"test": self.test, "message": ""}
        if outcome == "skipped":
            self.doubts.append(unclear)
        test, self.test, self.problems, self.unclear = self.test, None, 0, None
        seconds = int(elapsed[:-2]) / 1000 if elapsed[:-2].isdigit() else 0
        message = unclear["message"] if outcome == "skipped" else ""
        return {"event": "test-ended", "test": test, "outcome": outcome, "seconds": seconds, "message": message}

    def _suite_ended(self, passed: bool) -> Iterator[Event]:
        if passed:
            yield from ({"event": "acquitted", "test": test} for test in self.blamed)
        elif not self.blamed:
            # Something here failed. If we pick a skip by mistake, the rank's XML report corrects us.
            outside = self.unclear or {"test": None, "message": f"the set-up or teardown of {self.suite} failed"}
            yield self._blame(self.doubts[-1] if self.doubts and not self.unclear else outside)
        self.unclear = None
