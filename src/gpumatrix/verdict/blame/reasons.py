"""Tells the reason that a failure gives from the rest of the output, which may be about errors that were handled."""

import re
import signal

from gpumatrix.results import Failure
from gpumatrix.supervisor.launchers import LAUNCHERS

# What follows an error's own line: from torch, a launcher, an `assert(0)` or a shell.
_AFTERWORD = re.compile(
    r"CUDA kernel errors might be|For debugging consider passing|Compile with `TORCH_USE_CUDA_DSA`|Search for `cuda"
    r"|Exception raised from |destroy_process_group\(\) was not called"
    r"|Assertion `(0|false)' failed|Aborted( \(core dumped\))?$"
)
_AFTERWORDS = [_AFTERWORD, *(re.compile(launcher.watched["abort"][0]) for launcher in LAUNCHERS.values())]
_FAILED_CHILD = "CalledProcessError: Command"
# These name what was expected or run, and not what has happened.
_QUOTATION = re.compile(rf"^(AssertionError: )?assert |^\s*\+ +(where|and) |DID NOT RAISE| not raised|{_FAILED_CHILD}")
_CAUSE = re.compile(r"^(?:E +)?(\w[\w.]*: .*)\n(?:.*\n){1,8}?The above exception was the direct cause", re.MULTILINE)


def reason_of(failure: Failure) -> list[str]:
    """Returns the lines of its message and of its causes. A process that has ended itself adds its last line.

    The rest of a traceback is no reason, since it quotes source code, and the errors that were handled on the way.
    """
    lines = [line for line in failure.message.splitlines() if not _QUOTATION.search(line)]
    lines += _CAUSE.findall(failure.details)
    if failure.cause == "exit" or failure.exit_status == -signal.SIGABRT or _FAILED_CHILD in failure.message:
        printed = filter(str.strip, failure.log_tail.splitlines())
        lines += [line for line in printed if not any(each.search(line) for each in _AFTERWORDS)][-1:]
    return lines
