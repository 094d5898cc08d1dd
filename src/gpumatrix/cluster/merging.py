"""Makes one stream of events out of those of a job's nodes, as if one supervisor had seen all the ranks.

Most lines pass through unread. Its own last line comes only if the stream of every node was whole.
"""

import heapq
import json
import time
import zlib
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from gpumatrix.supervisor.events import Event
from gpumatrix.supervisor.nodes import peers

_NAME_STARTS = len(b'{"event": "')
_PROGRESS = frozenset({b"rank-started", b"tests-started", b"test-started", b"test-ended"})
# What any rank has said before one of these must come first, so that the first failure does. Higher ones come later.
_ENDINGS = {b"rank-taken-down": 1, b"rank-ended": 1, b"launcher-ended": 2, b"stopping": 3}


class _Held(NamedTuple):
    lateness: int
    arrival: int
    line: bytes


class Merger:
    """Merges the nodes' lines into one stream.

    `on_ending` hears of each event that must wait for the other nodes. Lines are then held until `release`.
    """

    def __init__(
        self,
        nodes: Sequence[str],
        on_line: Callable[[bytes], None],
        on_message: Callable[[int, peers.Message], None],
        on_ending: Callable[[int, peers.Message], None],
    ) -> None:
        self._nodes, self._on_line, self._on_message, self._on_ending = nodes, on_line, on_message, on_ending
        self.last_progress = 0.0  # when a rank last started, or started or ended a test
        self._checksums = [0] * len(nodes)
        self._whole = [False] * len(nodes)
        self._checksum = 0
        self._held: list[list[_Held]] | None = None  # by node
        self._arrivals = count()
        self._has_stopped = False

    def feed(self, node: int, line: bytes) -> None:
        checksum_before = self._checksums[node]
        self._checksums[node] = zlib.crc32(b"\n", zlib.crc32(line, checksum_before))
        name = line[_NAME_STARTS : line.find(b'"', _NAME_STARTS)]
        self._whole[node] = False
        if name in _PROGRESS:
            self.last_progress = time.monotonic()
        elif name in (b"end", b"peer", b"error") or name in _ENDINGS:
            self._read(node, name, line, checksum_before)
            return
        self._take(node, line)

    def add(self, event: Event) -> None:
        """Adds an event that no single node could tell."""
        self._take(0, json.dumps(event).encode())

    def release(self) -> None:
        held, self._held = self._held or [], None
        for each in heapq.merge(*held):  # it compares only the first of each node, and so keeps their own order
            if each.lateness == _ENDINGS[b"stopping"]:
                if self._has_stopped:
                    continue
                self._has_stopped = True
            self._pass_on(each.line)

    def finish(self) -> None:
        self.release()
        if all(self._whole):
            self._on_line(json.dumps({"event": "end", "checksum": self._checksum}).encode())

    def _read(self, node: int, name: bytes, line: bytes, checksum_before: int) -> None:
        try:
            event = json.loads(line)
        except ValueError:  # its node's checksum will be wrong too
            return
        if name == b"end":
            self._whole[node] = event.get("checksum") == checksum_before
        elif name == b"peer":
            self._on_message(node, event)
        elif name == b"error":
            self._take(node, json.dumps({**event, "text": f"on node {self._nodes[node]}: {event['text']}"}).encode())
        elif len(self._nodes) == 1 or (name == b"rank-ended" and event.get("status") == 0):
            self._take(node, line)
        else:
            self._held = self._held or [[] for _ in self._nodes]
            self._take(node, line, _ENDINGS[name])
            self._on_ending(node, event)

    def _take(self, node: int, line: bytes, lateness: int = 0) -> None:
        if self._held is None:
            self._pass_on(line)
        else:
            self._held[node].append(_Held(lateness, next(self._arrivals), line))

    def _pass_on(self, line: bytes) -> None:
        self._checksum = zlib.crc32(b"\n", zlib.crc32(line, self._checksum))
        self._on_line(line)
