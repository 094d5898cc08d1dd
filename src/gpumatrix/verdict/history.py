"""Folds a supervisor's events into what each rank did, and says when waiting longer is pointless."""

import json
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpumatrix.matrix import Launch

Event = dict[str, Any]

STRANDED_SECONDS = 10
AFTER_DEATH_SECONDS = 2

# Lines of the output that are the only witness of something. Each pattern comes with words of which a match holds
# one, since looking for those is many times quicker.
WATCHED = {
    "signal": (r"exited on\s+signal \d+", ["exited on"]),
    "worker-signal": (r"\*\*\* Process received signal \*\*\*", ["Process received signal"]),
    "abort": (r"MPI_ABORT was invoked on rank \d+", ["MPI_ABORT was invoked"]),
    "unfinalized": (r"due to process rank \d+ with PID \d+ on\s+node \S+ exiting", ["due to process rank"]),
}
# How ctest, gtest, pytest and unittest sum up: all that a command without `junit` tells.
WATCHED_IN_COMMANDS = {
    "no-tests": (
        r"No tests were found!!!|\[  PASSED  \] 0 tests|no tests ran in \d|Ran 0 tests in \d"
        r"|^=* ?(\d+ (skipped|deselected|warnings?)(, )?)+ in \d",
        ["o tests ", "0 tests", " skipped", " deselected"],
    ),
    "some-tests": (
        r"\[  PASSED  \] [1-9]|\[  FAILED  \]|\d (passed|failed)(, \d+ \w+)* in \d|Ran [1-9]\d* test"
        r"|% tests passed",
        ["ED  ]", "Ran ", " passed", " failed"],
    ),
}


class Ending(NamedTuple):
    """How one test ended on one rank."""

    outcome: str
    seconds: float = 0
    message: str = ""
    properties: dict[str, str] | None = None


@dataclass
class Rank:
    started: bool = False
    tests_started: bool = False
    tests_ended: bool = False
    collected: int = 0
    running: dict[str, None] = field(default_factory=dict)  # several under xdist
    last_test: str | None = None
    endings: dict[str, Ending] = field(default_factory=dict)  # by the stream
    reported: dict[str, Ending] = field(default_factory=dict)  # by the XML report
    report_error: str | None = "wrote no report"
    ended: Event | None = None
    taken_down: bool = False  # by us or by mpirun

    @property
    def test(self) -> str | None:
        return next(iter(self.running), None)

    @property
    def finished_tests(self) -> bool:
        return self.tests_ended and not self.running

    @property
    def place(self) -> tuple[str, str | None]:
        if self.ended or self.finished_tests:
            return ("done", None)
        return ("in", self.test) if self.running else ("after", self.last_test)


class Patience(NamedTuple):
    """Stop the launch for this reason once no rank has made progress for so long."""

    reason: str
    seconds: float


