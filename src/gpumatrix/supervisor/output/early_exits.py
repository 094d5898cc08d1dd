"""Says whether a failed assertion of gtest, Catch2 or doctest has ended its test. Only its source tells."""

from __future__ import annotations

import linecache
import re

from ..events import LeftEarly, Problem
from ..protocol import Job
from .own_code import own_path

MOST_LINES = 8  # of one assertion. Older compilers give its last line.
_MACRO = re.compile(
    r"\b(?:CATCH_|DOCTEST_|MPI_)?(EXPECT|ADD_FAILURE|CHECK|FAIL_CHECK|GTEST_SKIP|ASSERT|REQUIRE|FAIL)\w*\s*\("
)
_ENDING = ("ASSERT", "REQUIRE", "FAIL")


def early_exit(job: Job, problem: Problem) -> LeftEarly | None:
    file, line = own_path(job, problem.get("file")), problem.get("line")
    if file and line:
        lines = linecache.getlines(file)
        statement = "".join(lines[max(0, line - MOST_LINES) : line]).rstrip().rstrip(";}")
        own_line = lines[line - 1 : line]
        macros = _MACRO.findall("".join(own_line)) or _MACRO.findall(statement.rpartition(";")[2])
        if macros and not set(macros) & set(_ENDING) and "return" not in "".join(lines[line - 1 : line + 1]):
            return None
    return LeftEarly(event="left-early", test=problem["test"], place=f"{file}:{line}")
