"""Keeps a private copy of a checkout up to date, for `source = "copy"` and for building the project's wheels."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gpumatrix.build.inputs import Inputs
from gpumatrix.build.snapshot import clear
from gpumatrix.store import sources
from gpumatrix.store.git import checked_out_submodules, git
from gpumatrix.store.paths import digest, opened, read_state, remove, write_whole
from gpumatrix.workspace.folders import Workspace

# The entries of a git directory that belong to, or lead to, other working trees.
_OF_OTHER_FOLDERS = {"modules", "worktrees", "commondir", "gitdir", "config.worktree"}


class SourceCopy:
    """A tree's copy of the source. In a project without one, it is always current and holds nothing."""

    def __init__(self, workspace: Workspace, inputs: Inputs) -> None:
        self._workspace, self._inputs, self._source = workspace, inputs, workspace.context.project.source
        self._state, self._index = workspace.tree / "mirror.json", workspace.tree / "mirror-files.json"
        self._key = workspace.is_copy and digest(inputs.everything.digest, git(self._source, "rev-parse", "HEAD"))

    @cached_property
    def paths(self) -> dict[Path, str]:
        """The files in the copy, each with its original."""
        originals = self._inputs.everything.index if self._workspace.is_copy else {}
        return {self._workspace.source / Path(path).relative_to(self._source): path for path in originals}

    def is_current(self) -> bool:
        return not self._key or read_state(self._state).get("key") == self._key

    def update(self) -> None:
        before, files = self._copied(), self._inputs.everything.index
        old, new = sources.contents(before), sources.contents(files)
        changing = [path for path in old | new if old.get(path) != new.get(path)]
        self._state.unlink(missing_ok=True)
        # Should we be interrupted, the files that were to change count as unknown.
        write_whole(self._index, json.dumps(before | dict.fromkeys(changing, sources.UNKNOWN)))
        update_copy(self._source, self._workspace.source, files, before)
        write_whole(self._index, json.dumps(files))
        write_whole(self._state, json.dumps({"key": self._key}))

    def forget(self, lost: Collection[Path]) -> set[Path]:
        """Has these files copied again. Returns those that it will bring back."""
        folder = self._workspace.source
        in_copy = [path for path in lost if path.is_relative_to(folder)]
        if in_copy:
            self._state.unlink(missing_ok=True)
        return {
            path for path in in_copy if ".git" in path.parts or os.path.lexists(self._source / path.relative_to(folder))
        }

    def changed_since(self, moment: int) -> list[str]:
        """The originals of the copied files that were changed or removed after a moment, in nanoseconds."""
        return [
            original
            for path, original in self.paths.items()
            if not os.path.lexists(path) or os.lstat(path).st_mtime_ns > moment
        ]

    def copy_again(self, originals: Collection[str]) -> None:
        wanted = set(originals)
        if paths := [path for path, original in self.paths.items() if original in wanted]:
            self._state.unlink(missing_ok=True)
            for path in filter(os.path.lexists, paths):
                remove(path)
            self.update()

    def start_over(self) -> None:
        """Removes all that builds and steps have made or changed in the copy."""
        if self._workspace.is_copy:
            self._state.unlink(missing_ok=True)
            clear(self._workspace.source, self._workspace.mount_points)
            self.update()

    def touch(self) -> None:
        """Makes every copied file newer than all that was built from it."""
        for path in self.paths:
            with suppress(FileNotFoundError):
                os.utime(path, follow_symlinks=False)

    def _copied(self) -> sources.Index:
        files = sources.read_index(self._index)
        inside = os.path.join(self._source, "")
        return {path: file for path, file in files.items() if path.startswith(inside) and "/../" not in path}


def update_copy(source: Path, copy: Path, files: sources.Index, before: sources.Index) -> None:
    """Brings the copy from `before` to `files`. What a build wrote there stays, and changed files get a new mtime."""
    old, new = sources.contents(before), sources.contents(files)
    for path in old.keys() - new.keys():
        with suppress(FileNotFoundError, NotADirectoryError):
            remove(gone := copy / Path(path).relative_to(source))
            while (gone := gone.parent) != copy and not os.listdir(gone):  # Python would import an empty folder
                remove(gone)
    for path in sources.checkout_files(source):
        target = copy / Path(path).relative_to(source)
        outdated = path in new and (old.get(path) != new[path] or not target.exists())
        if outdated or os.path.islink(path):
            _copy(Path(path), target)
    _copy_git(source, copy)


def _copy_git(source: Path, copy: Path) -> None:
    """Gives the copy a repository of its own, since build scripts ask git for the commit and update submodules."""
    for submodule in checked_out_submodules(source):
        _copy_git(submodule, copy / submodule.relative_to(source))
    if (copy / ".git").is_file():  # it would lead to the user's repository
        (copy / ".git").unlink()
    folders = git(source, "rev-parse", "--git-common-dir", "--git-dir") if os.path.lexists(source / ".git") else None
    if not folders:
        return
    # A worktree has its own HEAD and index, which go over those of the clone.
    for folder in dict.fromkeys(os.fsdecode(folders).splitlines()):
        _copy_repository(source / folder, copy / ".git")
    config = ("config", "--file", str(copy / ".git/config"))
    git(copy.parent, *config, "core.bare", "false")
    git(copy.parent, *config, "--unset-all", "core.worktree")


def _copy_repository(repository: Path, copy: Path) -> None:
    for folder, folders, names in os.walk(repository):
        relative = Path(folder).relative_to(repository)
        if not relative.parts:
            folders[:] = set(folders) - _OF_OTHER_FOLDERS
            names = list(set(names) - _OF_OTHER_FOLDERS)
        (copy / relative).mkdir(parents=True, exist_ok=True)
        transfer = _share if "objects" in relative.parts else _copy
        for name in names:
            transfer(Path(folder, name), copy / relative / name)


def _share(path: Path, target: Path) -> None:
    """Links one of git's objects, which never change."""
    if target.exists():
        return
    try:
        target.hardlink_to(path)
    except OSError:
        _copy(path, target)


def _copy(path: Path, target: Path) -> None:
    if path.is_symlink() and target.is_symlink() and path.readlink() == target.readlink():
        return
    with opened(next(folder for folder in target.parents if os.path.exists(folder))):
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir() and not target.is_symlink():
            remove(target)
        partial = target.with_name(".gpumatrix-partial")
        partial.unlink(missing_ok=True)
        shutil.copy(path, partial, follow_symlinks=False)
        partial.replace(target)
