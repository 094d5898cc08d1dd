"""Finds a test program in a shell command. If the command passes, such a program must have summed up its tests."""

from __future__ import annotations

import glob
import os
import re
import shlex
from contextlib import suppress
from itertools import groupby

from ..launchers import libraries

# What only a binary with tests of gtest, Catch2 or doctest holds.
_WITH_TESTS = (
    b"TestFactoryImpl",
    b"ParameterizedTestFactory",
    b"A Catch2 test executable",
    b"A Catch test executable",
    b"_ZN5Catch7AutoReg",
    b"doctest version is ",
)
_SEPARATORS = {";", "&&", "||", "&", "|", "(", ")", "{", "}", "do"}
_STARTERS = re.compile(r"mpi(run|exec)\S*|srun|torchrun|env|exec|time(out)?|nice|numactl|taskset|valgrind|\w+=.*")
# With these the summary may go elsewhere, or take another form.
_HIDES_SUMMARY = re.compile(
    r"(?<!2)>(?!&2)|(?<!\|)\|(?!\||&? *tee\b)|\$\(|`|\s--?(dt-)?(q+|quiet|m(inimal)?(?! )|r|reporters?|o|out)\b"
)
_HAS_BRANCH = re.compile(r"(^|[\s;])(if|case)\s")


def test_program_in(command: str, cwd: str) -> str | None:
    """Returns a test program that the command starts, and whose summary would reach the log."""
    if _HIDES_SUMMARY.search(command) or _HAS_BRANCH.search(command):
        return None
    for words in _simple_commands(command):
        if "--version" in words:
            continue
        candidates = range(len(words)) if _STARTERS.fullmatch(os.path.basename(words[0])) else [0]
        for index in candidates:
            if name := _test_program(words[index:], cwd):
                return name
    return None


def gtest_variables(scratch: str) -> dict[str, str]:
    """Has gtest leave a report, since `main` may keep it from printing its summary."""
    return {"GTEST_OUTPUT": f"xml:{scratch}/gtest-reports/"}


def has_run_a_gtest(scratch: str) -> bool:
    reports = glob.glob(f"{glob.escape(scratch)}/gtest-reports/*")
    return any(libraries.file_holds(path, b'result="completed"') for path in reports)


def _simple_commands(command: str) -> list[list[str]]:
    lines = command.replace("\\\n", " ").splitlines()
    commands: list[list[str]] = []
    with suppress(ValueError):  # a quote that spans lines
        for line in lines:
            words = shlex.shlex(line, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            commands += [list(group) for is_end, group in groupby(words, _SEPARATORS.__contains__) if not is_end]
    return commands


def _test_program(words: list[str], cwd: str) -> str | None:
    name = os.path.basename(words[0])
    if name == "pytest":
        return name
    if name.startswith("python") and words[1:3] in (["-m", "pytest"], ["-m", "unittest"]):
        return words[2]
    if words[1:] and words[1][:1].isalpha():  # a subcommand: a program with tests may have other work too
        return None
    path = os.path.join(cwd, words[0])
    is_binary = "/" in words[0] and os.path.isfile(path) and os.access(path, os.X_OK)
    return name if is_binary and any(libraries.file_holds(path, text) for text in _WITH_TESTS) else None
