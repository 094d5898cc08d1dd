"""A small event loop over pipes, terminals and sockets."""

from __future__ import annotations

import os
import select
import socket
from typing import Callable

from .protocol import Lines

Reader = Callable[[bytes], None]  # gets b"" at the end


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], bool]] = {}  # each says whether it found something
        self._first: set[int] = set()

    def read(self, fd: int, reader: Reader, is_first: bool = False) -> None:
        """With `is_first`, what has come on `fd` is handled before what has come on others."""

        def handle() -> bool:
            # A terminal gives 4 kB at a time. Gather more, but not so much that a flood starves the rest.
            chunks: list[bytes] = []
            ended = False
            while not ended and sum(map(len, chunks)) < 1 << 18:
                try:
                    chunks.append(os.read(fd, 1 << 16))
                except BlockingIOError:
                    break
                except OSError:
                    chunks.append(b"")
                ended = not chunks[-1]
            if ended:
                self._poll.unregister(fd)
                del self._handlers[fd]
                self._first.discard(fd)
                os.close(fd)
            if data := b"".join(chunks):
                reader(data)
            if ended:
                reader(b"")
            return bool(chunks)

        self._add(fd, handle)
        if is_first:
            self._first.add(fd)

    def listen(self, server: socket.socket, on_connection: Callable[[], Reader]) -> None:
        self.accept(server, lambda connection: self.read(connection.detach(), on_connection()))

    def accept(self, server: socket.socket, take: Callable[[socket.socket], None]) -> None:
        def handle() -> bool:
            try:
                connection, _ = server.accept()
            except BlockingIOError:
                return False
            take(connection)
            return True

        server.listen(4096)
        self._add(server.fileno(), handle)

    def run_once(self, seconds: float) -> bool:
        """Waits for input and handles it; says whether there was any."""
        ready = [fd for fd, _ in self._poll.poll(max(0, seconds) * 1000)]
        if self._first:
            ready.sort(key=lambda fd: fd not in self._first)
        return any([self._handlers[fd]() for fd in ready if fd in self._handlers])  # noqa: C419

    def drain(self, rounds: int) -> None:
        while rounds and self.run_once(0):
            rounds -= 1

    def _add(self, fd: int, handler: Callable[[], bool]) -> None:
        os.set_blocking(fd, False)
        self._handlers[fd] = handler
        self._poll.register(fd, select.POLLIN)


def server_at(path: str) -> socket.socket:
    server = socket.socket(socket.AF_UNIX)
    server.bind(path)
    return server


def by_line(on_line: Callable[[bytes], None], on_end: Callable[[], None] = lambda: None) -> Reader:
    lines = Lines(limit=1 << 18)

    def reader(data: bytes) -> None:
        for line in lines.feed(data):
            on_line(line)
        if not data:
            on_end()

    return reader
