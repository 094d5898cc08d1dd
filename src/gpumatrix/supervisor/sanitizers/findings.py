"""Picks the reports of sanitizers out of a rank's output as it comes, and finds the test of each."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Iterable, Sequence

from ..events import FindingReported, Flooded, Note, Place, ToolRefused
from ..output.own_code import own_path
from ..output.reporting import Reporting
from ..protocol import Emitter, Job, shorten
from . import ALWAYS_READ
from .base import LEAK, NOTHING_TO_CHECK, Report, ReportFrame, ReportReader, Sanitizer

MOST_LINES = 5000  # of one report; LSan lists all leaks in one
MOST_FINDINGS = 200  # of one rank
MOST_FRAMES = 12
FLOOD = 500  # reports in one test. A GPU tool prints one for each thread, which can take hours.
SETTLING_SECONDS = 0.2  # for the events of a test to catch up with its output


@dataclass
class _PendingReport:
    """A report, and where the rank was when it began."""

    reader: ReportReader
    mark: str | None  # the framework's last line that names a test, or says that none runs
    running: list[str]
    lines: list[str] = field(default_factory=list)
    time: float = field(default_factory=time.monotonic)


class Findings:
    """Collects the sanitizers' reports in one log, and sends each as a finding."""

    def __init__(
        self, job: Job, rank: int | None, sanitizer: Sanitizer | None, reporting: Reporting, emit: Emitter
    ) -> None:
        self._job, self._rank, self._sanitizer, self._reporting, self._emit = job, rank, sanitizer, reporting, emit
        self._readers = (sanitizer, *ALWAYS_READ) if sanitizer else ALWAYS_READ
        self._marks = reporting.listener.marks if reporting.listener else ()
        self._mark: str | None = None
        self._open: _PendingReport | None = None
        self._waiting: list[_PendingReport] = []
        self._counts: dict[str | None, int] = {}  # of reports, by test
        self._sent: set[object] = set()

    def feed(self, data: bytes) -> None:
        """Reads more of the log, in whole lines."""
        if self._open or any(word in data for reader in self._readers for word in reader.words):
            for line in data.decode(errors="backslashreplace").splitlines():
                self._take(line[:4000])
        elif (place := max((data.rfind(mark.encode()) for mark in self._marks), default=-1)) >= 0:
            line_start = data.rfind(b"\n", 0, place) + 1
            self._mark = data[line_start : place + 4000].partition(b"\n")[0].decode(errors="backslashreplace")

    def send_settled(self) -> None:
        while self._waiting and time.monotonic() - self._waiting[0].time > SETTLING_SECONDS:
            self._send(self._waiting.pop(0))

    def close(self, diverted: Iterable[bytes] = ()) -> None:
        """Sends what is left. `diverted` are reports that went to files, so only their stacks can tell their tests."""
        self._mark = None
        for text in diverted:
            self.feed(text)
        self._end_report()
        for pending in self._waiting:
            self._send(pending)

    def _take(self, line: str) -> None:
        if any(mark in line for mark in self._marks):
            self._mark = line
        if reader := next((each for each in self._readers if each.first_line.search(line)), None):
            self._end_report()
            self._open = _PendingReport(reader, self._mark, self._reporting.running(self._rank))
        elif self._sanitizer:
            self._check_for_refusal(self._sanitizer, line)
        if self._open:
            self._open.lines.append(line)
            if self._open.reader.last_line.search(line) or len(self._open.lines) >= MOST_LINES:
                self._end_report()

    def _check_for_refusal(self, sanitizer: Sanitizer, line: str) -> None:
        if refusal := sanitizer.refusal.search(line):
            self._emit.send(ToolRefused(event="tool-refused", tool=sanitizer.program, why=refusal["why"]))
        elif sanitizer.idle_message and sanitizer.idle_message.search(line):
            text = f"{sanitizer.name} {NOTHING_TO_CHECK} on rank {self._rank}, which did not use the GPU"
            self._emit.send(Note(event="note", text=text))

    def _end_report(self) -> None:
        if self._open and len(self._sent) < MOST_FINDINGS:
            self._waiting.append(self._open)
        self._open = None

    def _send(self, pending: _PendingReport) -> None:
        for report in pending.reader.read(pending.lines, self._job):
            test = self._test_of(report, pending)
            finding = _finding(report, self._job, self._rank, test)
            likeness = (test, report.kind, finding["kernel"], finding["place"] or tuple(finding["frames"][:1]))
            if likeness not in self._sent and len(self._sent) < MOST_FINDINGS:
                self._sent.add(likeness)
                self._emit.send(finding)
            if self._sanitizer and report.is_failure and report.kind != LEAK:
                self._counts[test] = self._counts.get(test, 0) + 1
                if self._counts[test] == FLOOD or len(self._sent) == MOST_FINDINGS:
                    self._emit.send(Flooded(event="flooded", rank=self._rank or 0, test=test))

    def _test_of(self, report: Report, pending: _PendingReport) -> str | None:
        listener, started = self._reporting.listener, self._reporting.started
        if not listener or self._rank is None:
            return None
        test = None
        if report.kind != LEAK and len(pending.running) <= 1:  # leaks are told at the exit; workers share their log
            test = next(iter(pending.running), None)
            if pending.mark:
                test = listener.marked_test(pending.mark, started, otherwise=test)
        by_function = listener.test_in_stack([frame.function for frame in report.host], started, near=test)
        places = [(frame.function, frame.file, frame.line) for frame in report.host]
        return by_function or listener.test_at(places, near=test) or test


def _finding(report: Report, job: Job, rank: int | None, test: str | None) -> FindingReported:
    on_host, on_device = _own(report.host, job), _own(report.device, job)
    with_line = [(file, line) for _, file, line in (*on_device, *on_host) if file and line]
    kernel: Place | None = None
    if report.device:
        innermost = report.device[0]
        _, file, line = on_device[0] if on_device else (innermost.function, innermost.file, innermost.line)
        kernel = (report.device[-1].function, file, line)
    return FindingReported(
        event="finding",
        rank=rank,
        test=test,
        tool=report.tool,
        kind=report.kind,
        text=shorten(report.text, 2000),
        is_failure=report.is_failure,
        kernel=kernel,
        frames=on_host[:MOST_FRAMES],
        place=next(iter(with_line), None),
    )


def _own(frames: Sequence[ReportFrame], job: Job) -> list[Place]:
    places: list[Place] = []
    for frame in frames:
        if file := own_path(job, frame.file):
            places.append((frame.function, file, frame.line))
        elif not frame.file and frame.function and own_path(job, frame.library):
            places.append((frame.function, None, None))
    return places
