"""The options of ASan, LSan, TSan, MSan and UBSan. Every launch gets them: any library may have one built in.

Reports go to files, where no redirection can hide them. preload/hooks.c exempts a death test's child.
"""

from __future__ import annotations

import os
import re
from typing import Mapping

from ..launchers import libraries
from ..protocol import Job
from . import instrumented
from .compiled import FRAME_FORMAT, MPI_LIBRARIES, SERVICE_LIBRARIES
from .report_files import ReportFiles

VARIABLES = ("ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS", "MSAN_OPTIONS", "UBSAN_OPTIONS")
_STREAMS = {"stderr", "stdout"}  # as values of log_path
# A suppression matches any frame of a stack, and so also hides the fault of a function that such a library calls.
_BY_LIBRARY = {
    "LSAN_OPTIONS": [f"leak:{library}" for library in (*MPI_LIBRARIES, *SERVICE_LIBRARIES)],
    "TSAN_OPTIONS": [
        f"{kind}:{library}"
        for kind in ("race", "mutex", "deadlock", "thread", "signal")
        for library in SERVICE_LIBRARIES
    ],
}
# Where there are such functions, compiled.py sorts the reports out. These only keep the bulk out of the logs.
_OF_START_UP = {
    "LSAN_OPTIONS": ["leak:^ompi_mpi_init$", "leak:^PMPI_Init$", "leak:^PMPI_Init_thread$", "leak:^cuInit$"],
    "TSAN_OPTIONS": [each for each in _BY_LIBRARY["TSAN_OPTIONS"] if each.startswith(("thread:", "signal:"))],
}
# MPICH 5.0 reads past the end of its own address in MPI_Init.
_MISTAKES_OF_MPI = ["interceptor_via_fun:MPIDI_UCX_comm_addr_exchange"]
# The reports that are sorted out must not fail their process. A fatal one would then end it with 0, unless it aborts.
_WITHOUT_STATUS = "exitcode=0:abort_on_error=1"


class CompiledOptions:
    """The options of one job. The user's own stay."""

    def __init__(self, job: Job, env: Mapping[str, str], scratch: str) -> None:
        self._job, self._env, self._folder = job, env, f"{scratch}/sanitizers"
        os.mkdir(self._folder)
        self._programs = instrumented.find(job)
        self._has_callbacks = any(each.has_callbacks for each in self._programs)
        self._shared = {name: self._for_all_programs(name) for name in VARIABLES}
        paths = {name: path for name in VARIABLES if (path := self._users(name, "log_path"))}
        self._uses_files = job["debugged_rank"] is None and not _STREAMS.intersection(paths.values())
        self._copies = {name: os.path.join(job["cwd"], path) for name, path in paths.items()}

    @property
    def has_death_tests(self) -> bool:
        """Whether a death test may expect a report on stderr that would go to a file."""
        return self._uses_files and any(each.has_death_tests and each.has_fatal_checks for each in self._programs)

    @property
    def replaces_malloc(self) -> bool:
        """Whether a rank may start a program with such a sanitizer. A command or a Python test may start any."""
        named = libraries.programs_of(self._job)
        starts_any = self._job["shell"] is not None or self._job["framework"] in ("pytest", "unittest")
        is_preloaded = instrumented.RUNTIME.search(os.fsencode(self._env.get("LD_PRELOAD", "")))
        return bool(is_preloaded) or any(
            each.replaces_malloc and (starts_any or each.path in named) for each in self._programs
        )

    def variables(self, rank: int) -> dict[str, str]:
        """Each sanitizer has a file of its own, since one that starts late would empty that of another."""
        if not self._uses_files:
            return dict(self._shared)
        os.makedirs(self._reports(rank), exist_ok=True)
        variables = {
            name: f"{options}:log_path='{self._reports(rank)}/{name}'" for name, options in self._shared.items()
        }
        if self.has_death_tests:
            variables["GPUMATRIX_HAS_DEATH_TESTS"] = "1"
        return {**variables, "GPUMATRIX_SANITIZER_REPORTS": self._reports(rank)}

    def links(self, rank: int) -> list[str]:
        """The paths that, with its pid, lead to the rank's terminal, where a report keeps its place in the log."""
        return [f"{self._reports(rank)}/{name}." for name in VARIABLES] if self._uses_files and not self._copies else []

    def report_files(self, rank: int) -> ReportFiles:
        return ReportFiles(self._reports(rank), self._copies, are_likely=bool(self._programs))

    def _reports(self, rank: int) -> str:
        return f"{self._folder}/rank-{rank}"

    def _for_all_programs(self, name: str) -> str:
        options = [*self._defaults(name), self._env.get(name, "")]
        options += [f"stack_trace_format='{FRAME_FORMAT}'", "print_summary=1", "color=never"]
        if name == "ASAN_OPTIONS":
            options.append(self._suppressing(name, "mpi", _MISTAKES_OF_MPI))
        if name == "UBSAN_OPTIONS":
            options += ["print_stacktrace=1", "report_error_type=1"]
        if name == "LSAN_OPTIONS" and self._job["debugged_rank"] is not None:
            options.append("detect_leaks=0")  # it cannot work under a debugger
        if name in _BY_LIBRARY and self._has_callbacks:
            options += [self._suppressing(name, "start-up", _OF_START_UP[name]), _WITHOUT_STATUS]
        elif name in _BY_LIBRARY:
            options.append(self._suppressing(name, "libraries", _BY_LIBRARY[name]))
        return ":".join(filter(None, options))

    def _defaults(self, name: str) -> list[str]:
        options = ["print_suppressions=0"] if name == "LSAN_OPTIONS" else []
        # Without the slow unwinder a stack ends inside MPI, and its leaks could not be told from the user's.
        if name in ("ASAN_OPTIONS", "LSAN_OPTIONS") and not self._users("ASAN_OPTIONS", "fast_unwind_on_malloc"):
            options.append("fast_unwind_on_malloc=0")
        return options

    def _suppressing(self, name: str, title: str, suppressions: list[str]) -> str:
        """A sanitizer reads only one file of suppressions, so it gets the user's together with ours."""
        content = b""
        if theirs := self._users(name, "suppressions"):
            if not os.path.isfile(os.path.join(self._job["cwd"], theirs)):
                return ""  # the sanitizer looks further, or says that it is missing
            with open(os.path.join(self._job["cwd"], theirs), "rb") as file:
                content = file.read()
        path = f"{self._folder}/{name}-{title}.supp"
        with open(path, "wb") as file:
            file.write(b"\n".join([content, *map(str.encode, suppressions), b""]))
        return f"suppressions='{path}'"

    def _users(self, name: str, option: str) -> str:
        """The value that the user has given an option. The last counts."""
        values = re.findall(rf"\b{option}=(?:(['\"])(.*?)\1|([^\s:,]*))", self._env.get(name, ""))
        return str(values[-1][1] or values[-1][2]) if values else ""
