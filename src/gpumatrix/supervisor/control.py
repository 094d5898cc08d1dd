"""Hears what is asked of a supervisor."""

from __future__ import annotations

import json
import os
import signal
from typing import get_args

from .events import StopReason
from .loop import Loop, by_line
from .nodes.peers import Peers
from .ranks import wrapping

_STOP_REASONS: dict[bytes, StopReason] = {reason.encode(): reason for reason in get_args(StopReason)}


class Control:
    """Hears what is asked of a supervisor: the requests that agent.py lists, and the signals that cancel a job."""

    def __init__(self, loop: Loop, peers: Peers | None, prompt: wrapping.PromptTerminal | None) -> None:
        self._peers, self._prompt = peers, prompt
        self.stop_reason: StopReason | None = None
        self.has_hung_up = False  # by a signal or the end of the input, where a request only stops the job
        self.debuggers: list[str | None] = []  # the answer to a `debugger-wanted` event, once it has come
        wake_up, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # only to wake the loop
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._cancel)
        loop.read(wake_up, lambda _: None)
        loop.read(0, by_line(self._take_request, self._cancel))

    def time_out(self) -> None:
        self.stop_reason = self.stop_reason or "timeout"

    def _cancel(self, *_: object) -> None:
        self.stop_reason, self.has_hung_up = "cancelled", True

    def _take_request(self, line: bytes) -> None:
        verb, _, rest = line.partition(b" ")
        if verb == b"stop":
            self.stop_reason = _STOP_REASONS.get(rest, "cancelled")
        elif verb == b"peer" and self._peers:
            self._peers.receive(rest)
        elif verb == b"debugger":
            self.debuggers.append(json.loads(rest))
        elif verb == b"type" and self._prompt:
            self._prompt.type(bytes.fromhex(rest.decode()))
        elif verb == b"size" and self._prompt:
            self._prompt.resize(*map(int, rest.split()))
