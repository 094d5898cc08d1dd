"""What gpumatrix must know of a tool that finds faults."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from types import MappingProxyType
from typing import Mapping, NamedTuple, Sequence

from ..protocol import Job

LEAK = "leak"  # the kind of every tool's report of one
NOTHING_TO_CHECK = "had nothing to check"  # in the note on such a rank


class ReportFrame(NamedTuple):
    function: str
    file: str | None = None
    line: int | None = None
    library: str = ""  # or the program


class Report(NamedTuple):
    """One finding, as a tool has printed it. Frames come innermost first."""

    tool: str
    kind: str
    text: str  # what it says besides its stacks
    host: Sequence[ReportFrame] = ()
    device: Sequence[ReportFrame] = ()  # the last is the kernel
    is_failure: bool = True  # otherwise it only explains a test that fails
    is_summary: bool = False  # of a report that may also come in full


class ReportReader(ABC):
    """Reads a tool's reports, which come in a rank's output."""

    words: tuple[bytes, ...]  # the first line of a report holds one: looking for those is many times quicker
    first_line: re.Pattern[str]
    last_line: re.Pattern[str]
    lone_line: re.Pattern[str] | None = None  # a last line that may come without the rest
    most_lines = 5000

    @abstractmethod
    def read(self, lines: list[str], job: Job) -> list[Report]:
        """Leaves out what is not the user's fault."""

    def read_from_file(self, lines: list[str], job: Job) -> list[Report]:
        """The same for lines that only the tool can have written."""
        return self.read(lines, job)


class Sanitizer(ReportReader):
    """A program that runs a rank and checks it."""

    name: str  # as a value of `sanitize`
    program: str
    needs_gpu = False
    hides_status = False  # its exit status may not be that of the rank
    helpers: frozenset[str] = frozenset()  # its own programs, whose stacks say nothing
    variables: Mapping[str, str] = MappingProxyType({})  # defaults for its rank
    refusal: re.Pattern[str]  # finds, as `why`, its reason for checking nothing
    idle_message: re.Pattern[str] | None = None  # finds its word that the rank gave it nothing to check

    @abstractmethod
    def command(self, path: str, job: Job, output: str) -> list[str]:
        """The words before the rank's program. `path` is the tool's. It reports to `output`, whatever is redirected."""

    @abstractmethod
    def trial(self, path: str) -> list[str]:
        """The words before a trivial program, which does not run where the tool cannot work."""


def frame_of(found: re.Match[str], library: str | None = None) -> ReportFrame:
    """The frame in a match with the groups `function`, `file` and `line`."""
    return ReportFrame(found["function"], found["file"], int(found["line"]) if found["line"] else None, library or "")


def uncapitalised(text: str) -> str:
    return text[:1].lower() + text[1:]
