"""NVIDIA's compute-sanitizer, with its four tools."""

from __future__ import annotations

import re

from ..output.own_code import own_path
from ..protocol import Job
from . import cuda_errors
from .base import Report, ReportFrame, Sanitizer, frame_of, uncapitalised

_PREFIX = "========= "
# Its lines that report no fault.
_REMARKS = (
    "COMPUTE-SANITIZER|ERROR SUMMARY|RACECHECK SUMMARY|LEAK SUMMARY|Target application|Variable environment"
    "|Error: process didn't terminate|Warning: (?!Race|Potential)"
)
_REFUSALS = (
    "Error: (Device not supported|Failed to initialize|No attachable process|Unable to find|Could not load)"
    "|Internal Sanitizer Error|Unable to find injection"
)
_SITE = (
    r"(?:\[clone .*?\] )?(?P<function>.+?)(?:\+0x[\da-f]+)?(?: in (?P<file>.+):(?P<line>\d+))?(?: \[\d+ hazards?\])?$"
)
_DEVICE_FRAME = re.compile(rf"(?:^ +at |Device Frame: ?| access at | Thread \(.*?\) at ){_SITE}")
_HOST_FRAME = re.compile(r"Host Frame: ?(?P<function>.*?)(?: in (?P<file>.+):(?P<line>\d+))?(?: ?\[0x[\da-f]+\])?$")
_LIBRARY = re.compile(r" +in (/.*)")
_CUDA_RUNTIME = re.compile(r"$|(cudaError )?cu(da)?[A-Z]\w*([<(]|$)|__cuda|libcudart_|__device_stub_")
_CALL_ERROR = re.compile(r"Program hit (?P<name>\w+) \(error (?P<number>\d+)\)")
_EVERYDAY_ERRORS = {600, 704, 705}  # not ready; peer access is already enabled, or is not
_KINDS = {
    r"(Error: |Warning: )?(Race reported|Potential \w+ hazard)": "race",
    r"Warp assert": cuda_errors.DEVICE_ASSERT,
    r"Uninitialized __\w+__ memory read": "read of uninitialised memory",
    r"Barrier error": "barrier error",
}


class ComputeSanitizer(Sanitizer):
    program = "compute-sanitizer"
    needs_gpu = True
    hides_status = True  # it ends with 0 after a program that has made no CUDA call
    helpers = frozenset({program, "TreeLauncherSubreaper"})
    words = (_PREFIX.encode(),)
    # pytest's rules are made of the same sign, but end in it too.
    first_line = re.compile(rf"(?<!=){_PREFIX}(?!{_REMARKS}|{_REFUSALS})[A-Z](?!.* =+$)")
    last_line = re.compile(rf"^{_PREFIX}?$")
    refusal = re.compile(rf"{_PREFIX}(?P<why>({_REFUSALS}).*)")
    idle_message = re.compile(rf"{_PREFIX}Target application terminated before first instrumented API call")

    def __init__(self, name: str) -> None:
        self.name = name

    def command(self, path: str, job: Job, output: str) -> list[str]:
        """The tool needs no `output`: it prints from its own process, whose stdout that is."""
        options = {
            "tool": self.name,
            "target-processes": "all",
            "strip-paths": "no",
            "require-cuda-init": "no",
            "print-limit": "0",  # MPI's noise would use it up. The supervisor ends a flood of real findings.
            "destroy-on-device-error": "kernel",  # so that later tests can run
            "max-connections": "1024",  # every rank on the host needs a port
            "launch-timeout": "0",  # a program may take long to come to its first CUDA call
        }
        return [path, *(f"--{name}={value}" for name, value in options.items())]

    def trial(self, path: str) -> list[str]:
        return [path, "--require-cuda-init=no"]

    def read(self, lines: list[str], job: Job) -> list[Report]:
        own_lines = [line.partition(_PREFIX)[2] for line in lines if _PREFIX in line]
        heading, host = own_lines[0], _host_frames(own_lines)
        said = [line for line in own_lines if not re.search(r"Host Frame:|Saved host backtrace|^ +in /", line)]
        text = re.sub(r" in /.*/(?=[^/]+:\d+)", " in ", "\n".join(said).strip())
        if error := _CALL_ERROR.match(heading):
            is_users = _is_a_mistake(int(error["number"])) and _has_own_caller(host, job)
            return [Report(self.name, error["name"], text, host)] if is_users else []
        device = [frame_of(found) for found in map(_DEVICE_FRAME.search, said) if found]
        kind = next((kind for pattern, kind in _KINDS.items() if re.match(pattern, heading)), None)
        if kind == "race":  # the others are the places that it races with
            device = device[:1]
        return [Report(self.name, kind or _plain_kind(heading), text, host, device)]


def _plain_kind(heading: str) -> str:
    return uncapitalised(re.split(r" of size | at | on |\. |\.$", re.sub(r"^Error: ", "", heading))[0])


def _host_frames(lines: list[str]) -> list[ReportFrame]:
    frames: list[ReportFrame] = []
    for line in lines:
        if found := _HOST_FRAME.search(line):
            frames.append(frame_of(found))
        elif frames and (library := _LIBRARY.fullmatch(line)):
            frames[-1] = frames[-1]._replace(library=library[1])
    return [frame for frame in frames if not _CUDA_RUNTIME.match(frame.function) or not _is_runtimes(frame)]


def _is_runtimes(frame: ReportFrame) -> bool:
    """CUDA's runtime is often linked into the program. A nameless frame elsewhere is some library's."""
    return bool(frame.function) or not re.search(r"/lib(?!cuda(rt)?\.so)[^/]*\.so", frame.library)


def _is_a_mistake(number: int) -> bool:
    """Whether an error is the caller's. After a fault in a kernel every call fails, but that has its own report."""
    return number not in _EVERYDAY_ERRORS and number not in cuda_errors.BY_NUMBER


def _has_own_caller(host: list[ReportFrame], job: Job) -> bool:
    """UCX, NCCL and torch make calls that are meant to fail, to learn what the GPU can do."""
    return bool(host and own_path(job, host[0].file or host[0].library))
