"""Any shell command. Its tests are known only from the JUnit files that it writes, if it writes any."""

import shlex
import signal
from types import MappingProxyType

from gpumatrix.frameworks.base import Framework, Invocation, RankCommand
from gpumatrix.supervisor.protocol import CounterPatterns, MarkerPatterns

# How ctest and the test frameworks sum up: all that a command without `junit` tells.
SUMMARIES: MarkerPatterns = {
    "no-tests": (
        r"No tests were found!!!|The following tests did not run|\[  PASSED  \] 0 tests|no tests ran in \d"
        r"|Ran 0 tests in \d|Ran (\d+) tests? in \S+\s+OK \(skipped=\1\)"
        r"|^=* ?(\d+ (skipped|deselected|warnings?)(, )?)+ in \d"
        r"|^No tests ran|^(\[doctest\] )?test cases: +(0 \||(?P<all>\d+) \| +(?P=all) skipped)",
        ["o tests ", "0 tests", "skipped", " deselected", "did not run", "test cases:"],
    ),
    "some-tests": (
        r"\[  PASSED  \] [1-9]|\[  FAILED  \]|\d x?(passed|failed)(, \d+ [a-z ]+)* in \d"
        r"|Ran ([1-9]\d*) tests? in \S+\s+(OK$|FAILED|OK \((?!skipped=\3\)))|(^s*\.[.s]*|\.\.\. ok)$[^=]*?^Ran \d"
        r"|^\[gpumatrix\] some subtests passed|^All tests passed \(|test cases: .*\b[1-9]\d* (passed|failed)",
        ["ED  ]", "Ran ", "passed", "failed"],
    ),
}
_COUNTERS: CounterPatterns = {
    "runs-begun": (
        r"\[==========\] Running \d+ tests? from |= test session starts =",
        ["] Running ", "session starts"],
    ),
    "runs-ended": (
        r"\[==========\] \d+ tests? from .* ran\.|(\d \w[\w ]*|no tests ran) in \d+\.\d+s( \([^()]*\))? =",
        [" ran.", "s =", ") ="],
    ),
    # ctest counts a skipped test among those that passed.
    "tests": (r"% tests passed(, \d+ tests? failed)? out of (?P<count>\d+)", ["% tests passed"]),
    "skipped-tests": (r"^\s*\d+ - .* \(Skipped\)", ["(Skipped)"]),
    # The skips in the summaries of gtest, pytest, unittest and Catch2.
    "skips": (
        r"(\[  SKIPPED \] |[(, ]skipped=|(?<![\d.])(?=\d+ skipped\b))(?P<count>\d+)",
        ["SKIPPED ]", "skipped"],
    ),
    "summaries": (
        r"^\[  PASSED  \] \d|\d \w+ in \d+\.\d+s\b|^All tests passed|test cases: ",
        ["PASSED  ]", " in ", "All tests", "cases: "],
    ),
}
_FATAL_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL, signal.SIGABRT}
_SHELL_OFFSET = 128  # a shell exits with this plus the signal that killed its command


class ShellCommand(Framework):
    name = "command"
    is_shell = True
    keys = frozenset({"junit"})
    watched = SUMMARIES
    counters = _COUNTERS
    streams = False
    remedies = MappingProxyType(
        {
            "ended without a summary of any test": "If that is as it should be, say with `expect` what it prints, or "
            "in CTest with a PASS_REGULAR_EXPRESSION.",
        }
    )

    def start(self, invocation: Invocation) -> RankCommand:
        return RankCommand(shell=" ".join([invocation.program.strip(), *map(shlex.quote, invocation.arguments)]))

    def true_status(self, seen: int | None) -> int | None:
        return _SHELL_OFFSET - seen if seen is not None and seen - _SHELL_OFFSET in _FATAL_SIGNALS else seen
