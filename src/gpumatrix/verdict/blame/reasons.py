"""Tells the reason that a failure gives from the rest of the output, which may be about errors that were handled."""

import re
import signal

from gpumatrix.results import Failure

# What torch or a shell prints after an error's own line.
_AFTERWORD = re.compile(
    r"CUDA kernel errors might be|For debugging consider passing|Compile with `TORCH_USE_CUDA_DSA`|Search for `cuda"
    r"|Exception raised from |destroy_process_group\(\) was not called|Aborted( \(core dumped\))?$"
)


def reason_of(failure: Failure) -> list[str]:
    """Returns the lines of its message. For a process that has ended itself, the last line that it printed follows.

    A traceback is no reason, since it quotes source code, and the errors that were handled on the way.
    """
    lines = failure.message.splitlines()
    has_ended_itself = failure.cause == "exit" or failure.exit_status == -signal.SIGABRT
    if not has_ended_itself:
        return lines
    printed = [line for line in failure.log_tail.splitlines() if line.strip() and not _AFTERWORD.search(line)]
    return [*lines, *printed[-1:]]