class History:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.ranks = [Rank() for _ in range(launch.ranks if launch.start == "mpirun" else 1)]
        self.files = Rank(report_error=None)  # a command's JUnit files, which belong to no rank
        self.problems: dict[tuple[int, str | None], list[Event]] = {}
        self.seen: dict[str, list[Event]] = defaultdict(list)
        self.other: dict[str, list[Event]] = defaultdict(list)  # stack, log, note and error events
        self.stopped: Event | None = None
        self.launcher: Event | None = None
        self.seconds = 0.0
        self.whole = False  # the stream ended, with the right checksum
        self._damaged = False
        self._checksum = 0
        self._count = 0

    def feed(self, line: bytes) -> bool:
        """Takes the next line of the stream; says whether it shows progress."""
        self._damaged |= self.whole
        progress = False
        try:
            event = json.loads(line)
            if event["event"] == "end":
                self.whole = event["checksum"] == self._checksum
            else:
                self._count += 1
                self.seconds = float(event["t"])
                progress = self._apply({**event, "order": self._count})
        except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError):
            self._damaged = True
        self._checksum = zlib.crc32(line + b"\n", self._checksum)
        self.whole &= not self._damaged
        return progress

    def _apply(self, event: Event) -> bool:
        kind = event["event"]
        rank = self.files if event.get("rank") is None else self.ranks[event["rank"]]
        if kind == "case":
            _record(rank.reported, event)
        elif kind == "report":
            rank.report_error = event["error"] if rank is not self.files else rank.report_error or event["error"]
        elif kind in ("stack", "log", "note", "error"):
            self.other[kind].append(event)
        elif kind == "stopping":
            self.stopped = event
        elif self.stopped:
            pass  # what follows is our own doing
        elif kind == "seen":
            self.seen[event["name"]].append({**event, "test": self.current_test()})
            return event["name"] in ("signal", "worker-signal")
        elif kind == "launcher-ended":
            self.launcher = event
        else:
            self._follow_rank(rank, event)
            return True
        return False

    def _follow_rank(self, rank: Rank, event: Event) -> None:
        match event["event"]:
            case "rank-started":
                rank.started = True
            case "rank-taken-down":
                rank.taken_down = True
            case "rank-ended":
                rank.ended = event
                rank.taken_down |= self.launcher is not None and event["status"] is None
            case "tests-started":
                rank.tests_started, rank.tests_ended = True, False
            case "test-started":
                rank.running[event["test"]] = None
            case "test-ended":
                rank.running.pop(event["test"], None)
                rank.last_test = event["test"]
                _record(rank.endings, event)
            case "tests-ended":
                rank.tests_ended, rank.collected = True, event.get("collected", 0)
            case "problem" if not rank.taken_down:
                self.problems.setdefault((event["rank"], event["test"]), []).append(event)
            case "acquitted":
                self.problems.pop((event["rank"], event["test"]), None)
                if event["test"] in rank.endings:
                    rank.endings[event["test"]] = rank.endings[event["test"]]._replace(outcome="skipped")

    def current_test(self) -> str | None:
        """The test that most ranks are in."""
        tests = [rank.test for rank in self.ranks if rank.test]
        return max(dict.fromkeys(tests), key=tests.count, default=None)

    def died(self, rank: Rank) -> bool:
        """It ended by itself, with its work undone."""
        if rank.ended is None or rank.taken_down:
            return False
        if self.launch.kind == "command":
            return bool(rank.ended["status"] != 0)
        return not rank.finished_tests and (rank.tests_started or rank.ended["status"] != 0)

    def worker_crash(self) -> Event | None:
        """When a spawned worker dies its parent may spin for ever, and only Open MPI's output tells."""
        for event in self.seen["signal"]:
            if event["rank"] is None:
                return event
        if self.launch.start == "direct" and self.launch.kind != "command":
            # Here it comes in the program's own output, where a test may have provoked it: it counts only in that test.
            suspicions = self.seen["signal"] + self.seen["worker-signal"]
            return next((each for each in suspicions if each["test"] in self.ranks[0].running), None)
        return None

    def patience(self) -> Patience | None:
        if any(map(self.died, self.ranks)):
            return Patience("died", AFTER_DEATH_SECONDS)
        if crash := self.worker_crash():
            return Patience("died", AFTER_DEATH_SECONDS if crash["rank"] is None else STRANDED_SECONDS)
        places = {rank.place for rank in self.ranks}
        together = len(places) == 1 and places != {("done", None)}
        if not together and (any(map(self._matters, self.problems)) or any(map(self._ended_badly, self.ranks))):
            return Patience("stranded", STRANDED_SECONDS)
        return None

    def _matters(self, problem: tuple[int, str | None]) -> bool:
        """An expected failure strands nobody once every rank has left its test."""
        _, test = problem
        return not self.launch.expects_to_fail(test) or any(test not in rank.endings for rank in self.ranks)

    def _ended_badly(self, rank: Rank) -> bool:
        if rank.ended is None:
            return False
        silent = self.launch.kind != "command" and not rank.tests_started
        failed_tests = rank.ended["status"] == 1 and self.problems  # which count for themselves
        return silent or (rank.ended["status"] != 0 and not failed_tests)


_SEVERITY = ["skipped", "passed", "failed"]


def _record(endings: dict[str, Ending], event: Event) -> None:
    """A test that is repeated keeps its worst outcome."""
    ending = Ending(event["outcome"], float(event["seconds"]), str(event["message"]), event.get("properties") or None)
    before = endings.get(event["test"], ending)
    if _SEVERITY.index(ending.outcome) >= _SEVERITY.index(before.outcome):
        endings[event["test"]] = ending
