"""Reads the reports of the sanitizers that a compiler builds into a program: ASan, LSan, TSan, MSan and UBSan."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from typing import Sequence

from ..output.own_code import own_path
from ..protocol import Job
from .base import LEAK, Report, ReportFrame, ReportReader, frame_of

# Its last part tells a report from a test that only prints the text of one.
FRAME_FORMAT = "    #%n %p %F %L [module %m]"
_FILE = r"(?<!\S)(?P<file>[./][^:]*|[^\s:()]+):(?P<line>\d+)(?::\d+)?"
_FRAME = re.compile(
    rf" *#(?P<number>\d+) (?:0x[\da-f]+ +)?(?:in )?(?P<function>.*?) ?(?:{_FILE})? ?"
    r"(?:\((?P<bare>[^()]*)\+0x[\da-f]+\)|\(<unknown module>\))?(?: \(BuildId: \w+\))?(?: \[module (?P<library>.*)\])?$"
)
_HEADING = re.compile(r"(?:ERROR|WARNING): (?P<tool>\w+)Sanitizer: (?P<text>.*)")
_UNDEFINED = re.compile(rf"(?:{_FILE}|\+0x[\da-f]+\)|<unknown>): runtime error: (?P<text>.*)")
# Beside GCC's ASan, UBSan ignores `log_path` for all but this line.
_SUMMARY = re.compile(rf"SUMMARY: UndefinedBehaviorSanitizer: (?P<check>\S+) (?:{_FILE})?")
_TOOLS = {"Address": "ASan", "Leak": "LSan", "Thread": "TSan", "Memory": "MSan", "UndefinedBehavior": "UBSan"}
_WORTH_SHOWING = re.compile(r"(READ|WRITE) of size|is located|allocated by|freed by|(rite|ead) of size \d|Location is")

# Parts of their paths, as a suppression takes them.
MPI_LIBRARIES = ("/libmpi.so", "/libmpich.so", "/libopen-pal.so", "/mca_*.so")  # these copy the user's buffers
SERVICE_LIBRARIES = (
    *(f"/lib{name}.so" for name in ("open-rte", "pmix", "prrte", "hwloc", "fabric", "cuda")),
    *(f"/libuc{letter}{rest}" for letter in "cmpst" for rest in (".so", "_*.so")),
    *("/libevent-2", "/libevent_*-2", "/libnvidia-"),
)


class CompiledIn(ReportReader):
    words = (b"Sanitizer: ", b": runtime error: ")
    first_line = re.compile(r"(ERROR|WARNING): \w+Sanitizer: |[\d)>]: runtime error: ")
    last_line = re.compile(r"SUMMARY: \w+Sanitizer")
    lone_line = _SUMMARY
    most_lines = 500_000  # LSan lists all leaks in one report, and the user's may come after MPI's

    def read(self, lines: list[str], job: Job) -> list[Report]:
        """Leaves out what a test has only quoted."""
        # A script or a test may have replaced our options, and with them our format.
        is_ours = any(" [module " in line for line in lines)
        return [report for report in self.read_from_file(lines, job) if is_ours or _names_a_real_file(report, job)]

    def read_from_file(self, lines: list[str], job: Job) -> list[Report]:
        return _reports(lines, job)


def _names_a_real_file(report: Report, job: Job) -> bool:
    return any(os.path.isfile(own_path(job, frame.file) or "") for frame in report.host)


def _reports(lines: list[str], job: Job) -> list[Report]:
    if undefined := _UNDEFINED.search(lines[0]):
        return [_undefined(undefined, lines)]
    if summary := _SUMMARY.search(lines[0]):
        place = ReportFrame("", summary["file"], int(summary["line"]) if summary["line"] else None)
        return [Report("UBSan", summary["check"], lines[0][summary.start("check") :].strip(), [place], is_summary=True)]
    heading = _HEADING.search(lines[0])
    if not heading or not _stacks(lines):  # a warning of the tool itself
        return []
    if heading["tool"] == "Leak":
        return _leaks(lines, job)
    tool = _TOOLS.get(heading["tool"], f"{heading['tool']}Sanitizer")
    kind = re.split(r" on | \(|: | in thread| after ", heading["text"])[0]
    accesses = _stacks(lines)[: 2 if kind == "data race" else 1]
    if tool == "TSan" and any(_is_done_by(SERVICE_LIBRARIES, stack, job) for stack in accesses):
        return []
    return [Report(tool, kind, _text(heading["text"], lines, job), _stacks(lines)[0])]


def _undefined(heading: re.Match[str], lines: list[str]) -> Report:
    check = _SUMMARY.search(lines[-1])
    stack = next(iter(_stacks(lines)), [ReportFrame("")])
    if heading["file"] and not stack[0].file:  # it knows its line without debug information
        stack[0] = stack[0]._replace(file=heading["file"], line=int(heading["line"]))
    return Report("UBSan", check["check"] if check else "undefined behaviour", heading["text"], stack)


def _leaks(lines: list[str], job: Job) -> list[Report]:
    """An indirect leak lies in a block that has leaked, so it counts only where there is no direct one."""
    blocks = [block.splitlines() for block in re.split(r"\n(?=(?:Direct|Indirect) leak of )", "\n".join(lines))[1:]]
    leaks = [
        Report("LSan", LEAK, block[0].partition(" allocated from")[0], stack)
        for block in blocks
        for stack in _stacks(block)[:1]
        if not _is_done_by((*MPI_LIBRARIES, *SERVICE_LIBRARIES), stack, job)
    ]
    return [leak for leak in leaks if leak.text.startswith("Direct")] or leaks


def _is_done_by(libraries: Sequence[str], stack: list[ReportFrame], job: Job) -> bool:
    """Whether one of the libraries has acted, and not a function of the user's that it has called."""
    for depth, frame in enumerate(stack):
        if any(fnmatchcase(frame.library, f"*{library}*") for library in libraries):
            return True
        # The innermost frame may be the sanitizer's own, which clang links into the program.
        if own_path(job, frame.file) or (depth and own_path(job, frame.library)):
            return False
    return False


def _stacks(lines: list[str]) -> list[list[ReportFrame]]:
    stacks: list[list[ReportFrame]] = []
    for found in filter(None, map(_FRAME.match, lines)):
        if found["number"] == "0" or not stacks:
            stacks.append([])
        stacks[-1].append(frame_of(found, found["library"] or found["bare"]))
    return stacks


def _text(heading: str, lines: list[str], job: Job) -> str:
    """What a report says of each access and block, with the user's innermost line there."""
    shown, wants_place = [heading.partition(" at pc ")[0]], False
    for line in lines[1:]:
        frame = _FRAME.match(line)
        if frame and wants_place and own_path(job, frame["file"]):
            shown.append(f"  at {os.path.basename(frame['file'])}:{frame['line']}")
            wants_place = False
        elif not frame and line.strip():
            wants_place = bool(_WORTH_SHOWING.search(line))
            shown += [line.strip()] if wants_place else []
    return "\n".join(shown)
