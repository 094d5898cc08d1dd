"""Checks that each test program which a command has started has summed up its tests. guards.sh notes them."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections import Counter, defaultdict
from functools import lru_cache
from typing import Iterator, NamedTuple

from ..events import LogMarker
from ..launchers import libraries
from ..protocol import Job, own_ranks
from .logs import last_text

# Programs that start the one that they are given.
STARTERS = re.compile(r"mpi(run|exec)\S*|srun|torchrun|env|time(out)?|nice|numactl|taskset|stdbuf|valgrind")
# By framework: what only its binaries with tests hold, and how it sums up a run on the console.
_SIGNATURES = {
    "gtest": ("TestFactoryImpl", "ParameterizedTestFactory"),
    "catch2": ("A Catch2 test executable", "A Catch test executable", "_ZN5Catch7AutoReg"),
    "doctest": ("doctest version is ",),
}
_SUMMARIES = {
    "gtest": r"\[  PASSED  \] \d",
    "catch2": r"All tests passed|(?<!\[doctest\] )test cases: |No tests ran|^(Passed|Failed) (all |both )?(\d+ )?test",
    "doctest": r"\[doctest\] test cases: ",
    "pytest": r"(\d \w+|no tests ran) in \d+\.\d+s|\[100%\]",
    "unittest": r"^Ran \d+ tests? in ",
}
# The ends of other reporters' output: JUnit, XML, SonarQube, JSON, TAP, Automake and TeamCity.
_REPORT = re.compile(
    r"</(testsuites?|Catch\w*|doctest|testExecutions)>|\"totals\"|^1\.\.\d|^:test-result:|testSuiteFinished", re.M
)
_IN_ANY_OF_THEM = (b"PASSED", b"test", b"Catch", b"100%", b"totals", b"1..", b"s\n", b"s =", b"s (")
_ONLY_LISTS = re.compile(r"-[h?l]|--(help|co|collect-only|count|fixtures|markers)|--?(gtest_|dt-)?list[-_].*")


class _Start(NamedTuple):
    framework: str
    program: str
    shell: str  # the pid of its rank's shell
    only_lists: bool
    is_in_log: bool  # its output
    is_proved: bool  # by a report, or by the copy of its output


class Starts:
    def __init__(self, job: Job, scratch: str) -> None:
        self._job, self._folder = job, f"{scratch}/starts"
        self._in_logs: Counter[str] = Counter()  # summaries, by framework
        os.mkdir(self._folder)
        signatures = "|".join(text for texts in _SIGNATURES.values() for text in texts)
        self.variables = {"GPUMATRIX_STARTS": self._folder, "GPUMATRIX_SIGNATURES": signatures}

    def count_summaries(self, data: bytes) -> None:
        if any(word in data for word in _IN_ANY_OF_THEM):
            text = data.decode(errors="replace")
            self._in_logs.update({name: len(re.findall(pattern, text, re.M)) for name, pattern in _SUMMARIES.items()})
            self._in_logs["any"] += len(_REPORT.findall(text))

    def markers(self) -> Iterator[tuple[LogMarker, str]]:
        """What the copies of the output say, and the first program that has not summed up."""
        notes = sorted(glob.glob(f"{glob.escape(self._folder)}/*.words"), key=os.path.getmtime)
        paths = [os.path.splitext(note)[0] for note in notes]
        for text in filter(None, (last_text(f"{path}.output") for path in paths)):
            names: tuple[LogMarker, ...] = ("no-tests", "some-tests")
            for name in names:
                if found := re.search(self._job["markers"][name][0], text, re.M):
                    yield name, found[0]
        if 0 in own_ranks(self._job) and (program := self._without_summary(list(filter(None, map(_read, paths))))):
            yield "no-summary", os.path.basename(program)

    def _without_summary(self, starts: list[_Start]) -> str | None:
        """Ranks start the same programs, and as a rule only one of them prints."""
        runs = [start for start in starts if not start.only_lists]
        if not runs and not sum(self._in_logs.values()):
            return next((start.program for start in starts if start.is_in_log), None)
        by_program = defaultdict(list)
        for start in runs:
            by_program[start.framework, start.program, start.is_in_log].append(start)
        for (framework, program, is_in_log), own in by_program.items():
            if sum(start.is_proved for start in own) >= _most_in_one_rank(own):
                continue
            printing = [start for start in runs if start.framework == framework and start.is_in_log]
            in_logs = self._in_logs[framework] + self._in_logs["any"]
            if not is_in_log or in_logs < _most_in_one_rank(printing):
                return program
        return None


def _most_in_one_rank(starts: list[_Start]) -> int:
    return max(Counter(start.shell for start in starts).values())


def _read(path: str) -> _Start | None:
    """Returns a start, if it is that of a test program which has not failed. A failure speaks for itself."""
    with open(f"{path}.words", errors="surrogateescape") as file:
        words = file.read().split("\0")[:-1]
    if len(words) < 3 or "--version" in words or os.path.exists(f"{path}.status"):
        return None
    cwd, search_path, *words = words
    folders = os.pathsep.join(os.path.join(cwd, folder) for folder in search_path.split(os.pathsep))
    for index, word in enumerate(words):
        program = shutil.which(os.path.join(cwd, word) if "/" in word else word, path=folders)
        if STARTERS.fullmatch(os.path.basename(word)) or (index and not program):
            continue
        if not (found := _test_program(words[index:], program)):
            return None
        arguments = words[index + 1 :]
        is_proved = _is_proved(path, found[0], [os.path.join(cwd, word.rpartition("=")[2]) for word in arguments])
        only_lists = any(map(_ONLY_LISTS.fullmatch, arguments)) and (found[0] != "pytest" or "-l" not in arguments)
        shell = os.path.basename(path).partition("-")[0]
        return _Start(*found, shell, only_lists, not os.path.exists(f"{path}.output"), is_proved)
    return None


def _is_proved(path: str, framework: str, named_files: list[str]) -> bool:
    output = last_text(f"{path}.output")
    if libraries.file_holds(f"{path}.xml", b'result="completed"'):
        return True
    started = os.stat(f"{path}.words").st_mtime_ns
    written = [file for file in named_files if os.path.isfile(file) and os.stat(file).st_mtime_ns >= started]
    texts = [output, *map(last_text, written)]
    return any(re.search(_SUMMARIES[framework], text, re.M) or _REPORT.search(text) for text in texts)


def _test_program(words: list[str], program: str | None) -> tuple[str, str] | None:
    """Returns the framework and the program, if the first word starts tests."""
    name = os.path.basename(words[0])
    if name == "pytest":
        return name, name
    if name.startswith("python"):
        module = re.match(r"(-[^cm ]\S* )*-m (pytest|unittest)( |$)", " ".join(words[1:]))
        return (module[2], module[2]) if module else None
    framework = program and _framework_of(program)
    # A program with tests may have other work too, such as `solver check`.
    if not program or not framework or "".join(words[1:2])[:1].isalpha():
        return None
    return framework, os.path.realpath(program)


@lru_cache(maxsize=None)
def _framework_of(program: str) -> str | None:
    holds = (
        name for name, texts in _SIGNATURES.items() for text in texts if libraries.file_holds(program, text.encode())
    )
    return next(holds, None)
