"""Finds the programs and libraries of a job that have a sanitizer built in, and what they need of its options."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Iterator, NamedTuple

from .. import elf
from ..launchers import libraries
from ..protocol import Job

RUNTIME = re.compile(rb"__[amtl]san_init|lib[atl]san\.so|clang_rt\.[amtl]san")  # all but UBSan's
_FATAL_CHECK = re.compile(rb"__ubsan_handle_\w+_abort\0")
# With these a program gives MPI, UCX, libevent or the GPU's driver a function to call.
_TAKES_A_CALLBACK = re.compile(
    rb"MPIX?_(?:Op_create|\w+_create_(?:keyval|errhandler)|Keyval_create|Errhandler_create|Grequest_|Register_datarep)"
    rb"|ucp_worker_create|event_base_new|LaunchHostFunc|StreamAddCallback"
)
_WITHOUT_PROGRAMS = {"CMakeFiles", "site-packages", "node_modules", "include"}


class Instrumented(NamedTuple):
    path: str
    replaces_malloc: bool
    has_callbacks: bool
    has_death_tests: bool  # of gtest
    has_fatal_checks: bool  # so a death test may expect a report


def find(job: Job) -> list[Instrumented]:
    """Those that the job names, and those of its build, since a test or a script may start any of them."""
    code = job["user_code"]
    built = [each for each in code["folders"] if each.startswith(f"{code['tree']}/") and not os.path.islink(each)]
    paths = [*libraries.programs_of(job), *(path for folder in set(built) for path in _executables(folder))]
    return [found for found in map(_inspect, dict.fromkeys(paths)) if found]


def _executables(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                if os.access(entry.path, os.X_OK) and entry.is_file():
                    yield entry.path
            elif entry.name not in _WITHOUT_PROGRAMS and not entry.name.startswith("."):
                yield from _executables(entry.path)


def _inspect(path: str) -> Instrumented | None:
    names = elf.dynamic_names(path)
    starts_early = bool(names and elf.section(path, ".preinit_array"))  # as a runtime does that is linked statically
    if not (starts_early or b"san.so" in names or b"san_init\0" in names or b"__ubsan_" in names):
        return None
    # A gtest that is linked statically does not show whether the program uses its death tests.
    has_death_tests = b"9DeathTest6Create" in names or b"internal_run_death_test" in elf.section(path, ".rodata")
    replaces_malloc = starts_early or bool(RUNTIME.search(names))
    has_fatal_checks = replaces_malloc or bool(_FATAL_CHECK.search(names))
    return Instrumented(path, replaces_malloc, bool(_TAKES_A_CALLBACK.search(names)), has_death_tests, has_fatal_checks)
