"""The errors after which every CUDA call of a process fails, and the lines of a log that tell of one.

A test may provoke such a fault, so those lines only explain a failure.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ..protocol import Job
from .base import Report, ReportFrame, ReportReader

TOOL = "cuda"  # in a finding that CUDA itself has told
DEVICE_ASSERT = "device-side assert"
_LINE = re.compile(
    r"(?<!\S)(?P<file>/[^:]+|[^\s:]+):(?P<line>\d+): (?P<function>.+?): "
    r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion `.*"
)


class FatalError(NamedTuple):
    kind: str  # as our reports name it
    runtime_name: str  # after cudaError
    driver_name: str  # after CUDA_ERROR_
    text: str  # as cudaGetErrorString has it
    is_vague: bool = False  # that text could as well be about the host


BY_NUMBER = {
    214: FatalError("ECC error", "ECCUncorrectable", "ECC_UNCORRECTABLE", "uncorrectable ECC error encountered"),
    220: FatalError("NVLink error", "NvlinkUncorrectable", "NVLINK_UNCORRECTABLE", "uncorrectable NVLink error"),
    226: FatalError("invalid peer access", "Contained", "CONTAINED", "Invalid access of peer GPU memory"),
    700: FatalError("illegal address", "IllegalAddress", "ILLEGAL_ADDRESS", "illegal memory access was encountered"),
    702: FatalError("launch timeout", "LaunchTimeout", "LAUNCH_TIMEOUT", "the launch timed out and was terminated"),
    710: FatalError(DEVICE_ASSERT, "Assert", "ASSERT", "device-side assert triggered"),
    714: FatalError(
        "stack overflow", "HardwareStackError", "HARDWARE_STACK_ERROR", "hardware stack error", is_vague=True
    ),
    715: FatalError(
        "illegal instruction", "IllegalInstruction", "ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"
    ),
    716: FatalError(
        "misaligned address", "MisalignedAddress", "MISALIGNED_ADDRESS", "misaligned address", is_vague=True
    ),
    717: FatalError(
        "invalid address space",
        "InvalidAddressSpace",
        "INVALID_ADDRESS_SPACE",
        "operation not supported on global/shared address space",
    ),
    718: FatalError("invalid program counter", "InvalidPc", "INVALID_PC", "invalid program counter", is_vague=True),
    719: FatalError("launch failure", "LaunchFailure", "LAUNCH_FAILED", "unspecified launch failure"),
}


class DeviceAsserts(ReportReader):
    words = (b"], thread: [",)
    first_line = last_line = re.compile(r"\], thread: \[[\d,]+\] Assertion `")

    def read(self, lines: list[str], job: Job) -> list[Report]:
        found = _LINE.search(lines[0])
        if not found:
            return []
        # It names the function that holds the line. In torch that is mostly a lambda, whose name says nothing.
        function = "" if re.search(r"operator ?\(\)|lambda", found["function"]) else found["function"]
        frame = ReportFrame(function.partition(" [with ")[0], found["file"], int(found["line"]))
        return [Report(TOOL, DEVICE_ASSERT, found[0], device=[frame], is_failure=False)]


class UncaughtErrors(ReportReader):
    """The last words of a process, before a stack that is too long for the end of a log to show them."""

    words = (b"what():",)
    first_line = last_line = re.compile(r"^ *what\(\): .*CUDA")

    def read(self, lines: list[str], job: Job) -> list[Report]:
        text = lines[0].partition("what():")[2].strip()
        kinds = [error.kind for error in BY_NUMBER.values() if error.text in text]
        return [Report(TOOL, kind, text, is_failure=False) for kind in kinds[:1]]
