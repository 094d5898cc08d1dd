"""The line that CUDA prints when an `assert` in a kernel fails."""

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
        # A test may provoke it on purpose.
        return [Report(cuda_errors.TOOL, cuda_errors.DEVICE_ASSERT, found[0], device=[frame], is_failure=False)]
