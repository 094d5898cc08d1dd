"""Passes a rank's output on as it comes, but no faster than a terminal can show it."""

from __future__ import annotations

import time

from ..events import Output
from ..protocol import Emitter

MOST_EACH_SECOND = 1 << 20  # bytes


class Following:
    def __init__(self, rank: int | None, emit: Emitter) -> None:
        self._rank, self._emit = rank, emit
        self._second, self._sent = 0, 0

    def feed(self, data: bytes) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._sent = second, 0
        if self._sent > MOST_EACH_SECOND:
            return
        self._sent += len(data)
        text = data.decode(errors="backslashreplace")
        if self._sent > MOST_EACH_SECOND:
            text += "[gpumatrix: too much to show; the rest of this second's output goes only to the log]\n"
        self._emit.send(Output(event="output", rank=self._rank, text=text))
