"""All lines of a job in their order of arrival, as one who reads mpirun's output would get them.

A log leaves out the middle of a flood, and knows nothing of the other ranks' lines.
"""

from __future__ import annotations

import re
from typing import Callable, NamedTuple, Sequence

FILE = ".transcript"  # in the attempt's folder
LARGEST = 256 << 20  # bytes
_LAUNCHER, _CUT_OFF = -1, -2  # in place of a rank
_WINDOW = 1 << 16  # characters of earlier output in which a match may start


class Passage(NamedTuple):
    rank: int | None  # None: the launcher
    text: str


class TranscriptWriter:
    def __init__(self, path: str) -> None:
        self._file = open(path, "wb")  # noqa: SIM115

    def feed(self, rank: int | None, data: bytes) -> None:
        if self._file.closed:
            return
        if self._file.tell() + len(data) > LARGEST:
            self._file.write(b"%d 0\n" % _CUT_OFF)
            self.close()
            return
        self._file.write(b"%d %d\n%s" % (_LAUNCHER if rank is None else rank, len(data), data))

    def close(self) -> None:
        self._file.close()


def read_transcript(path: str) -> tuple[list[Passage], bool]:
    """The passages, and whether they are all."""
    passages: list[Passage] = []
    with open(path, "rb") as file:
        while heading := file.readline():
            rank, length = map(int, heading.split())
            if rank == _CUT_OFF:
                return passages, False
            text = file.read(length).decode(errors="backslashreplace")
            passages.append(Passage(None if rank == _LAUNCHER else rank, text))
    return passages, True


class MatchWatch:
    """Calls `on_match` once, as soon as one of the patterns matches the output so far."""

    def __init__(self, patterns: Sequence[str], on_match: Callable[[], None]) -> None:
        self._patterns = [re.compile(each, re.DOTALL) for each in patterns]
        self._on_match = on_match
        self._recent = ""
        self._start = 0  # 1 once the output's start is gone, so that \A matches nowhere

    def feed(self, data: bytes) -> None:
        if not self._patterns:
            return
        self._recent += data.decode(errors="backslashreplace")
        if any(pattern.search(self._recent, self._start) for pattern in self._patterns):
            self._patterns = []
            self._on_match()
        if len(self._recent) > _WINDOW:
            self._recent, self._start = self._recent[-_WINDOW:], 1
