"""Says whether anything but another rank could end a rank's wait: a timer, a signal, or code that MPI polls."""

from __future__ import annotations

import re
import signal

from .. import elf, processes
from ..frameworks.python import PYTHON_SIGNAL
from ..launchers.base import Launcher
from ..launchers.libraries import loaded_files
from ..output.own_code import own_path
from ..protocol import Job

# Every framework and MPI catches some of these. They come of a fault, or of a wish to end the process.
_ENDING = {
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS),
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE),
}
_OF_LIBC = {32, 33}
_SETS_A_HANDLER = re.compile(rb"(sigaction|signal|sigset)\0")
_POLLED_REQUESTS = b"MPIX_Grequest_"  # MPICH asks a function of the program whether they have completed


def could_be_woken(pid: int, job: Job, launcher: Launcher) -> bool:
    """Nothing shows an alarm or an interval timer from outside, so the handler that it would need is enough."""
    own_files = [path for path in loaded_files(pid) if own_path(job, path)]
    imports = b"".join(map(elf.dynamic_names, own_files))
    if processes.read(pid, "timers") or _POLLED_REQUESTS in imports:
        return True
    # A handler that is written in Python, as pytest-timeout's is, runs only once the call has returned.
    if (processes.program(pid) or "").startswith("python") and not _SETS_A_HANDLER.search(imports):
        return False
    return bool(caught_signals(pid) - {*_ENDING, *_OF_LIBC, PYTHON_SIGNAL, *launcher.own_signals})


def caught_signals(pid: int) -> set[int]:
    found = re.search(r"^SigCgt:\s*(\w+)", processes.read(pid, "status"), re.MULTILINE)
    mask = int(found[1], 16) if found else 0
    return {number for number in range(1, signal.NSIG) if mask >> (number - 1) & 1}
