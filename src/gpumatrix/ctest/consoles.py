"""What the C++ frameworks print for people. Regular expressions see that, and it is all that some programs tell."""

import re
from typing import NamedTuple


class Console(NamedTuple):
    of_failure: str  # what it prints around the message of a program's only case, if that fails,
    of_pass: str  # and if it passes
    has_failed: re.Pattern[str]  # matches once a case has failed
    has_passed: re.Pattern[str]  # matches the lines about cases that pass


CONSOLES = {
    "gtest": Console(
        "Failure\n[  FAILED  ] {case}\n[  FAILED  ] 1 test, listed below:\n 1 FAILED TEST\n",
        "[ RUN      ] {case}\n[       OK ] {case}\n[  PASSED  ] 1 test.\n",
        re.compile(r"^\[  FAILED  \] .*", re.MULTILINE),
        re.compile(r"^\[(?: RUN +| +OK |  PASSED  |=+)\] .*", re.MULTILINE),
    ),
    "catch2": Console(
        "{case}\nFAILED:\ntest cases: 1 | 1 failed\n",
        "{case}\nAll tests passed\n",
        re.compile(r"^test cases: .*\| +[1-9]\d* failed(?! as expected).*", re.MULTILINE),
        re.compile(r"^All tests passed.*", re.MULTILINE),
    ),
    "doctest": Console(
        "TEST CASE:  {case}\nERROR:\n| 1 failed |\n[doctest] Status: FAILURE!\n",
        "TEST CASE:  {case}\n| 1 passed | 0 failed |\n[doctest] Status: SUCCESS!\n",
        re.compile(r"^\[doctest\] Status: FAILURE!", re.MULTILINE),
        re.compile(r"^\[doctest\] (?:Status: SUCCESS!|.* 0 failed .*)", re.MULTILINE),
    ),
}
