"""Streams output to disk. A log keeps its head and its tail, and is searched in full on the way."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections import deque
from contextlib import suppress
from typing import BinaryIO, Callable, Sequence

from ..events import LogCounter, LogMarker, RankOutput
from ..protocol import CounterPatterns, Emitter, MarkerPatterns
from ..scrubber import Scrubber

HEAD = 4 << 20
TAIL = 2 << 20  # at least; at most twice that
LONGEST_LINE = 1 << 16
OVERLAP = 1 << 12
_ANY_START = re.compile(r"^\^?\.\*\??")
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
MOST_EACH_SECOND = 1 << 20  # bytes


def _plain(data: bytes) -> str:
    return _without_colour(data).decode(errors="backslashreplace")


def _without_colour(data: bytes) -> bytes:
    return _COLOUR.sub(b"", data) if b"\x1b" in data else data


def plain_text(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return _plain(file.read())


def last_text(path: str) -> str:
    """The end of a file, or nothing if there is no such file."""
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - LONGEST_LINE))
        return _plain(file.read())
    return ""


def last_lines(text: str, count: int) -> list[str]:
    return [line[:300] for line in text[-LONGEST_LINE:].splitlines() if line.strip()][-count:]


class Log:
    def __init__(
        self,
        path: str,
        markers: MarkerPatterns,
        scrubber: Scrubber,
        on_seen: Callable[[LogMarker, str], None],
        counters: CounterPatterns | None = None,
        readers: Sequence[Callable[[bytes], None]] = (),
    ) -> None:
        """Opens the log. The `readers` get its lines as they come, without secrets and colours."""
        self.path = path
        self.counts: dict[LogCounter, int] = {}
        self._counters = counters or {}
        self._words = {name: [word.encode() for word in words] for name, (_, words) in markers.items()}
        # A leading .* finds nothing more, and makes the search of a long line quadratic.
        self._markers = {
            name: re.compile(_ANY_START.sub("", each), re.MULTILINE) for name, (each, _) in markers.items()
        }
        self._scrubber = scrubber
        self._on_seen, self._readers = on_seen, readers
        self._head = open(path, "ab", buffering=0)  # noqa: SIM115
        self._tails: deque[BinaryIO] = deque()
        self._left_out = 0
        self._unfinished = b""
        self._to_insert = b""
        self._is_in_overlong_insert = False
        self._recent = b""

    def write(self, data: bytes, last: bool = False) -> None:
        """Takes output, and passes on only whole lines, so that neither a pattern nor a secret is cut in two."""
        data = self._unfinished + data
        cut = len(data) if last else data.rfind(b"\n") + 1
        overlong = len(data) - cut > LONGEST_LINE
        new = data if overlong else data[:cut]
        if new:
            # With the lines before: a launcher breaks its sentences over lines, and may write them one by one.
            before = self._recent.partition(b"\n")[2] if len(self._recent) == OVERLAP else self._recent
            self._search(before + new)
        if overlong:
            data = self._scrubber.replace_values(data)
            cut = max(0, len(data) - OVERLAP)
        self._unfinished = data[cut:]
        self._recent = (self._recent + data[max(0, cut - OVERLAP) : cut])[-OVERLAP:]
        if cut:
            lines = self._scrubber.scrub(data[:cut])
            plain = _without_colour(lines)
            self._count(plain)
            for reader in self._readers:
                reader(plain)
            self._store(lines)

    def insert(self, data: bytes) -> None:
        """Takes the text of a second stream, so that neither cuts a line of the other in two."""
        if self._is_in_overlong_insert:
            end, newline, data = data.partition(b"\n")
            self.write(end + newline)
            self._is_in_overlong_insert = not newline
        lines, newline, self._to_insert = (self._to_insert + data).rpartition(b"\n")
        if newline:
            unfinished, self._unfinished = self._unfinished, b""
            self.write(lines + newline)
            self._unfinished = unfinished
        if len(self._to_insert) > LONGEST_LINE:  # it cannot wait for its end, so it joins the output
            self.write(self._to_insert)
            self._to_insert, self._is_in_overlong_insert = b"", True

    def add_unread(self, data: bytes) -> None:
        """Ends the log with text that its readers have got in another way."""
        self._finish_lines()
        self._readers = ()
        self.write(data)

    def last_lines(self, count: int) -> list[str]:
        return last_lines(_plain(self._scrubber.scrub(self._recent + self._unfinished[-OVERLAP:])), count)

    def text(self) -> str:
        """All that the log has kept, once it is closed."""
        return plain_text(self.path)

    def close(self) -> None:
        self._finish_lines()
        if self._left_out:
            self._head.write(b"\n[gpumatrix: %d bytes left out]\n" % self._left_out)
        for tail in self._tails:
            tail.seek(0)
            shutil.copyfileobj(tail, self._head)
        for file in (self._head, *self._tails):
            with suppress(OSError):
                file.close()

    def _finish_lines(self) -> None:
        rest, self._to_insert = self._to_insert, b""
        self.write(rest, last=True)

    def _search(self, data: bytes) -> None:
        data = _without_colour(data)
        likely = [name for name in self._markers if any(word in data for word in self._words[name] or [b""])]
        if not likely:
            return
        text = data.decode(errors="replace").replace("\r", "\n")
        for name in likely:
            if found := self._markers[name].search(text):
                del self._markers[name]
                line_start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - 200)
                line_end = text[found.end() : found.end() + 200].partition("\n")[0]
                self._on_seen(name, self._scrubber.hide(text[line_start : found.end()] + line_end)[:600])

    def _count(self, data: bytes) -> None:
        for name, (pattern, words) in self._counters.items():
            if any(word.encode() in data for word in words):
                matches = re.finditer(pattern, _plain(data), re.MULTILINE)
                found = sum(int(each.groupdict().get("count", 1)) for each in matches)
                self.counts[name] = self.counts.get(name, 0) + found

    def _store(self, data: bytes) -> None:
        if not self._tails and self._head.tell() < HEAD:
            while data:
                data = data[self._head.write(data) :]
            return
        if not self._tails or self._tails[-1].tell() >= TAIL:
            self._tails.append(self._next_tail())
        self._tails[-1].write(data)

    def _next_tail(self) -> BinaryIO:
        """Two nameless files take turns, so the tail costs no memory."""
        if len(self._tails) < 2:
            file = open(self.path + ".tail", "w+b")  # noqa: SIM115
            os.unlink(file.name)
            return file
        oldest = self._tails.popleft()
        self._left_out += oldest.tell()
        oldest.seek(0)
        oldest.truncate()
        return oldest


class LiveOutput:
    """Passes a rank's output on as it comes, but no faster than a terminal can show it."""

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
        self._emit.send(RankOutput(event="output", rank=self._rank, text=text))
