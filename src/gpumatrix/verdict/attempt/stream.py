"""Reads a supervisor's lines as events, and tells whether they all arrived."""

import json
import zlib
from typing import get_args, get_type_hints

from gpumatrix.supervisor.events import Event


def _name_of(kind: type) -> str:
    (name,) = get_args(get_type_hints(kind)["event"])  # the one value of its Literal
    return str(name)


# The keys that each kind of event must have.
_REQUIRED: dict[str, frozenset[str]] = {_name_of(kind): kind.__required_keys__ for kind in get_args(Event)}


def decode(line: bytes) -> Event | None:
    """Returns the line's event, or None if it is no event that we know."""
    try:
        event: Event = json.loads(line)
        return event if _REQUIRED[event["event"]] <= event.keys() else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


class Stream:
    def __init__(self) -> None:
        self.damaged = False
        self._ended = False
        self._checksum = 0
        self._count = 0

    @property
    def whole(self) -> bool:
        """Whether the stream has ended, with the right checksum."""
        return self._ended and not self.damaged

    def read(self, line: bytes) -> Event | None:
        """Returns the line's event, or None for the last line and for a damaged one."""
        checksum_before = self._checksum
        self._checksum = zlib.crc32(line + b"\n", checksum_before)
        event = decode(line)
        if event is None or self._ended:
            self.damaged = True
            return None
        if event["event"] == "end":
            self._ended = True
            self.damaged |= event["checksum"] != checksum_before
            return None
        self._count += 1
        event["order"] = self._count
        return event
