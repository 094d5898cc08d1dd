"""Collects the reports that the processes of one rank write to files."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Iterator, Mapping, NamedTuple

MOST_BYTES = 1 << 24  # that are read of one file at a time, and that are kept for the log


class Written(NamedTuple):
    """Whole lines that one process has added to its file."""

    file: str
    text: bytes


class ReportFiles:
    def __init__(self, folder: str, copies: Mapping[str, str], are_likely: bool) -> None:
        """The files in `folder` are named VARIABLE.PID. `copies` has the user's own `log_path`, by variable."""
        self._folder, self._copies = folder, copies
        self.are_likely = are_likely  # the job is known to have a sanitizer
        self._read: dict[str, int] = {}  # bytes, by file
        self._texts: dict[str, bytes] = {}

    def news(self, sizes: Mapping[str, int] | None = None) -> Iterator[Written]:
        """What was added until the files had these sizes, or else until now."""
        for name, size in (self._sizes() if sizes is None else sizes).items():
            if size < self._read.get(name, 0):  # another program of that process has begun it anew
                self._read[name] = 0
            if size > (start := self._read.get(name, 0)):
                with suppress(OSError), open(f"{self._folder}/{name}", "rb") as file:
                    text = os.pread(file.fileno(), min(MOST_BYTES, size - start), start)
                    text = text[: text.rfind(b"\n") + 1]
                    self._keep(name, text)
                    yield Written(name, text)

    def text(self) -> bytes:
        """What has been read so far, one process after the other."""
        return b"".join(self._texts.values())

    def copy_for_user(self) -> None:
        for name, text in self._texts.items():
            variable, _, process = name.partition(".")
            # Sanitizers that are built into one program share their file.
            if path := self._copies.get(variable) or next(iter(self._copies.values()), None):
                with suppress(OSError):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    with open(f"{path}.{process}", "ab") as file:
                        file.write(text)

    def _sizes(self) -> dict[str, int]:
        """The files of the rank's own process are links to its terminal."""
        with suppress(OSError), os.scandir(self._folder) as entries:
            return {entry.name: entry.stat().st_size for entry in entries if not entry.is_symlink()}
        return {}

    def _keep(self, name: str, text: bytes) -> None:
        if sum(self._read.values()) < MOST_BYTES:
            self._texts[name] = self._texts.get(name, b"") + text
        self._read[name] = self._read.get(name, 0) + len(text)
