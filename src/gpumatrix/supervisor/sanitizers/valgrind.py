"""valgrind's Memcheck, for the host's memory."""

from __future__ import annotations

import os
import re
from itertools import takewhile
from types import MappingProxyType

from ..output.own_code import own_path
from ..protocol import Job
from .base import LEAK, Report, ReportFrame, Sanitizer, frame_of, uncapitalised

_BEGIN, _END = "error-begin", "error-end"
_OWN_LINE = re.compile(r"==\d+== (.*)")
_FRAME = re.compile(
    r" +(?:at|by) 0x[\dA-F]+: (?P<function>.+?)"
    r"(?: \((?:in (?P<library>/.*)|(?P<file>/.*|[^()]*):(?P<line>\d+))\))?$"
)
_KINDS = {
    r".* are definitely lost": LEAK,
    r"(Conditional jump|Use of|Syscall param).* uninitialised": "use of uninitialised memory",
    r"Invalid free": "invalid free",
    r"Mismatched free": "mismatched free",
    r"Source and destination overlap": "overlapping copy",
}
_RUNTIME_LIBRARY = re.compile(r"(libc|libm|libdl|libpthread|libstdc\+\+|lib\w+san|vgpreload_\w+|ld|ld-linux[\w-]*)[.-]")
_PLATFORM_LIBRARY = re.compile(
    r"(lib(mpi(ch)?|open-pal|open-rte|prrte|pmix|hwloc|event(_\w+)?|uc[cmpst](_\w+)?|fabric|psm2|ibverbs|rdmacm|nl|numa"
    r"|cuda|cudart|nvidia-\w+|nccl|python3)|(lib)?mca_\w+|pmix_mca_\w+|python3?)([.-]|$)"
)
_PLATFORM_FUNCTION = re.compile(
    r"P?MPI_[A-Z]|(ompi|opal|orte|prte|pmix|mca|hwloc|uc[cmpst])_|PMIx_|cu(da)?[A-Z][A-Za-z0-9]+(_v\d)?$"
    r"|libcudart_static_|_?Py[A-Z_]"
)
_SUPPRESSIONS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "valgrind.supp")
# Its string functions read past an end on purpose.
_LOADER = re.compile(r"(_dl_|is_dst).*|.* \S*/ld(-linux[\w-]*|-[\d.]+)\.so\S*")


class Valgrind(Sanitizer):
    name = program = "valgrind"
    helpers = frozenset({"memcheck-amd64-linux", "memcheck-arm64-linux"})  # gdb would show valgrind's own stack
    # Python's own allocator would hide its blocks, and hwloc's x86 part warns that it cannot work here.
    variables = MappingProxyType({"PYTHONMALLOC": "malloc", "HWLOC_COMPONENTS": "-x86"})
    words = (_BEGIN.encode(), b"valgrind: ", b"unhandled instruction")
    first_line = re.compile(rf"==\d+== {_BEGIN}$")
    last_line = re.compile(rf"==\d+== {_END}$")
    refusal = re.compile(
        r"(?:valgrind: +|vex \S+ )(?P<why>(unhandled instruction|Fatal error at startup|the 'impossible).*)"
    )

    def command(self, path: str, job: Job, output: str) -> list[str]:
        options = [
            f"--log-file={output}",
            "--sigill-diagnostics=yes",
            *("--quiet", f"--error-markers={_BEGIN},{_END}", "--error-limit=no", "--vgdb=no"),
            *("--num-callers=50", "--fullpath-after=", "--keep-debuginfo=yes"),
            *("--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"),
            f"--suppressions={_SUPPRESSIONS}",
            "--trace-children=yes",  # the program may be a script
            "--fair-sched=try",  # a thread that polls must not starve the others
        ]
        if job["framework"] == "gtest":  # a death test's child is meant to go wrong
            options += [
                "--child-silent-after-fork=yes",
                "--trace-children-skip-by-arg=--gtest_internal_run_death_test*",
            ]
        return [path, *options]

    def trial(self, path: str) -> list[str]:
        return [path, "--quiet", "--vgdb=no", f"--error-markers={_BEGIN},{_END}"]

    def read(self, lines: list[str], job: Job) -> list[Report]:
        said = [
            found[1] for found in map(_OWN_LINE.search, lines[1:-1]) if found and not found[1].startswith("Thread ")
        ]
        stacks = _stacks(said)
        if not stacks:
            return []
        heading = said[0]
        kind = next((kind for pattern, kind in _KINDS.items() if re.match(pattern, heading)), None)
        kind = kind or uncapitalised(heading.partition(" of size")[0])
        if not _is_users(kind, stacks, job):
            return []
        return [Report(self.name, kind, _text(said, stacks, job), stacks[0])]


def _stacks(lines: list[str]) -> list[list[ReportFrame]]:
    """The stack of the error, and then those that have freed and allocated its block."""
    stacks: list[list[ReportFrame]] = []
    for line in lines:
        if found := _FRAME.match(line):
            if line.lstrip().startswith("at ") or not stacks:
                stacks.append([])
            stacks[-1].append(frame_of(found, found["library"]))
    return stacks


def _is_users(kind: str, stacks: list[list[ReportFrame]], job: Job) -> bool:
    first, *of_block = stacks
    innermost = takewhile(lambda frame: not own_path(job, frame.file or frame.library), first[:3])
    if any(_LOADER.fullmatch(f"{frame.function} {frame.library}") for frame in innermost):
        return False
    if not _is_platforms(first, job):
        # Shells and other programs of the system leave their memory to the exit.
        return kind != LEAK or any(own_path(job, frame.file or frame.library) for frame in first)
    # MPI is not at fault when it is given a buffer that is too short, or has been freed.
    return kind.startswith("invalid") and not all(_is_platforms(stack, job) for stack in of_block)


def _is_platforms(stack: list[ReportFrame], job: Job) -> bool:
    """Whether the code that acted is that of MPI, the GPU's driver or Python. A helper acts for its caller."""
    for frame in stack:
        library = os.path.basename(frame.library)
        if own_path(job, frame.file):
            return False
        if _PLATFORM_LIBRARY.match(library) or _PLATFORM_FUNCTION.match(frame.function):
            return True
        if frame.function == "main":
            return False
        # A frame that has a line does not name its library. One with neither is the driver's own code.
        if not frame.file and not _RUNTIME_LIBRARY.match(library):
            return not library
    return True


def _text(lines: list[str], stacks: list[list[ReportFrame]], job: Job) -> str:
    """A report's text, which keeps only the user's innermost line of each of the block's stacks."""
    shown, later = [], iter(stacks)
    for line in lines:
        if not _FRAME.match(line):
            shown.append(line)
        elif line.lstrip().startswith("at ") and (stack := next(later)) is not stacks[0]:
            own = [frame for frame in stack if own_path(job, frame.file)]
            shown += [f"   at {os.path.basename(frame.file or '')}:{frame.line}" for frame in own[:1]]
    return "\n".join(shown).strip()
