"""What a stand-in and a server say to each other, and the files that they share."""

from __future__ import annotations

import _socket
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

MOST_DESCRIPTORS = 250  # that the kernel passes at once
TEMPORARY = "\0tmp"  # in a variable's value, this stands for the process's TMPDIR
PROCESSOR_TIME = "processor-time"  # a file with a line of seconds for each fork that has ended
LONG = "Long"  # ends the name of a kind's long plan
_INT = 4  # bytes


def connect(path: str) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def send(connection: _socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    data = marshal.dumps(message, 2)
    rights = b"".join(fd.to_bytes(_INT, sys.byteorder) for fd in descriptors)
    control = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if rights else []
    connection.sendmsg([len(data).to_bytes(_INT, sys.byteorder)], control, _socket.MSG_NOSIGNAL)
    connection.sendall(data, _socket.MSG_NOSIGNAL)


def receive(connection: _socket.socket) -> tuple[Any, list[int]]:
    """Returns a message with its descriptors. Raises EOFError once the other end is gone."""
    head, control, *_ = connection.recvmsg(_INT, _socket.CMSG_SPACE(MOST_DESCRIPTORS * _INT), _socket.MSG_WAITALL)
    descriptors = [fd for _, _, rights in control for fd in memoryview(rights).cast("i")]
    size, data = int.from_bytes(head, sys.byteorder), b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return marshal.loads(data), descriptors


def load(path: str) -> Any:
    """The content of a file that `save` has written, or None."""
    try:
        with open(path, "rb") as file:
            return marshal.loads(file.read())
    except (OSError, EOFError, ValueError, TypeError):
        return None


def save(path: str, content: Any) -> None:
    unfinished = f"{path}.{os.urandom(4).hex()}"
    with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(marshal.dumps(content, 2))
    os.replace(unfinished, path)
