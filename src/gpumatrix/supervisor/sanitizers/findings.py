"""Picks the reports of sanitizers out of a rank's output as it comes, and finds the test of each."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import Iterable, Sequence

from ..events import FindingReported, Flooded, Note, Place, ToolRefused
from ..output.own_code import own_path
from ..output.reporting import Reporting
from ..protocol import Emitter, Job, shorten
from . import ALWAYS_READ
from .base import LEAK, NOTHING_TO_CHECK, Report, ReportFrame, ReportReader, Sanitizer
from .report_files import Written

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
    file: str | None  # in which a process of the rank has written it; None: it is in the log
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
        self._open: dict[str | None, _PendingReport] = {}  # by file
        self._waiting: list[_PendingReport] = []
        self._counts: dict[str | None, int] = {}  # of reports, by test
        self._sent: set[object] = set()
        self._summaries: list[FindingReported] = []
        self._told_in_full: set[object] = set()

    def feed(self, data: bytes) -> None:
        """Reads more of the log, in whole lines."""
        if None in self._open or any(word in data for reader in self._readers for word in reader.words):
            for line in _lines(data):
                if any(mark in line for mark in self._marks):
                    self._mark = line
                self._take(line, None, self._mark, self._reporting.running(self._rank))
        elif (place := max((data.rfind(mark.encode()) for mark in self._marks), default=-1)) >= 0:
            line_start = data.rfind(b"\n", 0, place) + 1
            self._mark = data[line_start : place + 4000].partition(b"\n")[0].decode(errors="backslashreplace")

    def feed_files(self, news: Iterable[Written]) -> None:
        """Reads more of the sanitizers' own files. It belongs to the test that is running."""
        for file, text in news:
            for line in _lines(self._reporting.scrubber.scrub(text)):
                self._take(line, file, None, self._reporting.running(self._rank))

    def send_settled(self) -> None:
        while self._waiting and time.monotonic() - self._waiting[0].time > SETTLING_SECONDS:
            self._send(self._waiting.pop(0))

    def close(self) -> None:
        """Sends what is left."""
        for file in list(self._open):
            self._end_report(file)
        for pending in self._waiting:
            self._send(pending)
        for finding in self._summaries:
            if _line_of(finding) not in self._told_in_full:
                self._send_once(finding)

    def _take(self, line: str, file: str | None, mark: str | None, running: list[str]) -> None:
        reader = next((each for each in self._readers if each.first_line.search(line)), None)
        if not reader and file not in self._open:
            reader = next((each for each in self._readers if each.lone_line and each.lone_line.search(line)), None)
        if reader:
            self._end_report(file)
            self._open[file] = _PendingReport(reader, mark, running, file)
        elif self._sanitizer:
            self._check_for_refusal(self._sanitizer, line)
        if pending := self._open.get(file):
            pending.lines.append(line)
            if pending.reader.last_line.search(line) or len(pending.lines) >= pending.reader.most_lines:
                self._end_report(file)

    def _check_for_refusal(self, sanitizer: Sanitizer, line: str) -> None:
        if refusal := sanitizer.refusal.search(line):
            self._emit.send(ToolRefused(event="tool-refused", tool=sanitizer.program, why=refusal["why"]))
        elif sanitizer.idle_message and sanitizer.idle_message.search(line):
            text = f"{sanitizer.name} {NOTHING_TO_CHECK} on rank {self._rank}, which did not use the GPU"
            self._emit.send(Note(event="note", text=text))

    def _end_report(self, file: str | None) -> None:
        if (pending := self._open.pop(file, None)) and len(self._sent) < MOST_FINDINGS:
            self._waiting.append(pending)

    def _send(self, pending: _PendingReport) -> None:
        read = pending.reader.read_from_file if pending.file else pending.reader.read
        for report in read(pending.lines, self._job):
            test = self._test_of(report, pending)
            finding = _finding(report, self._job, self._rank, test)
            if report.is_summary:
                self._summaries.append(finding)
            else:
                self._send_once(finding)
                self._told_in_full.add(_line_of(finding))
            if self._sanitizer and report.is_failure and report.kind != LEAK:
                self._counts[test] = self._counts.get(test, 0) + 1
                if self._counts[test] == FLOOD or len(self._sent) == MOST_FINDINGS:
                    self._emit.send(Flooded(event="flooded", rank=self._rank or 0, test=test))

    def _send_once(self, finding: FindingReported) -> None:
        place = finding["place"] or tuple(finding["frames"][:1])
        likeness = (finding["test"], finding["kind"], finding["kernel"], place)
        if likeness not in self._sent and len(self._sent) < MOST_FINDINGS:
            self._sent.add(likeness)
            self._emit.send(finding)

    def _test_of(self, report: Report, pending: _PendingReport) -> str | None:
        listener, started = self._reporting.listener, self._reporting.started
        if not listener or self._rank is None:
            return None
        test = None
        # Leaks are told at the exit, which only a child has in the test. Workers run several tests at once.
        if (report.kind != LEAK or pending.file) and len(pending.running) <= 1:
            test = next(iter(pending.running), None)
            if pending.mark:
                test = listener.marked_test(pending.mark, started, otherwise=test)
        by_function = listener.test_in_stack([frame.function for frame in report.host], started, near=test)
        places = [(frame.function, frame.file, frame.line) for frame in report.host]
        return by_function or listener.test_at(places, near=test) or test


def _line_of(finding: FindingReported) -> object:
    """A summary may give the file without its folder."""
    file, line = finding["place"] or ("", None)
    return finding["test"], finding["tool"], os.path.basename(file), line


def _lines(data: bytes) -> list[str]:
    return [line[:4000] for line in data.decode(errors="backslashreplace").splitlines()]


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
