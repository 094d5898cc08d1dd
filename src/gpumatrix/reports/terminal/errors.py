"""Prints errors and notes, on stderr."""

import os
import sys
from contextlib import suppress

from gpumatrix.errors import ExitCode
from gpumatrix.reports.github import inert
from gpumatrix.reports.wording import printable
from gpumatrix.results import Record
from gpumatrix.results.scrubbing.secrets import Secrets


def print_error(message: str) -> None:
    with suppress(OSError):
        print(f"gpumatrix: error: {inert(printable(Secrets(os.environ).hide(message)))}", file=sys.stderr, flush=True)


def print_note(note: str) -> None:
    print(f"gpumatrix: {inert(note)}", file=sys.stderr)


def print_errors(records: list[Record]) -> None:
    """Prints what kept these sessions from running in full, each reason once."""
    errors = [record.error for record in records] + [_left_out(record) for record in records]
    for error in dict.fromkeys(filter(None, errors)):
        print_error(error)


def _left_out(record: Record) -> str | None:
    launches = [launch for launch in record.launches if launch.left_out]
    if not launches or record.exit_code != ExitCode.ENVIRONMENT:
        return None
    first, *others = sorted(launches, key=lambda launch: bool(launch.started))  # one that could not start tells more
    if len(launches) == len(record.launches):
        return f"{record.session} left out every launch: {first.reason}"
    what = f"{first.name} and {len(others)} more" if others else first.name
    return f"{record.session} left out {what}: {first.reason} (--allow-skips accepts a launch that does not fit)"


def interactive_exit_code(ending: int | Record) -> int:
    """Returns the exit status of a shell or a debugger.

    If none opened, it prints the session's errors and returns the session's exit code.
    """
    if isinstance(ending, int):
        return ending
    print_errors([ending])
    return ending.exit_code
