"""Undoes what launches have done to a build tree, by comparing it with a listing from before they started."""

import json
import os
import stat
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from gpumatrix.store.paths import open_up, opened, read_state, remove, write_whole
from gpumatrix.workspace.folders import Workspace

# By path relative to the tree. A folder's ends with a slash, and has its mode. A file's has a hash of its status.
Listing = dict[str, int]
# CTest makes these whenever it lists tests. To remove them, one run would have to wait for another.
_OF_CTEST = ("/Testing/", "/Testing/Temporary/", "/Testing/Temporary/LastTest.log")


class Snapshot:
    """A stored listing of {build}, {prepared}, the source's copy and the Python packages."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._tree = workspace, workspace.tree
        self._file = workspace.tree / "snapshot.json"
        self._suspended = workspace.tree / "snapshot.suspended"  # no launch has run since the tree was restored
        self._written = workspace.tree / "snapshot.written"  # launches are known to write into this tree
        self._is_restored = False  # by this run

    def is_intact(self) -> bool:
        """Says whether this run may join those that are using the tree, without restoring it first."""
        if self.is_suspended:
            return False
        if self._is_restored:
            return True
        if self._written.exists() or (stored := self._stored()) is None:  # another run's may do so at any moment
            return False
        try:
            now = _list(self._tree, self._roots(), may_open=False)
        except OSError:  # another run's launches are at work in it, or have closed a folder
            return False
        return now == stored or not self._differences(stored, now)

    def restore(self) -> set[str] | None:
        """Removes what is new or changed. Returns the paths to make again; None if that is everything."""
        self._is_restored = True
        if self.is_suspended:
            return set()
        stored, now = self._stored(), self.listing()
        changed = self._differences(stored or {}, now)
        if stored is not None and changed:
            self._written.touch()
        for name in sorted(changed & now.keys(), reverse=True):  # the inner ones first
            if stored and name in stored and name.endswith("/"):
                os.chmod(self._tree / name, stored[name])
                changed.remove(name)
            else:
                with suppress(FileNotFoundError):
                    remove(self._tree / name)
        return None if stored is None else changed & stored.keys()

    def suspend(self) -> None:
        """Lets whatever is written until the next `take` belong to the tree."""
        self._suspended.touch()

    @property
    def is_suspended(self) -> bool:
        return self._suspended.exists()

    def take(self) -> Listing:
        listing = self.listing()
        write_whole(self._file, json.dumps({"files": listing}))
        self._suspended.unlink(missing_ok=True)
        return listing

    def listing(self) -> Listing:
        """Lists the tree, which nobody else may be using: folders that a test has closed are opened meanwhile."""
        return _list(self._tree, self._roots(), may_open=True)

    def _stored(self) -> Listing | None:
        return read_state(self._file, dict[str, Listing]).get("files")

    def _roots(self) -> list[Path]:
        workspace = self._workspace
        prepared = [workspace.prepared] if workspace.shares_prepared else sorted(workspace.prepared.iterdir())
        roots = [workspace.build, workspace.python, *prepared, *([workspace.source] if workspace.is_copy else [])]
        return [root for root in roots if root.is_dir()]

    def _differences(self, stored: Listing, now: Listing) -> set[str]:
        mounts = _with_parents(self._workspace.mount_points)
        differing = {name for name, _ in stored.items() ^ now.items()}
        return {name for name in differing if not name.endswith(_OF_CTEST) and self._tree / name not in mounts}


def _list(tree: Path, roots: Iterable[Path], may_open: bool) -> Listing:
    listing: Listing = {}
    pending = []
    for root in roots:
        if may_open:
            open_up(root)
        pending.append(f"{root.relative_to(tree)}/")
    with ExitStack() as opened_folders:
        while pending:
            for name, status in _statuses(tree, pending.pop()):
                if not stat.S_ISDIR(status.st_mode):
                    changed = status.st_ctime_ns if status.st_nlink == 1 else 0  # a link from elsewhere changes it too
                    listing[name] = hash((status.st_mode, status.st_size, status.st_mtime_ns, changed))
                elif not name.endswith("/.git/objects"):
                    listing[f"{name}/"] = stat.S_IMODE(status.st_mode)
                    pending.append(f"{name}/")
                    if may_open and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                        opened_folders.enter_context(opened(tree / name))
    return listing


def _statuses(tree: Path, folder: str) -> list[tuple[str, os.stat_result]]:
    descriptor = os.open(f"{tree}/{folder}", os.O_RDONLY | os.O_DIRECTORY)  # it spares the kernel each file's path
    try:
        with os.scandir(descriptor) as entries:
            return [(folder + entry.name, entry.stat(follow_symlinks=False)) for entry in entries]
    finally:
        os.close(descriptor)


def _with_parents(paths: Iterable[Path]) -> set[Path]:
    return {each for path in paths for each in (path, *path.parents)}


def clear(folder: Path, kept: Collection[Path], kept_names: Collection[str] = ()) -> None:
    """Removes all that is in the folder, but for those paths, and for entries with those names at any depth."""
    on_the_way = _with_parents(kept)
    entered = [folder]
    for parent in entered:  # it grows
        open_up(parent)
        for path in list(parent.iterdir()):
            if path in kept or path.name in kept_names:
                continue
            if path.is_dir() and not path.is_symlink() and (kept_names or path in on_the_way):
                entered.append(path)
            else:
                remove(path)
    for path in reversed(entered[1:]):
        if path not in on_the_way and not os.listdir(path):
            path.rmdir()
