"""The sanitizers that a compiler builds into a program: ASan, LSan, TSan and UBSan.

They keep writing to stderr. A `log_path` would take its report away from a death test that expects it.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Iterable, Iterator, Mapping

from ..output.own_code import own_path
from ..protocol import Job
from .base import LEAK, Report, ReportFrame, ReportReader, frame_of

# Its last part tells a report from a test that only prints the text of one.
_FORMAT = "    #%n %p %F %L [module %m]"
_FILE = r"(?<!\S)(?P<file>[./][^:]*|[^\s:()]+):(?P<line>\d+)(?::\d+)?"
_FRAME = re.compile(
    rf" *#(?P<number>\d+) (?:0x[\da-f]+ +)?(?:in )?(?P<function>.*?) ?(?:{_FILE})? ?"
    r"(?:\((?P<bare>[^()]*)\+0x[\da-f]+\)|\(<unknown module>\))?(?: \(BuildId: \w+\))?(?: \[module (?P<library>.*)\])?$"
)
_HEADING = re.compile(r"(?:ERROR|WARNING): (?P<tool>\w+)Sanitizer: (?P<text>.*)")
_UNDEFINED = re.compile(rf"(?:{_FILE}|\+0x[\da-f]+\)|<unknown>): runtime error: (?P<text>.*)")
_TOOLS = {"Address": "ASan", "Leak": "LSan", "Thread": "TSan", "Memory": "MSan", "UndefinedBehavior": "UBSan"}
_WORTH_SHOWING = re.compile(r"(READ|WRITE) of size|is located|allocated by|freed by|(rite|ead) of size \d|Location is")

# A suppression matches any part of the path of any library in a stack.
_COPYING_LIBRARIES = ("/libmpi.so", "/libmpich.so", "/libopen-pal.so", "/mca_*.so")  # these copy the user's buffers
_SERVICE_LIBRARIES = (
    *(f"/lib{name}.so" for name in ("open-rte", "pmix", "prrte", "hwloc", "fabric", "cuda")),
    *(f"/libuc{letter}{rest}" for letter in "cmpst" for rest in (".so", "_*.so")),
    *("/libevent-2", "/libevent_*-2", "/libnvidia-"),
)
_SUPPRESSIONS = {
    "LSAN_OPTIONS": [f"leak:{library}" for library in (*_COPYING_LIBRARIES, *_SERVICE_LIBRARIES)],
    "TSAN_OPTIONS": [
        f"{kind}:{library}"
        for kind in ("race", "mutex", "deadlock", "thread", "signal")
        for library in _SERVICE_LIBRARIES
    ],
}
_OPTIONS = ("ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS")
_RUNTIME = re.compile(rb"__[atl]san_init|lib[atl]san\.so")
_SYMBOLS = 16 << 20  # the start of a program, which names what it needs


class CompiledIn(ReportReader):
    words = (b"Sanitizer: ", b": runtime error: ")
    first_line = re.compile(r"(ERROR|WARNING): \w+Sanitizer: |[\d)>]: runtime error: ")
    last_line = re.compile(r"SUMMARY: \w+Sanitizer")

    def read(self, lines: list[str], job: Job) -> list[Report]:
        # A script or a test may have replaced our options, and with them our format.
        is_ours = any(" [module " in line for line in lines)
        return [report for report in _reports(lines, job) if is_ours or _names_a_real_file(report, job)]


def _names_a_real_file(report: Report, job: Job) -> bool:
    return any(os.path.isfile(own_path(job, frame.file) or "") for frame in report.host)


def _reports(lines: list[str], job: Job) -> list[Report]:
    if undefined := _UNDEFINED.search(lines[0]):
        return [_undefined(undefined, lines)]
    heading = _HEADING.search(lines[0])
    if not heading or not _stacks(lines):  # a warning of the tool itself
        return []
    if heading["tool"] == "Leak":
        return _leaks(lines)
    tool = _TOOLS.get(heading["tool"], f"{heading['tool']}Sanitizer")
    kind = re.split(r" on | \(|: | in thread| after ", heading["text"])[0]
    return [Report(tool, kind, _text(heading["text"], lines, job), _stacks(lines)[0])]


def _undefined(heading: re.Match[str], lines: list[str]) -> Report:
    check = re.search(r"SUMMARY: UndefinedBehaviorSanitizer: (\S+)", lines[-1])
    stack = next(iter(_stacks(lines)), [ReportFrame("")])
    if heading["file"] and not stack[0].file:  # it knows its line without debug information
        stack[0] = stack[0]._replace(file=heading["file"], line=int(heading["line"]))
    return Report("UBSan", check[1] if check else "undefined behaviour", heading["text"], stack)


def _leaks(lines: list[str]) -> list[Report]:
    """An indirect leak lies in a block that has leaked, so it counts only in a cycle, where there is no other."""
    blocks = [block.splitlines() for block in re.split(r"\n(?=(?:Direct|Indirect) leak of )", "\n".join(lines))[1:]]
    direct = [block for block in blocks if block[0].startswith("Direct")]
    return [
        Report("LSan", LEAK, block[0].partition(" allocated from")[0], stack)
        for block in direct or blocks
        for stack in _stacks(block)[:1]
    ]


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


def replaces_malloc(files: Iterable[str], env: Mapping[str, str]) -> bool:
    """Whether one of these programs has ASan, LSan or TSan, or gets it preloaded."""
    if _RUNTIME.search(os.fsencode(env.get("LD_PRELOAD", ""))) or "clang_rt." in env.get("LD_PRELOAD", ""):
        return True
    for path in files:
        with suppress(OSError), open(path, "rb") as file:
            start = file.read(_SYMBOLS)
            if start.startswith(b"\x7fELF") and (b"san_init" in start or b"san.so" in start) and _RUNTIME.search(start):
                return True
    return False


def variables(env: Mapping[str, str], cwd: str, scratch: str) -> dict[str, str]:
    """The sanitizers' options, for every launch, since any library that it loads may have one. The user's own stay."""
    needed = f"stack_trace_format='{_FORMAT}':print_summary=1"
    # Without the slow unwinder a stack ends inside MPI, and its leaks could not be told from the user's.
    defaults = {"ASAN_OPTIONS": "fast_unwind_on_malloc=0", "LSAN_OPTIONS": "print_suppressions=0"}
    if "fast_unwind_on_malloc" not in env.get("ASAN_OPTIONS", ""):
        defaults["LSAN_OPTIONS"] += ":fast_unwind_on_malloc=0"
    fixed = {"UBSAN_OPTIONS": "print_stacktrace=1:report_error_type=1"}
    for name in _SUPPRESSIONS:
        fixed[name] = f"suppressions='{_suppression_file(name, env.get(name, ''), cwd, scratch)}'"
    return {
        name: ":".join(filter(None, (defaults.get(name), env.get(name), needed, fixed.get(name)))) for name in _OPTIONS
    }


def diverted(env: Mapping[str, str], cwd: str, pid: int) -> Iterator[bytes]:
    """The reports of that process that the user's own `log_path` has taken away from its log."""
    for path in {_option("log_path", env.get(name, "")) for name in _OPTIONS} - {""}:
        with suppress(OSError), open(os.path.join(cwd, f"{path}.{pid}"), "rb") as file:
            yield file.read(1 << 24)


def _option(name: str, options: str) -> str:
    """The value of a sanitizer's option. The last counts."""
    values = re.findall(rf"\b{name}=(?:(['\"])(.*?)\1|([^\s:,]*))", options)
    return str(values[-1][1] or values[-1][2]) if values else ""


def _suppression_file(name: str, options: str, cwd: str, scratch: str) -> str:
    """A sanitizer reads only one file of suppressions, so it gets the user's together with ours."""
    content = b""
    if theirs := _option("suppressions", options):
        if not os.path.isfile(os.path.join(cwd, theirs)):  # the sanitizer looks further, or says that it is missing
            return theirs
        with open(os.path.join(cwd, theirs), "rb") as file:
            content = file.read()
    path = f"{scratch}/{name[:4].lower()}.supp"
    with open(path, "wb") as file:
        file.write(b"\n".join([content, *map(str.encode, _SUPPRESSIONS[name]), b""]))
    return path
