"""What one rank has done in one attempt."""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from gpumatrix.matrix.sessions import WHOLE_LAUNCH
from gpumatrix.results import Outcome
from gpumatrix.supervisor import events

DONE = ("done", None)
_SEVERITY = ["skipped", "passed", "xfailed", "failed"]


class CaseEnding(NamedTuple):
    """How one test ended on one rank."""

    outcome: Outcome
    seconds: float = 0
    message: str = ""
    properties: dict[str, str] | None = None


@dataclass(eq=False)
class RankState:
    started: bool = False
    tests_started: bool = False
    tests_ended: bool = False
    running: dict[str, float] = field(default_factory=dict)  # since when; several where it has workers
    last_test: str | None = None
    endings: dict[str, CaseEnding] = field(default_factory=dict)  # by the stream
    reported: dict[str, CaseEnding] = field(default_factory=dict)  # by the XML report
    report_error: str | None = "wrote no report"
    ended: events.RankEnded | None = None
    taken_down: bool = False  # by us or by the launcher
    listed: dict[str, None] | None = None  # the tests that it means to run, where it tells them
    setting_up: events.SettingUp | None = None
    tearing_down: str | None = None  # the name of that tear-down
    has_explained_status: bool = False  # nothing but its tests' results has had a say in it
    skipping: events.Skipping | None = None  # its last
    dying: events.Dying | None = None
    doubts: set[str | None] = field(default_factory=set)  # its skips that may be failures
    unexpected_passes: dict[str | None, events.Problem] = field(default_factory=dict)  # by test
    lacks_report: bool = False  # as opposed to a broken one
    outside: dict[str, str] = field(default_factory=dict)  # its report's failures outside any test, by name
    outputs: dict[str, str] = field(default_factory=dict)  # of the tests that did not end well
    traces: list[events.Trace] = field(default_factory=list)
    passed_over: dict[str, None] = field(default_factory=dict)  # its framework had stopped before these

    @property
    def test(self) -> str | None:
        """The test that the rank is in, or else the name of the set-up that it is in."""
        return next(iter(self.running), self.setting_up["name"] if self.setting_up else None)

    @property
    def timed_as(self) -> list[str]:
        """The tests whose earlier times limit the rank's wait.

        Any test may be the one that pays for a shared set-up.
        """
        return [*self.running, WHOLE_LAUNCH] if self.setting_up or not self.running else list(self.running)

    @property
    def status(self) -> int | None:
        """The rank's exit status. It is None while the rank runs, and if it vanished."""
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
            return DONE
        return ("in", self.test) if self.running else ("after", self.last_test)

    @property
    def distance(self) -> tuple[int, int]:
        """How far the rank has come, for comparing it with others."""
        return len(self.endings), 2 if self.running else int(self.setting_up is not None)

    @property
    def stopped_early(self) -> bool:
        """Whether the rank has finished without running all the tests that it had listed."""
        return self.finished_tests and any(test not in self.endings for test in self.listed or self.passed_over)

    @property
    def has_just_failed(self) -> bool:
        """Whether the last test that the rank ended has failed."""
        if self.last_test in self.unexpected_passes:
            return True
        return self.last_test is not None and self.endings[self.last_test].outcome in ("failed", "xfailed")

    def owes(self, test: str) -> bool:
        """Says whether that test still lacks this rank's result."""
        if test in self.running or test in self.passed_over:
            return True
        if test in self.endings:
            return False
        return not self.finished_tests if self.listed is None else test in self.listed

    def follow(self, event: events.TestEvent) -> None:
        match event["event"]:
            case "tests-listed":
                self.listed = self.listed or {}
                self.listed.update(dict.fromkeys(map(sys.intern, event["tests"])))
            case "tests-started":
                self.tests_started, self.tests_ended = True, False
            case "setting-up":
                self.setting_up = None if event["suite"] is None else event
            case "tearing-down":
                self.tearing_down = event["name"]
            case "status-explained":
                self.has_explained_status = True
            case "test-started":
                self.running[event["test"]], self.setting_up = event["t"], None
            case "skipping":
                self.skipping = event
            case "test-ended":
                self._end_test(event)
            case "tests-ended":
                self.tests_ended, self.setting_up = True, None

    def _end_test(self, event: events.TestEnded) -> None:
        self.running.pop(event["test"], None)
        if event.get("passed_over"):
            self.passed_over[event["test"]] = None
            return
        self.last_test, self.setting_up = event["test"], None
        _record(self.endings, event)
        if event.get("doubtful"):
            self.doubts.add(event["test"])

    def end_if_dying(self) -> None:
        """Takes a fatal signal for the rank's end, also if its handler got stuck or ended it in another way."""
        if self.dying:
            status, moment, order = -self.dying["signal"], self.dying["t"], self.dying["order"]
            self.ended = events.RankEnded(event="rank-ended", status=status, t=moment, order=order)
            self.taken_down = False

    def take_case(self, event: events.CaseReported) -> None:
        if not event.get("outside"):
            _record(self.reported, event)
        elif event["outcome"] == "failed":
            self.outside[event["test"]] = str(event["message"])
        if output := event.get("output"):
            self.outputs[event["test"]] = output


def _record(endings: dict[str, CaseEnding], event: events.TestEnded | events.CaseReported) -> None:
    """A test that is repeated keeps its worst outcome."""
    test = sys.intern(event["test"])  # one copy of the name, however many ranks report it
    outcome = cast(Outcome, sys.intern(event["outcome"]))  # and one of this word
    ending = CaseEnding(outcome, float(event["seconds"]), str(event["message"]), event.get("properties") or None)
    before = endings.get(test, ending)
    if _SEVERITY.index(ending.outcome) >= _SEVERITY.index(before.outcome):
        endings[test] = ending
