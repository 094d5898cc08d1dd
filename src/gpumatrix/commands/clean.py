"""`clean`: shows what the caches hold, and prunes them. It touches nothing that a run is using."""

import os
import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from docker.errors import APIError, NotFound

from docker import APIClient
from gpumatrix.errors import Unavailable
from gpumatrix.locks import entry_lock
from gpumatrix.paths import cache
from gpumatrix.runtime.docker import JOB_LABEL, LABEL
from gpumatrix.runtime.docker_client import connect, docker_errors

KINDS = ("trees", "toolchains", "packages", "compiled", "projects", "repro", "scratch", "venvs")


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    used: float
    remove: Callable[[], bool]  # False: it is in use


def main(arguments: Namespace) -> int:
    try:
        api = connect()
    except Unavailable:
        api = None
    with docker_errors("clean up"):
        if api:
            _remove_containers(api, arguments.job)
        if arguments.job is not None:
            return 0
        images = list(_images(api)) if api else []
    entries = sorted([*_folders(), *images], key=lambda entry: entry.used)
    left = total = sum(entry.size for entry in entries)
    print(f"cache: {cache()}")
    for entry in entries:
        too_old = arguments.older_than is not None and time.time() - entry.used >= arguments.older_than
        too_large = arguments.max_size is not None and left > arguments.max_size
        state = ("removed" if entry.remove() else "in use") if arguments.all or too_old or too_large else ""
        left -= entry.size if state == "removed" else 0
        print(f"  {_size(entry.size):>9}  {_age(entry.used):>12}  {entry.name}  {state}".rstrip())
    hint = f"{_size(total - left)} freed" if left < total else "prune with --older-than, --max-size or --all"
    print(f"  {_size(left):>9}  in all; {hint}")
    return 0


def _remove_containers(api: APIClient, job: str | None) -> None:
    """Without a job, only those that never started or have stopped: a running one removes itself."""
    for container in api.containers(all=True, filters={"label": LABEL}):
        left_over = container["State"] not in ("running", "paused") and time.time() - container["Created"] > 60
        if container["Labels"].get(JOB_LABEL) == job if job else left_over:
            with suppress(APIError):
                api.remove_container(container["Id"], force=True, v=True)
                print(f"removed container {container['Id'][:12]}")


def _folders() -> Iterator[Entry]:
    counted: set[int] = set()  # toolchains are hard links to their packages
    for kind in KINDS:
        # Only what has our lock beside it, should the cache have been pointed at a folder with other things.
        for lock in sorted(cache().glob(f"{kind}/*.lock")):
            if (folder := lock.with_suffix("")).is_dir():
                size = _disk_use(folder, counted)
                yield Entry(f"{kind}/{folder.name}", size, lock.stat().st_mtime, partial(_remove_folder, folder))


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
        # Its stamps go first: half a folder must never be taken for a finished one.
        for path in folder.iterdir():
            if not path.is_dir():
                path.unlink()
        shutil.rmtree(folder)
    return True


def _images(api: APIClient) -> Iterator[Entry]:
    counted: set[str] = set()  # images share layers
    for stamp in sorted(cache().glob("images/gpumatrix-*"), reverse=True):
        try:
            layers = api.history(stamp.read_text())
        except NotFound:
            stamp.unlink()
            continue
        size = sum(layer["Size"] for layer in layers if layer["Id"] not in counted)
        counted |= {layer["Id"] for layer in layers} - {"<missing>"}
        yield Entry(f"image {stamp.read_text()}", size, stamp.stat().st_mtime, partial(_remove_image, api, stamp))


def _remove_image(api: APIClient, stamp: Path) -> bool:
    try:
        api.remove_image(stamp.read_text())
    except APIError:
        return False
    stamp.unlink()
    return True


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _age(used: float) -> str:
    hours = (time.time() - used) / 3600
    return (
        f"{hours / 24:.0f} days ago"
        if hours >= 48
        else f"{hours:.0f} h ago"
        if hours >= 1
        else f"{hours * 60:.0f} min ago"
    )
