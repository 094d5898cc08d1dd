"""Keeps a private copy of a checkout up to date."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gpumatrix.store.git import git, split_paths
from gpumatrix.store.paths import opened, remove
from gpumatrix.store.sources import Index, contents, files_in

_SUBMODULE_MODE = "160000"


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
            remove(copy / Path(path).relative_to(source))
    for path in checkout_files(source):
        target = copy / Path(path).relative_to(source)
        outdated = path in new and (old.get(path) != new[path] or not target.exists())
        if outdated or os.path.islink(path):
            _copy(Path(path), target)
    _mirror_git(source, copy)


def _mirror_git(source: Path, copy: Path) -> None:
    """Build scripts ask git for the commit and for submodules."""
    for submodule in _submodules(source):
        _mirror_git(submodule, copy / submodule.relative_to(source))
    if (source / ".git").is_file():
        _copy(source / ".git", copy / ".git")
    for folder, _, names in os.walk(source / ".git"):
        relative = Path(folder).relative_to(source)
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
