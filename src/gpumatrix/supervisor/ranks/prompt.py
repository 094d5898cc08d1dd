"""The terminal of a rank that runs under a debugger for a person. Its bytes travel as events and requests."""

from __future__ import annotations

import fcntl
import os
import struct
import termios
from contextlib import suppress

from ..events import Screen
from ..loop import Loop
from ..protocol import Emitter

# They would end the other ranks while they wait for the person.
WITHOUT_WATCHDOGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


class PromptTerminal:
    def __init__(self, loop: Loop, emit: Emitter) -> None:
        self._ours, self._theirs = os.openpty()  # theirs stays open, or ours would end before the rank opens it
        self._typed = b""
        self.path = os.ttyname(self._theirs)
        loop.read(self._ours, lambda data: emit.send(Screen(event="screen", data=data.hex())))

    def type(self, data: bytes = b"") -> None:
        """What the terminal has no room for waits for the next call."""
        self._typed += data
        with suppress(BlockingIOError):
            self._typed = self._typed[os.write(self._ours, self._typed) :]

    def resize(self, columns: int, rows: int) -> None:
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
