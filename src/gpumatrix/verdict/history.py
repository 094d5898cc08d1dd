"""Folds a supervisor's events into what each rank did, and says when waiting longer is pointless."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gpumatrix import _released
from gpumatrix.matrix import Launch
from gpumatrix.results import Outcome
from gpumatrix.supervisor import events, launchers
from gpumatrix.supervisor.events import Event, Sign, StopReason
from gpumatrix.supervisor.launchers import Launcher
from gpumatrix.verdict.stream import Stream

STRANDED_SECONDS = 10
AFTER_DEATH_SECONDS = 2

_DONE = ("done", None)
_SEVERITY = ["skipped", "passed", "failed"]

if not TYPE_CHECKING:
    __getattr__ = _released.moved_names(__name__)


class Ending(NamedTuple):
    """How one test ended on one rank."""

    outcome: Outcome
    seconds: float = 0
    message: str = ""
    properties: dict[str, str] | None = None


class Sighting(NamedTuple):
    """A watched line of the output."""

    line: str
    rank: int | None  # None: it is in the launcher's log
    order: int
    test: str | None  # the one that most ranks were in


@dataclass
class Rank:
    started: bool = False
    tests_started: bool = False
    tests_ended: bool = False
    collected: int = 0
    running: dict[str, None] = field(default_factory=dict)  # several where it has workers
    last_test: str | None = None
    endings: dict[str, Ending] = field(default_factory=dict)  # by the stream
    reported: dict[str, Ending] = field(default_factory=dict)  # by the XML report
    report_error: str | None = "wrote no report"
    ended: events.RankEnded | None = None
    taken_down: bool = False  # by us or by the launcher

    @property
    def test(self) -> str | None:
        return next(iter(self.running), None)

    @property
    def status(self) -> int | None:
        """None while it runs, and where it vanished."""
        return self.ended["status"] if self.ended else None

    @property
    def ended_by_itself(self) -> bool:
        return self.ended is not None and not self.taken_down

    @property
    def finished_tests(self) -> bool:
        return self.tests_ended and not self.running

    @property
    def done(self) -> bool:
        return self.ended is not None or self.finished_tests

    @property
    def place(self) -> tuple[str, str | None]:
        if self.done:
            return _DONE
        return ("in", self.test) if self.running else ("after", self.last_test)


class Patience(NamedTuple):
    """Stop the launch for this reason once no rank has made progress for so long."""

    reason: StopReason
    seconds: float


class History:
    def __init__(self, launch: Launch, started_by: Launcher = launchers.DEFAULT) -> None:
        self.launch, self.framework, self.started_by = launch, launch.framework, started_by
        self.ranks = [Rank() for _ in range(launch.ranks if launch.has_launcher else 1)]
        self.files = Rank(report_error=None)  # the launch's JUnit files, which belong to no rank
        self.problems: dict[tuple[int, str | None], list[events.Problem]] = {}  # by rank and test
        self.seen: dict[Sign, list[Sighting]] = defaultdict(list)
        self.stacks: list[events.Stack] = []
        self.logs: dict[int | None, events.LogClosed] = {}  # by rank; None is the launcher's
        self.notes: list[str] = []
        self.errors: list[events.Error] = []
        self.stopped: events.Stopping | None = None
        self.launcher: events.LauncherEnded | None = None
        self.seconds = 0.0
        self._stream = Stream()

    @property
    def whole(self) -> bool:
        return self._stream.whole

    @property
    def stop_reason(self) -> StopReason | None:
        return self.stopped["reason"] if self.stopped else None

    @property
    def launcher_status(self) -> int | None:
        """None where we ended it."""
        return self.launcher["status"] if self.launcher else None

    def feed(self, line: bytes) -> bool:
        """Takes the next line of the stream; says whether it shows progress."""
        event = self._stream.read(line)
        if event is None:
            return False
        try:
            self.seconds = float(event["t"])
            return self._apply(event)
        except (ValueError, KeyError, IndexError, TypeError):  # a value that no supervisor writes
            self._stream.damaged = True
            return False

    def _apply(self, event: Event) -> bool:
        match event["event"]:
            case "case" | "report":
                self._take_report(event)
            case "stack" | "log" | "note" | "error":
                self._keep(event)
            case "stopping":
                self.stopped = event
            case _ if self.stopped:
                pass  # what follows is our own doing
            case "launcher-ended":
                self.launcher = event
            case "seen":
                sighting = Sighting(event["line"], event["rank"], event["order"], self.current_test())
                self.seen[event["name"]].append(sighting)
                return event["name"] in ("signal", "worker-signal")
            case "rank-started" | "rank-taken-down" | "rank-ended":
                self._follow_process(self.ranks[event["rank"]], event)
                return True
            case "tests-started" | "test-started" | "problem" | "acquitted" | "test-ended" | "tests-ended":
                self._follow_tests(self.ranks[event["rank"]], event)
                return True
        return False

    def _take_report(self, event: events.ReportEvent) -> None:
        number = event.get("rank")
        rank = self.files if number is None else self.ranks[number]
        if event["event"] == "case":
            _record(rank.reported, event)
        elif rank is self.files:  # there may be several
            rank.report_error = rank.report_error or event["error"]
        else:
            rank.report_error = event["error"]

    def _keep(self, event: events.Stack | events.LogClosed | events.Note | events.Error) -> None:
        match event["event"]:
            case "stack":
                self.stacks.append(event)
            case "log":
                self.logs[event["rank"]] = event
            case "note":
                self.notes.append(event["text"])
            case "error":
                self.errors.append(event)

    def _follow_process(self, rank: Rank, event: events.ProcessEvent) -> None:
        match event["event"]:
            case "rank-started":
                rank.started = True
            case "rank-taken-down":
                rank.taken_down = True
            case "rank-ended":
                rank.ended = event
                rank.taken_down |= self.launcher is not None and event["status"] is None

    def _follow_tests(self, rank: Rank, event: events.TestEvent) -> None:
        match event["event"]:
            case "tests-started":
                rank.tests_started, rank.tests_ended = True, False
            case "test-started":
                rank.running[event["test"]] = None
            case "problem" if not rank.taken_down:
                self.problems.setdefault((event["rank"], event["test"]), []).append(event)
            case "acquitted":
                test = event["test"]
                self.problems.pop((event["rank"], test), None)
                if test and test in rank.endings:
                    rank.endings[test] = rank.endings[test]._replace(outcome="skipped")
            case "test-ended":
                rank.running.pop(event["test"], None)
                rank.last_test = event["test"]
                _record(rank.endings, event)
            case "tests-ended":
                rank.tests_ended, rank.collected = True, event.get("collected", 0)

    def current_test(self) -> str | None:
        """The test that most ranks are in."""
        tests = [rank.test for rank in self.ranks if rank.test]
        return max(dict.fromkeys(tests), key=tests.count, default=None)

    def died(self, rank: Rank) -> bool:
        """It ended by itself, with its work undone."""
        if not rank.ended_by_itself:
            return False
        if not self.framework.streams:
            return rank.status != 0
        return not rank.finished_tests and (rank.tests_started or rank.status != 0)

    def worker_crash(self) -> Sighting | None:
        """When a spawned worker dies its parent may spin for ever, and only the launcher's output tells."""
        if by_launcher := next((each for each in self.seen["signal"] if each.rank is None), None):
            return by_launcher
        if self.launch.has_launcher or not self.framework.streams:
            return None
        # Here it comes in the program's own output, where a test may have provoked it: it counts only in that test.
        suspicions = self.seen["signal"] + self.seen["worker-signal"]
        return next((each for each in suspicions if each.test in self.ranks[0].running), None)

    def patience(self) -> Patience | None:
        if any(self.died(rank) for rank in self.ranks):
            return Patience("died", AFTER_DEATH_SECONDS)
        if crash := self.worker_crash():
            return Patience("died", AFTER_DEATH_SECONDS if crash.rank is None else STRANDED_SECONDS)
        places = {rank.place for rank in self.ranks}
        together = len(places) == 1 and places != {_DONE}
        if not together and self._any_has_failed():
            return Patience("stranded", STRANDED_SECONDS)
        return None

    def _any_has_failed(self) -> bool:
        return any(self._matters(test) for _, test in self.problems) or any(map(self._ended_badly, self.ranks))

    def _matters(self, test: str | None) -> bool:
        """An expected failure strands nobody once every rank has left its test."""
        return not self.launch.expects_to_fail(test) or any(test not in rank.endings for rank in self.ranks)

    def _ended_badly(self, rank: Rank) -> bool:
        if rank.ended is None:
            return False
        if self.framework.streams and not rank.tests_started:
            return True
        failed_tests = rank.status == 1 and bool(self.problems)  # which count for themselves
        return rank.status != 0 and not failed_tests


def _record(endings: dict[str, Ending], event: events.TestEnded | events.CaseReported) -> None:
    """A test that is repeated keeps its worst outcome."""
    test = sys.intern(event["test"])  # one copy of the name, however many ranks report it
    ending = Ending(event["outcome"], float(event["seconds"]), str(event["message"]), event.get("properties") or None)
    before = endings.get(test, ending)
    if _SEVERITY.index(ending.outcome) >= _SEVERITY.index(before.outcome):
        endings[test] = ending
