"""A pytest plugin that tells the supervisor of each test and failure as it happens.

It lies alone in its folder, because that folder goes on the ranks' PYTHONPATH.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import json
import os
import re
import signal
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generator

import pytest

if TYPE_CHECKING:
    from gpumatrix.supervisor.events import Problem, TestEnded, TestEvent

SETTINGS = json.loads(os.environ["GPUMATRIX_PYTEST"])
WORKER = os.environ.get("PYTEST_XDIST_WORKER")

PR_SET_PTRACER = 0x59616D61
_prctl = ctypes.CDLL(None).prctl


def allow_debuggers() -> None:
    """Under Yama every process must itself let the supervisor's gdb attach. No child inherits that."""
    _prctl(PR_SET_PTRACER, SETTINGS["supervisor"], 0, 0, 0)


allow_debuggers()
os.register_at_fork(after_in_child=allow_debuggers)

_stacks = os.open(f"{SETTINGS['scratch']}/python-{os.getpid()}", os.O_WRONLY | os.O_CREAT, 0o600)
faulthandler.register(SETTINGS["signal"], file=_stacks, all_threads=True)

_connection = socket.socket(socket.AF_UNIX)
atexit.register(_connection.close)
_owner = os.getpid()
if WORKER:
    os.dup2(2, 1)  # xdist throws its workers' stdout away
else:
    _connection.connect(SETTINGS["socket"])
if WORKER and os.environ.get("CUDA_VISIBLE_DEVICES"):
    # Before anything loads CUDA, or every worker would take the first GPU.
    _devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = _devices[int(WORKER[2:]) % len(_devices)]


def tell(event: TestEvent) -> None:
    """xdist's workers say nothing, and neither does a forked child: their parent hears it all."""
    if not WORKER and os.getpid() == _owner:
        _connection.sendall(json.dumps(event).encode() + b"\n")


def tell_problem(report: Any) -> None:
    crash = getattr(report.longrepr, "reprcrash", None)
    # The line of the test itself, not that of the library in which the error arose.
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", [])
    place = getattr(entries[0], "reprfileloc", None) if entries else None
    text = report.longreprtext[-8000:]
    errors = "\n".join(line[1:].strip() for line in text.splitlines() if line.startswith("E "))
    message = (crash.message if crash else errors or text)[:8000]
    problem = _problem(report.nodeid or None, message)
    problem["details"] = text
    if place:
        problem["file"], problem["line"] = os.path.abspath(place.path), getattr(place, "lineno", None)
    elif crash:
        problem["file"], problem["line"] = str(crash.path), getattr(crash, "lineno", None)
    tell(problem)


def _problem(test: str | None, message: str) -> Problem:
    return {"event": "problem", "cause": "assertion", "test": test, "message": message}


def _skipped(test: str, reason: str) -> TestEnded:
    return {
        "event": "test-ended",
        "test": test,
        "outcome": "skipped",
        "seconds": 0,
        "message": reason,
        "properties": {},
    }


class Reporter:
    def __init__(self) -> None:
        self.results: dict[str, TestEnded] = {}  # of the tests that are running
        self.collected = 0
        self.worker_status: int | None = None

    def pytest_sessionstart(self) -> None:
        tell({"event": "tests-started"})

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            tell_problem(report)
        elif report.skipped:
            tell(_skipped(report.nodeid, _skip_reason(report)))

    def pytest_collection_finish(self, session: Any) -> None:
        self.collected = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.collected = len(ids)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self.worker_status = None
        if error:
            with suppress(Exception):  # xdist has no public way to say how a worker ended
                self.worker_status = node.gateway._io.popen.wait(2)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.results[nodeid] = _skipped(nodeid, "")  # until one of its phases says otherwise
        tell({"event": "test-started", "test": nodeid})

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.nodeid not in self.results:
            self.pytest_runtest_logstart(report.nodeid)
        result = self.results[report.nodeid]
        result["seconds"] += report.duration
        result["properties"].update({str(name): str(value)[:200] for name, value in report.user_properties})
        if report.when == "???":  # xdist's word for a worker that died
            self._tell_death(report)
        elif report.failed:
            result["outcome"] = "failed"
            tell_problem(report)
        elif result["outcome"] != "failed" and (report.skipped or (report.passed and report.when == "call")):
            result["outcome"] = report.outcome
            result["message"] = _skip_reason(report) if report.skipped else ""

    def _tell_death(self, report: Any) -> None:
        status = self.worker_status
        problem = _problem(report.nodeid, f"the xdist worker {_how_it_ended(status)} in the middle of the test")
        problem["cause"] = "crash" if status is None or status < 0 else "exit"
        problem["status"] = status
        tell(problem)
        self.results[report.nodeid]["outcome"] = "failed"
        self.pytest_runtest_logfinish(report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if nodeid in self.results:
            tell(self.results.pop(nodeid))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        tell({"event": "tests-ended", "collected": self.collected})


def _how_it_ended(status: int | None) -> str:
    if status is None or status <= -32:  # real-time signals have no name
        return "died"
    return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected to fail: {report.wasxfail}"
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return re.sub("^Skipped: ", "", str(reason))[:2000]


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(Reporter(), "gpumatrix-reporter")


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests() -> Generator[None, Any, None]:
    outcome = yield
    if outcome.excinfo and hasattr(outcome.excinfo[1], "path"):
        error = outcome.excinfo[1]
        problem = _problem(None, str(error)[:8000])
        problem["file"] = str(error.path)
        tell(problem)


def pytest_collection_modifyitems(items: list[Any]) -> None:
    for pattern, reason in SETTINGS["skip"].items():
        for item in items:
            if re.fullmatch(pattern, item.nodeid, re.DOTALL):
                item.add_marker(pytest.mark.skip(reason=reason))
