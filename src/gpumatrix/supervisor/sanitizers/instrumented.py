"""Finds the programs and libraries of a job that have a sanitizer built in, and what they need of its options."""

from __future__ import annotations

import json
import os
import re
import time
from contextlib import suppress
from typing import Any, Callable, Iterator, NamedTuple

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
_NO_PROGRAMS = (".o", ".d", ".a", ".h", ".hpp", ".cuh", ".c", ".cpp", ".cu", ".cubin", ".cmake", ".py", ".pyc")
_MEMO = "instrumented-1.json"
SETTLING_SECONDS = 0.05  # for which a second change may get the time of the first


class Instrumented(NamedTuple):
    path: str
    replaces_malloc: bool
    has_callbacks: bool
    has_death_tests: bool  # of gtest
    has_fatal_checks: bool  # so a death test may expect a report


class _Memo:
    """Keeps what was learnt of a file or a folder until that changes, since every attempt searches the whole build."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._entries: dict[str, list[Any]] = {}  # by path: the time of its last change, and the answer
        self._has_news = False
        with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
            self._entries = json.load(file)

    def answer(self, path: str, learn: Callable[[str], Any]) -> Any:
        try:
            changed = os.stat(path).st_ctime_ns
        except OSError:
            return None
        if (entry := self._entries.get(path)) and entry[0] == changed:
            return entry[1]
        is_settled = abs(time.time() - changed / 1e9) > (SETTLING_SECONDS if changed % 10**9 else 2)
        answer = learn(path)
        if is_settled:
            self._entries[path], self._has_news = [changed, answer], True
        return answer

    def save(self) -> None:
        if self._has_news:
            with suppress(OSError):
                with open(unfinished := f"{self._path}.{os.urandom(4).hex()}", "w", encoding="utf-8") as file:
                    file.write(json.dumps(self._entries))
                os.replace(unfinished, self._path)


def find(job: Job) -> list[Instrumented]:
    """Those that the job names, and those of its build, since a test or a script may start any of them."""
    code = job["user_code"]
    built = [each for each in code["folders"] if each.startswith(f"{code['tree']}/") and not os.path.islink(each)]
    memo = _Memo(os.path.join(code["tree"], _MEMO))
    paths = [*libraries.programs_of(job), *(path for folder in set(built) for path in _executables(folder, memo))]
    answers = [memo.answer(path, _inspect) for path in dict.fromkeys(paths)]
    if built:
        memo.save()
    return [Instrumented(*answer) for answer in answers if answer]


def _executables(folder: str, memo: _Memo) -> Iterator[str]:
    for name in memo.answer(folder, _worth_a_look) or ():
        if name.endswith("/"):
            yield from _executables(f"{folder}/{name[:-1]}", memo)
        else:
            yield f"{folder}/{name}"


def _worth_a_look(folder: str) -> list[str]:
    """The names of a folder's programs and libraries, and with a slash those of the folders that may hold more."""
    names = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _WITHOUT_PROGRAMS and not entry.name.startswith("."):
                    names.append(f"{entry.name}/")
            elif not entry.name.endswith(_NO_PROGRAMS) and os.access(entry.path, os.X_OK) and entry.is_file():
                names.append(entry.name)
    return names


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
