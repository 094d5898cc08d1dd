"""Passes what a person types, and the size of their window, to the terminal of a job."""

import asyncio
import os
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpumatrix.runtime.agent import JobControls


@contextmanager
def passed_to(running: JobControls) -> Iterator[None]:
    """Passes the keyboard to the job. Ctrl-C is then the debugger's, and the end of the input makes it quit."""
    loop = asyncio.get_running_loop()

    def read() -> None:
        last = b"\n"
        with suppress(RuntimeError):  # the loop is closed
            with suppress(OSError):
                while data := os.read(0, 1024):
                    loop.call_soon_threadsafe(running.type, data)
                    last = data
            loop.call_soon_threadsafe(running.type, b"quit\n" if last.endswith(b"\n") else b"\nquit\n")

    def resize() -> None:
        with suppress(OSError):  # there is no terminal
            running.resize(*os.get_terminal_size(1))

    resize()
    loop.add_signal_handler(signal.SIGWINCH, resize)
    with _raw_input():
        threading.Thread(target=read, daemon=True).start()
        yield


@contextmanager
def _raw_input() -> Iterator[None]:
    """Puts the terminal's input into raw mode. The output stays as it is, for our own lines."""
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    raw = termios.tcgetattr(0)
    raw[tty.OFLAG] = before[tty.OFLAG]
    termios.tcsetattr(0, termios.TCSANOW, raw)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal is gone
            termios.tcsetattr(0, termios.TCSANOW, before)
