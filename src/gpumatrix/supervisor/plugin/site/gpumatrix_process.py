"""Lets a process of a launch tell the supervisor of itself. inner/ reads the messages.

Each message has a connection of its own, since a program may close or count its descriptors.
"""

from __future__ import annotations

import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

FOLDER = os.environ.get("GPUMATRIX_INNER", "")
HERE = os.path.dirname(__file__)
LONGEST_TEXT = 8000
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# Before a test can put fakes in their place.
_getpid, _clock_gettime = os.getpid, time.clock_gettime
before_failure: list[Callable[[], None]] = []
before_end: list[Callable[[], None]] = []
after_test: list[Callable[[], None]] = []


def now() -> float:
    return _clock_gettime(time.CLOCK_REALTIME)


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
            message.update(pid=_getpid(), clock=now(), rank=os.environ.get("GPUMATRIX_RANK"))
            connection.sendall(marshal.dumps(message, 2), _socket.MSG_NOSIGNAL)
            connection.shutdown(_socket.SHUT_WR)
            while "wants_answer" in message and (more := connection.recv(1 << 16)):
                answer += more
        finally:
            connection.close()
    except (OSError, ImportError):  # the launch is over, or this Python is
        return {}
    return dict(marshal.loads(answer)) if answer else {}


def register(is_rank: bool) -> None:
    """Makes this process known, with a file for the trace of its crash. A rank also gets a log of its own."""
    import faulthandler

    take_own_host_id()
    if is_rank:
        take_terminal(ask("started", parent=os.getppid(), outputs=outputs()))
    else:
        tell("started", parent=os.getppid())
    if faulthandler.is_enabled() and not is_rank and "PYTHONFAULTHANDLER" in os.environ:
        return
    try:
        faulthandler.enable(os.open(f"{FOLDER}/crash-{_getpid()}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    except OSError:
        return


def take_own_host_id() -> None:
    """Where ranks share a GPU, NCCL must take each for a host of its own."""
    if os.environ.get("NCCL_HOSTID", "").startswith("gpumatrix-"):
        os.environ["NCCL_HOSTID"] = f"gpumatrix-{os.uname().nodename}-{_getpid()}"


def outputs() -> list[str]:
    """Where stdout and stderr lead."""
    links = (f"/proc/self/fd/{fd}" for fd in (1, 2))
    return [os.readlink(link) if os.path.islink(link) else "" for link in links]


def take_terminal(answer: dict[str, Any]) -> None:
    """Sends to the process's own terminal what would have gone to that of its launch's rank."""
    if answer.get("descriptors"):
        terminal = os.open(answer["terminal"], os.O_WRONLY | os.O_NOCTTY)
        for fd in answer["descriptors"]:
            os.dup2(terminal, fd)
        os.close(terminal)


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


def end() -> None:
    for hook in before_end:
        hook()
