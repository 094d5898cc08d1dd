"""Lets a later run learn when the launches of a killed run could write into the checkout."""

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from gpumatrix.store.locks import Lock
from gpumatrix.store.paths import cache, digest, read_state

_BEAT = 0.25  # seconds between two signs of life


class _Note(TypedDict):
    started: float
    launches: list[str]
    own_files: list[str]


class KilledRun(NamedTuple):
    started: float
    ended: float  # at the latest
    launches: Sequence[str]  # as SESSION/LAUNCH
    own_files: set[str]  # the user's untracked files at its start


@contextmanager
def noted_while_alive(top: Path, launches: set[str], own_files: set[str]) -> Iterator[None]:
    """Keeps a note in the cache, whose lock shows that this run is alive, and whose time shows until when it was."""
    path, is_over = cache() / "state" / f"{_stem(top)}-{os.urandom(8).hex()}.json", threading.Event()

    def beat() -> None:
        while not is_over.wait(_BEAT):
            with suppress(OSError):
                os.utime(path)

    path.parent.mkdir(parents=True, exist_ok=True)
    with Lock(path) as lock:
        lock.wait()
        path.write_text(json.dumps(_Note(started=time.time(), launches=[*launches], own_files=[*own_files])))
        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            path.unlink(missing_ok=True)


def killed_runs(top: Path) -> Iterator[KilledRun]:
    """Yields each run whose note has outlived it, and then removes the note."""
    for path in (cache() / "state").glob(f"{_stem(top)}-*.json"):
        with suppress(OSError):
            if not path.stat().st_size:  # its run is about to lock it
                continue
            with Lock(path) as lock:
                if not lock.take():
                    continue
                if (note := read_state(path, _Note)).keys() >= _Note.__required_keys__:
                    ended = path.stat().st_mtime + 2 * _BEAT
                    yield KilledRun(note["started"], ended, note["launches"], set(note["own_files"]))
                path.unlink()


def _stem(top: Path) -> str:
    return f"running-{digest(top)}"
