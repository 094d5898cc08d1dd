"""Lets a rank write its XML to the supervisor, and brings its other output to where the user has asked for it."""

from __future__ import annotations

import os

from ...events import Note
from ...loop import Reader
from ..base import Listening


def pipe_to(reader: Reader, to: Listening) -> str:
    """The path of a named pipe. We hold it open, so the rank may open and close it as often as it likes."""
    path = f"{to.scratch}/stream-{to.rank}"
    os.mkfifo(path)
    to.loop.read(os.open(path, os.O_RDWR), reader)
    return path


def output_to(path: str | None, to: Listening) -> Reader:
    """Ranks would overwrite each other in the user's file, so it is rank 0's, and the others write to their logs."""
    if not path or path == "-" or path.startswith(("%", "/dev/")) or to.rank:
        return to.log
    path = os.path.join(to.job["cwd"], path)
    try:
        open(path, "wb").close()
    except OSError as error:
        to.tell(Note(event="note", text=f"{path} was not written: {error.strerror}"))
        return to.log

    def append(data: bytes) -> None:
        with open(path, "ab") as file:
            file.write(data)

    return append


def is_at_prompt(to: Listening) -> bool:
    """A person debugs this rank."""
    return to.job["prompt"] is not None and to.job["debugged"] == to.rank
