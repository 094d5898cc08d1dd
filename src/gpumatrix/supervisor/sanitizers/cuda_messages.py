"""Lines of a log that tell of a fault in a kernel. A test may provoke one, so they only explain a failure."""

from __future__ import annotations

import re

from ..protocol import Job
from . import cuda_errors
from .base import Frame, Report, ReportReader

_LINE = re.compile(
    r"(?<!\S)(?P<file>/[^:]+|[^\s:]+):(?P<line>\d+): (?P<function>.+?): "
    r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion `.*"
)


class DeviceAsserts(ReportReader):
    words = (b"], thread: [",)
    first_line = last_line = re.compile(r"\], thread: \[[\d,]+\] Assertion `")

    def read(self, lines: list[str], job: Job) -> list[Report]:
        found = _LINE.search(lines[0])
        if not found:
            return []
        # It names the function that holds the line. In torch that is mostly a lambda, whose name says nothing.
        function = "" if re.search(r"operator ?\(\)|lambda", found["function"]) else found["function"]
        frame = Frame(function.partition(" [with ")[0], found["file"], int(found["line"]))
        return [Report(cuda_errors.TOOL, cuda_errors.DEVICE_ASSERT, found[0], device=[frame], is_failure=False)]


class UncaughtErrors(ReportReader):
    """The last words of a process, before a stack that is too long for the end of a log to show them."""

    words = (b"what():",)
    first_line = last_line = re.compile(r"^ *what\(\): .*CUDA")

    def read(self, lines: list[str], job: Job) -> list[Report]:
        text = lines[0].partition("what():")[2].strip()
        kinds = [error.kind for error in cuda_errors.BY_NUMBER.values() if error.text in text]
        return [Report(cuda_errors.TOOL, kind, text, is_failure=False) for kind in kinds[:1]]
