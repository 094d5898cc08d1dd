"""Has pytest's `capfd` capture into named files, so that a crash loses nothing of what it holds.

Each file is removed when its capture ends. The supervisor adds those that are left to the rank's log.
"""

from __future__ import annotations

import io
import os
import tempfile
from contextlib import suppress
from typing import Any

from _pytest import capture


def keep_in(prefix: str) -> None:
    folder, start = os.path.split(prefix)

    class NamedFile(io.FileIO):
        def __init__(self, **_: Any) -> None:
            descriptor, self._path = tempfile.mkstemp(prefix=start, dir=folder)
            self._owner = os.getpid()
            super().__init__(descriptor, "r+b")

        def close(self) -> None:
            if not self.closed and os.getpid() == self._owner:
                with suppress(OSError):
                    os.unlink(self._path)
            super().close()

    capture.TemporaryFile = NamedFile  # type: ignore[attr-defined, assignment]
