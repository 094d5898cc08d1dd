"""Lets a process of a launch tell the supervisor of itself. inner/ reads the messages.

Each message has a connection of its own, since a program may close or count its descriptors.
"""

from __future__ import annotations

import os
import sys
import time

# Bound before a test can put mocks in their place.
from marshal import dumps, loads
from os import close, dup2, getpid, getppid, read, readlink, stat, write
from os import open as open_descriptor
from time import clock_gettime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

FOLDER = os.environ.get("GPUMATRIX_INNER", "")
HERE = os.path.dirname(__file__)
LONGEST_TEXT = 8000
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_PF_EXITING = 4  # among the flags in /proc/PID/stat
_HIGH_DESCRIPTOR = 900  # a program that closes all of its own will not get this one again
variable = os.environ.get
stand_in: tuple[int, int] | None = (
    None  # in a warm process: its own pid, and that of the process that its parent started
)
before_failure: list[Callable[[], None]] = []
before_end: list[Callable[[], None]] = []
after_task: list[Callable[[], None]] = []
after_test: list[Callable[[], None]] = []


def now() -> float:
    return clock_gettime(time.CLOCK_REALTIME)


def tell(what: str, **details: Any) -> None:
    _send({"what": what, **details})


def ask(what: str, **details: Any) -> dict[str, Any]:
    return _send({"what": what, "wants_answer": True, **details})


def _send(message: dict[str, Any]) -> dict[str, Any]:
    answer = b""
    try:
        import _socket

        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(None)
            connection.connect(f"{FOLDER}/socket")
            message = {"pid": getpid(), "clock": now(), "rank": variable("GPUMATRIX_RANK"), **message}
            connection.sendall(dumps(message, 2), _socket.MSG_NOSIGNAL)
            connection.shutdown(_socket.SHUT_WR)
            while "wants_answer" in message and (more := connection.recv(1 << 16)):
                answer += more
        finally:
            connection.close()
    except (OSError, ImportError, ValueError):  # the launch is over, this Python is, or a detail is a mock
        return {}
    return dict(loads(answer)) if answer else {}


def parent() -> int:
    return (stand_in and stand_in[0] == getpid() and parent_of(stand_in[1])) or getppid()


def parent_of(pid: int) -> int:
    """The parent's pid, or 0 once the process is gone."""
    fields = _status_of(pid)
    return int(fields[1]) if fields else 0


def has_crashed(pid: int) -> bool:
    """Whether it has begun to write the trace of a crash."""
    try:
        return stat(f"{FOLDER}/crash-{pid}").st_size > 0
    except OSError:
        return False


def is_ending(pid: int) -> bool:
    """A process closes its pipes a moment before it can be waited for."""
    fields = _status_of(pid)
    return not fields or bool(int(fields[6]) & _PF_EXITING)


def _status_of(pid: int) -> list[bytes]:
    try:
        file = open_descriptor(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return read(file, 4096).rpartition(b")")[2].split()
        finally:
            close(file)
    except OSError:
        return []


def register(is_rank: bool) -> None:
    """Makes this process known, with a file for the trace of its crash. A rank also gets a log of its own."""
    import faulthandler

    take_own_host_id()
    if is_rank:
        take_terminal(ask("started", parent=parent(), outputs=outputs()))
    else:
        tell("started", parent=parent())
    is_asked_for = "PYTHONFAULTHANDLER" in os.environ or "faulthandler" in sys._xoptions or sys.flags.dev_mode
    if is_asked_for and not is_rank:
        return
    try:
        import fcntl

        file = open_descriptor(f"{FOLDER}/crash-{getpid()}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            faulthandler.enable(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR))
        finally:
            close(file)
    except OSError:
        return


def note_waker(kind: str, value: float) -> None:
    """Notes a thread or an alarm, which could end a wait. hangs/stuck.py reads these lines."""
    try:
        file = open_descriptor(f"{FOLDER}/wakers", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        write(file, f"{kind} {value}\n".encode())
        close(file)
    except OSError:
        return


def take_own_host_id() -> None:
    """Where ranks share a GPU, NCCL must take each for a host of its own."""
    if variable("NCCL_HOSTID", "").startswith("gpumatrix-"):
        os.environ["NCCL_HOSTID"] = f"gpumatrix-{os.uname().nodename}-{getpid()}"


def outputs() -> list[str]:
    """Where stdout and stderr lead."""
    try:
        return [readlink(f"/proc/self/fd/{fd}") for fd in (1, 2)]
    except OSError:  # one is closed
        return ["", ""]


def take_terminal(answer: dict[str, Any]) -> None:
    """Sends to the process's own terminal what would have gone to that of its launch's rank."""
    if answer.get("descriptors"):
        terminal = open_descriptor(answer["terminal"], os.O_WRONLY | os.O_NOCTTY)
        for fd in answer["descriptors"]:
            dup2(terminal, fd)
        close(terminal)


def report(error: BaseException) -> None:
    """Tells of an exception that has ended this process or one of its tasks."""
    import traceback

    for hook in before_failure:
        hook()
    frames = [(each.name, each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    message = "".join(traceback.format_exception_only(type(error), error)).strip()
    details = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    tell("raised", message=message[:LONGEST_TEXT], details=details[-LONGEST_TEXT:], frames=frames[::-1])


def report_uncaught_exceptions() -> None:
    """Only for ranks, since some libraries object to a hook that is not Python's own."""
    earlier = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, Exception):
            report(error)
        earlier(kind, error, trace)

    sys.excepthook = excepthook


def report_of_task(error: BaseException) -> None:
    """Also tells when the worker runs anything but its pool's own code again, and so is no longer missed."""
    report(error)
    pool = os.path.dirname(error.__traceback__.tb_frame.f_code.co_filename) if error.__traceback__ else HERE

    def watch(frame: FrameType, event: str, _: object) -> None:
        file = frame.f_code.co_filename
        if event == "call" and not (file.startswith((pool, HERE)) or is_standard(file)):
            sys.setprofile(None)
            tell("resumed")

    if sys.getprofile() is None:
        sys.setprofile(watch)


def is_standard(file: str) -> bool:
    return file.startswith(("<", _STANDARD_LIBRARY)) and "-packages/" not in file


def short_name(text: str) -> str:
    """A hash that needs no import."""
    return f"{int.from_bytes(os.fsencode(text), 'big') % (2**64 - 59):x}"


def end() -> None:
    for hook in before_end:
        hook()


def end_as(status: int) -> None:
    """Ends as another process has, for a parent that must see that end. A negative status is a signal."""
    if status < 0:
        import _signal as signal  # type: ignore[import-not-found]
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(getpid(), -status)
    os._exit(status)
