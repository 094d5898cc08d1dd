"""`clean`: shows what the caches hold, and prunes them. It touches nothing that a run is using."""

import os
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpumatrix.errors import Unavailable
from gpumatrix.repro.checkout import save_edits
from gpumatrix.runtime import ENGINES
from gpumatrix.runtime.base import Engine, Stored
from gpumatrix.store.locks import entry_lock, is_entry
from gpumatrix.store.paths import cache, open_up, remove

CACHE_FOLDERS = (
    "trees",
    "toolchains",
    "unpacked",
    "tools",
    "packages",
    "compiled",
    "projects",
    "repro",
    "scratch",
    "venvs",
    "withheld",
)


def main(arguments: Namespace) -> int:
    engines = _answering_engines()
    for engine in engines:
        for container in engine.remove_containers(arguments.job):
            print(f"removed container {container}")
    if arguments.job is None:
        images = [image for engine in engines for image in engine.images()]
        _show_and_prune([*_folders(), *images], arguments)
    return 0


def _answering_engines() -> list[Engine]:
    engines = []
    for reach in ENGINES.values():
        with suppress(Unavailable):
            engines.append(reach())
    return engines


def _show_and_prune(entries: list[Stored], arguments: Namespace) -> None:
    left = total = sum(entry.size for entry in entries)
    print(f"cache: {cache()}")
    for entry in sorted(entries, key=lambda entry: entry.used):
        too_old = arguments.older_than is not None and time.time() - entry.used >= arguments.older_than
        too_large = arguments.max_size is not None and left > arguments.max_size
        state = ""
        if arguments.all or too_old or too_large:
            state = "removed" if entry.remove() else "in use"
        if state == "removed":
            left -= entry.size
        print(f"  {_size(entry.size):>9}  {_age(entry.used):>12}  {entry.name}  {state}".rstrip())
    hint = f"{_size(total - left)} freed" if left < total else "prune with --older-than, --max-size or --all"
    print(f"  {_size(left):>9}  in all; {hint}")


def _folders() -> Iterator[Stored]:
    counted: set[int] = set()  # toolchains are hard links to their packages
    for name in CACHE_FOLDERS:
        for lock in sorted(cache().glob(f"{name}/*.lock")):
            if is_entry(folder := lock.with_suffix("")):
                size = _disk_use(folder, counted)
                yield Stored(f"{name}/{folder.name}", size, lock.stat().st_mtime, partial(_remove_folder, folder))


def _disk_use(folder: Path, counted: set[int]) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = os.lstat(os.path.join(parent, name))
                size += 0 if status.st_ino in counted else status.st_blocks * 512
                counted.add(status.st_ino)
    return size


def _remove_folder(folder: Path) -> bool:
    with entry_lock(folder) as lock:
        if not lock.take():
            return False
        if folder.parent.name == "repro" and (patch := save_edits(folder)):
            print(f"what was changed in {folder.name} is saved as {patch}")
        # Its stamps go first: half a folder must never be taken for a finished one.
        open_up(folder)
        for path in folder.iterdir():
            if not os.path.isdir(path):
                path.unlink()
        remove(folder)
    return True


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _age(used: float) -> str:
    hours = (time.time() - used) / 3600
    if hours >= 48:
        return f"{hours / 24:.0f} days ago"
    if hours >= 1:
        return f"{hours:.0f} h ago"
    return f"{hours * 60:.0f} min ago"
