"""What the listeners of Python's frameworks share. Our code runs in their ranks, and sends events as they are."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

from ..hangs import stacks
from ..loop import by_line
from .base import Listening

PLUGIN_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "plugin")


def serve(to: Listening) -> dict[str, Any]:
    """Returns the settings of plugin/gpumatrix_connection.py, and those that say which tests to run."""

    def on_line(line: bytes) -> None:
        with suppress(ValueError):  # a rank may die in the middle of a line
            to.tell(json.loads(line))

    address = f"{to.scratch}/events-{to.rank}"
    to.loop.listen_at(address, lambda: by_line(on_line))
    return {
        "socket": address,
        "scratch": to.scratch,
        "supervisor": os.getpid(),
        "signal": stacks.PYTHON_SIGNAL,
        "skip": to.job["skip"],
        "part": to.job["part"],
        "lists": to.job["lists"],
    }
