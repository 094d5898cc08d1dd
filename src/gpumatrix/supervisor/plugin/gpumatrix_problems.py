"""Turns an exception into the event of a failure."""

from __future__ import annotations

import os
import re
import traceback
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpumatrix.supervisor.events import Problem

LONGEST_TEXT = 8000
_FRAME = re.compile(r'^ *File "(.*)", line (\d+)(?:, in (.*))?$', re.MULTILINE)
_NOT_OWN = ("<", f"{os.path.dirname(os.__file__)}/", f"{os.path.dirname(__file__)}/")
_IMPORT_FAILED = "Failed to import test module"


def of_message(test: str | None, message: str) -> Problem:
    return {"event": "problem", "cause": "assertion", "test": test, "message": message[:LONGEST_TEXT]}


def of_error(test: str | None, error: Any, method: str | None = None) -> Problem:
    """The event for an error, which is as sys.exc_info gives it."""
    kind, value, trace = error
    while trace and not _is_own(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    message = "".join(traceback.format_exception_only(kind, value)).strip()
    details = "".join(traceback.format_exception(kind, value, trace))
    frames = [(each.filename, str(each.lineno), each.name) for each in traceback.extract_tb(error[2])]
    if _IMPORT_FAILED in message or isinstance(value, SyntaxError):  # its own text has the place
        frames += _FRAME.findall(message)
        message = message.splitlines()[-1]
    problem = of_message(test, message)
    problem["details"] = details[-LONGEST_TEXT:]
    if place := _place(frames, method):
        problem["file"], problem["line"] = place
    return problem


def _is_own(file: str) -> bool:
    return not file.startswith(_NOT_OWN) and "/_pytest/" not in file


def _place(frames: list[tuple[str, str, str]], method: str | None) -> tuple[str, int] | None:
    """The line of the test itself, not that of a helper; or else the innermost of the user's own."""
    own = [frame for frame in frames if _is_own(frame[0])]
    in_test = [frame for frame in frames if frame[2] == method]
    for file, line, _ in [*in_test, *reversed(own), *reversed(frames)]:
        return os.path.abspath(file), int(line)
    return None
