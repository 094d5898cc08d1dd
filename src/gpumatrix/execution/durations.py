"""How long each launch took when it last passed, for the scheduler."""

import json
from contextlib import suppress

from gpumatrix.store.paths import cache, read_state, write_whole

_LONGEST = 1e9  # seconds; anything else in the file is damage


class Durations:
    def __init__(self, project: str) -> None:
        self._path = cache() / "state" / f"durations-{project}.json"
        self._known = read_state(self._path)
        self._new: dict[str, float] = {}

    def get(self, key: str) -> float | None:
        seconds = self._known.get(key)
        return seconds if isinstance(seconds, int | float) and 0 <= seconds < _LONGEST else None

    def record(self, key: str, seconds: float) -> None:
        self._new[key] = seconds

    def save(self) -> None:
        if self._new:
            with suppress(OSError):  # they only make later runs quicker
                write_whole(self._path, json.dumps(read_state(self._path) | self._new))
