"""Any shell command. Its tests are known only from the JUnit files that it writes, if it writes any."""

import re
import shlex
import signal

from gpumatrix.frameworks.base import Call, Exit, Framework, Start
from gpumatrix.supervisor.protocol import Watch

# How ctest, gtest, pytest and unittest sum up: all that a command without `junit` tells.
SUMMARIES: Watch = {
    "no-tests": (
        r"No tests were found!!!|\[  PASSED  \] 0 tests|no tests ran in \d|Ran 0 tests in \d"
        r"|^=* ?(\d+ (skipped|deselected|warnings?)(, )?)+ in \d",
        ["o tests ", "0 tests", " skipped", " deselected"],
    ),
    "some-tests": (
        r"\[  PASSED  \] [1-9]|\[  FAILED  \]|\d (passed|failed)(, \d+ \w+)* in \d|Ran [1-9]\d* test"
        r"|% tests passed",
        ["ED  ]", "Ran ", " passed", " failed"],
    ),
}
_TORCHRUN = re.compile(r"Root Cause.*?rank\s*: (?P<rank>\d+).*?exitcode\s*: (?P<status>-?\d+)", re.DOTALL)
_FATAL_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL, signal.SIGABRT}
_SHELL_OFFSET = 128  # a shell exits with this plus the signal that killed its command


class Command(Framework):
    name = "command"
    is_shell = True
    keys = frozenset({"junit"})
    watched = SUMMARIES
    streams = False

    def start(self, call: Call) -> Start:
        return Start(shell=" ".join([call.program.strip(), *map(shlex.quote, call.arguments)]))

    def true_exit(self, seen: Exit, log_tail: str) -> Exit:
        if worker := _TORCHRUN.search(log_tail):
            return Exit(int(worker["rank"]), int(worker["status"]))
        if seen.status is not None and seen.status - _SHELL_OFFSET in _FATAL_SIGNALS:
            return Exit(seen.rank, _SHELL_OFFSET - seen.status)
        return seen
