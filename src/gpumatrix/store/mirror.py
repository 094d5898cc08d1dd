"""Keeps a private copy of a checkout up to date."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gpumatrix.store.git import git, split_paths
from gpumatrix.store.paths import opened, remove
from gpumatrix.store.sources import Index, contents, files_in

_SUBMODULE_MODE = "160000"
# The entries of a git directory that belong to, or lead to, other working trees.
_OF_OTHER_FOLDERS = {"modules", "worktrees", "commondir", "gitdir", "config.worktree"}


def checkout_files(source: Path) -> list[str]:
    """What a copy holds: the files that git knows or would add, submodules' too."""
    tracked = split_paths(git(source, "ls-files", "-z", "--recurse-submodules"))
    if not tracked:
        return list(files_in([source]))
    untracked = split_paths(git(source, "ls-files", "-z", "--others", "--exclude-standard"))
    files = [str(source / name) for name in tracked + untracked if not name.endswith("/")]
    for submodule in _submodules(source):
        files += checkout_files(submodule)
    return list(dict.fromkeys(files))


def _submodules(source: Path) -> list[Path]:
    """Those that are checked out."""
    if not (source / ".gitmodules").exists():
        return []
    folders = []
    for entry in split_paths(git(source, "ls-files", "-z", "--stage")):
        details, _, name = entry.partition("\t")
        if details.startswith(_SUBMODULE_MODE) and (source / name / ".git").exists():
            folders.append(source / name)
    return folders


def mirror(source: Path, copy: Path, files: Index, before: Index) -> None:
    """Brings the copy from `before` to `files`. What a build wrote there stays, and changed files get a new mtime."""
    old, new = contents(before), contents(files)
    for path in old.keys() - new.keys():
        with suppress(FileNotFoundError, NotADirectoryError):
            remove(gone := copy / Path(path).relative_to(source))
            while (gone := gone.parent) != copy and not os.listdir(gone):  # Python would import an empty folder
                remove(gone)
    for path in checkout_files(source):
        target = copy / Path(path).relative_to(source)
        outdated = path in new and (old.get(path) != new[path] or not target.exists())
        if outdated or os.path.islink(path):
            _copy(Path(path), target)
    _mirror_git(source, copy)


def _mirror_git(source: Path, copy: Path) -> None:
    """Build scripts ask git for the commit, and update submodules. So the copy gets a repository of its own."""
    for submodule in _submodules(source):
        _mirror_git(submodule, copy / submodule.relative_to(source))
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
    """For git's objects, which never change."""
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
