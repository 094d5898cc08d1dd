"""The standard streams, of which a caller may have closed any."""

import os
import sys


def open_closed_streams() -> None:
    """Also keeps the next file that we open from getting a stream's number, and so its output."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # it gets the lowest free number
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w" if number else "r", errors="backslashreplace"))  # noqa: SIM115
