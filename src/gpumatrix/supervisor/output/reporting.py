"""Passes on what a launch says of its tests: as they run, and afterwards in its JUnit files."""

from __future__ import annotations

import codecs
import glob
import os
import re
import time
from collections import defaultdict
from functools import partial
from typing import Any, Callable, Iterator

from ..events import CaseReported, MarkerSeen, RankEvent, ReportEvent, ReportRead, TestOutcome, TestsListed
from ..frameworks import LISTENERS
from ..frameworks.base import CommandAdditions, RankContext
from ..loop import Loop, Reader
from ..protocol import Emitter, Job, shorten
from ..scrubber import Scrubber
from .early_exits import early_exit
from .starts import Starts
from .timeline import Timeline
from .traces import without_traces

MOST_TROUBLED = 200  # failed tests of one rank whose own output is looked for
LISTED_AT_ONCE = 1000
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(?:x0*1?[0-8B-F]|0*(?:[0-8]|1[124-9]|2\\d|3[01]));")
_XFAILED = "skipped[@type='pytest.xfail']"
_ALLOWED = {"&#x0D;", "&#xD;"}


class Reporting:
    def __init__(self, job: Job, scratch: str, loop: Loop, emit: Emitter) -> None:
        self._job, self._scratch, self._loop, self._emit = job, scratch, loop, emit
        self.scrubber = Scrubber(job["secrets"])
        self.listener = LISTENERS.get(job["framework"])
        self.last_progress = time.monotonic()  # when a test last started or ended
        self.started: dict[str, int] = {}  # the tests that any rank has started, with their place in that order
        # Called before a rank's test starts or ends, with the rank and the event's `report_sizes`.
        self.between_tests: Callable[[int, dict[str, int] | None], None] = lambda rank, sizes: None
        self._contexts: list[RankContext] = []
        self._old_files: dict[str, dict[str, int]] = {}
        self._failed: dict[int, dict[str, None]] = {}  # tests, by rank
        self._running: dict[int, dict[str, None]] = {}
        self._any_reported_failed = False
        self._timelines: dict[int, Timeline] = defaultdict(Timeline)
        self.starts = Starts(job, scratch) if job["needs_summary"] and job["guarded_shell"] else None

    def begin(self) -> None:
        self._old_files = self._junit_files()

    def listen_to(self, rank: int, env: dict[str, str], log: Reader) -> CommandAdditions:
        if not self.listener:
            return CommandAdditions([], self.starts.variables if self.starts else {})
        self._failed[rank], self._running[rank] = {}, {}
        report, send = f"{self._scratch}/report-{rank}.xml", partial(self._send, rank)
        self._contexts.append(RankContext(self._job, rank, env, self._scratch, report, self._loop, send, log))
        return self.listener.listen(self._contexts[-1])

    def timeline_of(self, rank: int) -> Timeline:
        return self._timelines[rank]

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
        for marker, line in self.starts.markers() if self.starts else ():
            self._emit.send(MarkerSeen(event="seen", name=marker, rank=None, line=self.scrubber.hide(line)))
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
        if event["event"] in ("test-started", "test-ended"):
            self.between_tests(rank, event.pop("report_sizes", None))
        timed: Any = event
        self._timelines[rank].follow(
            event, timed.get("clock") if event["event"] == "left-early" else timed.pop("clock", None)
        )
        self._relay(event, rank)
        is_native = self.listener and not self.listener.dumps_python and self._job["ranks"] > 1
        if event["event"] == "problem" and is_native and (left := early_exit(self._job, event)):
            self._relay(left, rank)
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
        fields: dict[str, Any] = {**event, "rank": rank}
        for key in ("message", "details", "output"):
            if fields.get(key):
                fields[key] = self.scrubber.hide(fields[key])
        self._emit(**fields)


def read_report(path: str) -> Iterator[ReportEvent]:
    """Yields a `case` for each test, then `report`, which has an `error` unless the file was whole."""
    from xml.etree.ElementTree import ParseError, XMLPullParser

    parser: Any = XMLPullParser(["start", "end"])
    suite = ""
    decoder = codecs.getincrementaldecoder("utf-8-sig")("backslashreplace")
    try:
        with open(path, "rb") as file:
            for chunk in iter(lambda: file.read(1 << 20), b""):
                parser.feed(_FORBIDDEN.sub(lambda bad: bad[0] if bad[0] in _ALLOWED else "?", decoder.decode(chunk)))
                for moment, element in parser.read_events():
                    if moment == "start":
                        suite = element.get("name", "") if element.tag == "testsuite" else suite
                    elif element.tag == "testcase":
                        yield _case(element, suite)
                        element.clear()
                    elif element.tag == "testsuite" and _failures(element):
                        yield _case(element, suite)
        parser.close()
    except FileNotFoundError:
        yield ReportRead(event="report", error="wrote no report", missing=True)
    except (OSError, ParseError) as error:
        yield ReportRead(event="report", error=f"left a report that is not whole ({error})")
    else:
        yield ReportRead(event="report", error=None)


def _case(element: Any, within: str) -> CaseReported:
    """The event for a test's element. `within` names the testsuite element around it."""
    suite, name = element.get("classname", ""), element.get("name", "")
    reasons = _failures(element) or element.findall("skipped")
    case = CaseReported(
        event="case",
        test=f"{suite}.{name}" if suite and suite != name else name,
        outcome=_outcome(element),
        seconds=_seconds(element),
        message=shorten("\n".join((each.text or each.get("message", "")).strip() for each in reasons)),
        properties={each.get("name", ""): each.get("value", "")[:200] for each in element.findall("*/property")},
    )
    if not name or element.tag == "testsuite":
        case["test"], case["outside"] = f"{within} (set-up or teardown)".lstrip(), True
    if case["outcome"] == "failed":
        case["output"] = shorten(
            without_traces(element.findtext("system-out", "") + element.findtext("system-err", ""))
        )
    return case


def _failures(element: Any) -> list[Any]:
    return [*element.findall("failure"), *element.findall("error")]


def _outcome(element: Any) -> TestOutcome:
    if _failures(element) or element.get("status") in ("fail", "failed"):
        return "failed"
    if any(not each.get("message", "").startswith("[NOTRUN]") for each in element.findall(_XFAILED)):
        return "xfailed"
    not_run = element.get("status") in ("notrun", "disabled") or element.get("result") in ("skipped", "suppressed")
    return "skipped" if not_run or element.findall("skipped") else "passed"


def _seconds(element: Any) -> float:
    try:
        seconds = float(element.get("time", 0))
    except ValueError:
        return 0
    return seconds if 0 <= seconds < 1e9 else 0
