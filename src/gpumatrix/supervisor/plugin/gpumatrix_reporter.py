"""Turns pytest's reports into the supervisor's events."""

from __future__ import annotations

import os
import re
import signal
import unittest
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, Iterable

import pytest

if TYPE_CHECKING:
    from gpumatrix.supervisor.events import Problem, RankEvent, TestEnded, TestOutcome
    from gpumatrix.supervisor.plugin import gpumatrix_connection, gpumatrix_early_exits, gpumatrix_problems
else:
    import gpumatrix_connection
    import gpumatrix_early_exits
    import gpumatrix_problems


class PytestEvents:
    def __init__(self, send: Callable[[RankEvent], None]) -> None:
        self.send = send
        self.results: dict[str, TestEnded] = {}  # of the tests that are running
        self.subtests: dict[str, list[Any]] = {}  # their subtests' reports
        self.to_be_retried: set[str] = set()
        self.listed = False
        self.worker_status: int | None = None

    def pytest_sessionstart(self) -> None:
        self.send({"event": "tests-started"})

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.send({**_problem(report), "shared": "set-up"})
        elif report.skipped:
            self.send(_skipped(report.nodeid, _skip_reason(report)))

    def pytest_collection_finish(self, session: Any) -> None:
        self._list(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._list(ids)

    def _list(self, tests: Iterable[str]) -> None:
        if self.listed:  # by another worker
            return
        self.listed = True
        gpumatrix_connection.send_list(self.send, tests)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self.worker_status = None
        if error:
            with suppress(Exception):  # xdist has no public way to say how a worker ended
                self.worker_status = node.gateway._io.popen.wait(2)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.results[nodeid] = _skipped(nodeid, "")  # until one of its phases says otherwise
        self.subtests[nodeid] = []
        self.to_be_retried.discard(nodeid)
        self.send({"event": "test-started", "test": nodeid})

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.nodeid not in self.results:
            self.pytest_runtest_logstart(report.nodeid)
        result = self.results[report.nodeid]
        is_subtest = hasattr(report, "context")
        if is_subtest:
            self.subtests[report.nodeid].append(report)
        else:
            result["seconds"] += report.duration
        result["properties"].update({str(name): str(value)[:200] for name, value in report.user_properties})
        for problem in getattr(report, "gpumatrix_problems", ()):
            self.send(problem)
        self._judge(report)

    def _judge(self, report: Any) -> None:
        is_of_tear_down = hasattr(report, "gpumatrix_is_of_tear_down")
        if report.when == "???":  # the word of xdist and pytest-forked for a process that died
            self._send_death(report)
        elif report.outcome == "rerun":  # pytest-rerunfailures' word for a failure that gets another try
            self.to_be_retried.add(report.nodeid)
            self.send({**_problem(report), "retried": True})
        elif is_of_tear_down and report.when == "teardown":
            pass  # it has been reported under a name of its own
        elif report.failed and str(report.longrepr).startswith("[XPASS(strict)]"):
            self._take_outcome(report, "passed")
            self.send({**_problem(report), "unexpected_pass": True})
        elif report.failed or is_of_tear_down or hasattr(report, "gpumatrix_broken_suite"):  # whatever its marks say
            self._send_failure(report)
        elif report.skipped and hasattr(report, "wasxfail") and not report.wasxfail.startswith("[NOTRUN]"):
            self._take_outcome(report, "xfailed")
        elif not hasattr(report, "context") and (report.skipped or report.when == "call"):
            self._pass_or_skip(report)

    def _send_failure(self, report: Any) -> None:
        self.results[report.nodeid]["outcome"] = "failed"
        problem = _problem(report)
        if hasattr(report, "gpumatrix_broken_suite"):
            problem["suite"], problem["shared"] = report.gpumatrix_broken_suite, "set-up"
        self.send(problem)

    def _pass_or_skip(self, report: Any) -> None:
        """pytest passes a test whose subtests all skip, although nothing of it ran."""
        subtests = self.subtests[report.nodeid]
        if report.passed and subtests and all(each.skipped for each in subtests):
            report = subtests[0]
        self._take_outcome(report, report.outcome)

    def _take_outcome(self, report: Any, outcome: TestOutcome) -> None:
        result = self.results[report.nodeid]
        if result["outcome"] in ("failed", "xfailed"):  # in an earlier phase, or a subtest
            return
        result["outcome"] = outcome
        if outcome != "passed":
            result["message"] = _skip_reason(report)
            self.send({"event": "skipping", "test": report.nodeid, "message": result["message"]})

    def _send_death(self, report: Any) -> None:
        who, status = "the xdist worker", self.worker_status
        if fork := re.search(r"CRASHED with signal (\d+)", f"{report.longreprtext} {getattr(report, 'wasxfail', '')}"):
            who, status = "the test's fork", -int(fork[1]) or None  # it does not tell the status of an exit
        how = "exited" if fork and not status else _how_it_ended(status)
        problem = gpumatrix_problems.of_message(report.nodeid, f"{who} {how} in the middle of the test")
        problem["cause"] = "crash" if how.startswith("died") else "exit"
        problem["status"] = status
        if report.outcome == "rerun":
            self.send({**problem, "retried": True})
            return
        self.send(problem)
        self.results[report.nodeid]["outcome"] = "failed"
        self.pytest_runtest_logfinish(report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if nodeid in self.results and nodeid not in self.to_be_retried:
            del self.subtests[nodeid]
            self.send(self.results.pop(nodeid))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self.send({"event": "tests-ended"})


class EarlyExits:
    def __init__(self, send: Callable[[RankEvent], None]) -> None:
        self.send = send

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        failure = next(iter(getattr(item, "_excinfo", None) or ()), call.excinfo)  # a TestCase keeps its own
        is_failure = failure and not failure.errisinstance((pytest.skip.Exception, unittest.SkipTest))
        if is_failure and (place := gpumatrix_early_exits.place_of_early_exit(failure.value)):
            self.send({"event": "left-early", "test": item.nodeid, "place": place})


def _problem(report: Any) -> Problem:
    crash = getattr(report.longrepr, "reprcrash", None)
    # The line of the test itself, not that of the library in which the error arose.
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", [])
    place = getattr(entries[0], "reprfileloc", None) if entries else None
    text = report.longreprtext[-8000:]
    errors = "\n".join(line[1:].strip() for line in text.splitlines() if line.startswith("E "))
    message = (crash.message if crash else errors or text)[:8000]
    problem = gpumatrix_problems.of_message(report.nodeid or None, message)
    problem["details"] = text
    if place:
        problem["file"], problem["line"] = os.path.abspath(place.path), getattr(place, "lineno", None)
    elif crash:
        problem["file"], problem["line"] = str(crash.path), getattr(crash, "lineno", None)
    return problem


def _skipped(test: str, reason: str) -> TestEnded:
    return {
        "event": "test-ended",
        "test": test,
        "outcome": "skipped",
        "seconds": 0,
        "message": reason,
        "properties": {},
    }


def _how_it_ended(status: int | None) -> str:
    if status is None or status <= -32:  # real-time signals have no name
        return "died"
    return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected to fail: {report.wasxfail}".rstrip(": ")
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return re.sub("^Skipped: ", "", str(reason))[:2000]
