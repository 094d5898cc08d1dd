"""Tells whether source files have changed, and keeps a private copy of them up to date."""

import glob
import hashlib
import json
import os
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.paths import cache, digest, read_state, write_whole

RESULTS_MARK = ".gpumatrix-results"
Index = dict[str, list[int | str]]  # by path: size, mtime, ctime, and a hash of the content
UNKNOWN: list[int | str] = [0, 0, 0, ""]

_NOT_SOURCE = {".git", ".nox", ".tox", "__pycache__", ".hypothesis", "node_modules"}
_MARKS_OF_OUTPUT = {"pyvenv.cfg", "CMakeCache.txt", "CACHEDIR.TAG", "conda-meta", RESULTS_MARK}
_HASHED_UP_TO = 32 << 20


def expand(root: Path, patterns: Iterable[str]) -> list[Path]:
    """Paths or globs, relative to root unless they are absolute."""
    found: list[Path] = []
    for pattern in patterns:
        literal = [pattern] if (root / pattern).exists() else []
        found += [root / each for each in literal or sorted(glob.glob(pattern, root_dir=root, recursive=True))]
    return found


def expand_inputs(root: Path, patterns: Iterable[str], where: str) -> list[Path]:
    """An input that matches nothing would never change, and so keep an old result for ever."""
    found = []
    for pattern in patterns:
        if not (paths := expand(root, [pattern])) and not Path(pattern).is_relative_to(cache()):
            raise UsageError(f"{where}: {pattern!r} matches no file under {root}; correct or remove it")
        found += paths
    return found


def files_in(paths: Iterable[Path]) -> Iterator[str]:
    """Also what git ignores, which a build may well read, but not environments, build trees and results."""
    visited = {str(cache())}
    for path in paths:
        if not path.is_dir():
            yield str(path)
        for folder, folders, files in os.walk(path, followlinks=True):
            real = os.path.realpath(folder)
            if real in visited or (folder != str(path) and _MARKS_OF_OUTPUT & {*folders, *files}):
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(set(folders) - _NOT_SOURCE)
            yield from (os.path.join(folder, name) for name in sorted(files))


def index(files: Iterable[str], before: Index) -> Index:
    """Reads only the files whose size or times differ from `before`."""
    found: Index = {}
    for path in files:
        with suppress(OSError):
            status = os.stat(path)
            state: list[int | str] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            if before.get(path, [])[:3] == state:
                found[path] = before[path]
            elif stat.S_ISREG(status.st_mode):
                found[path] = [*state, _content(path, status)]
    return found


def remembered_index(paths: list[Path]) -> Index:
    """The index of these files and folders, starting from the last one that was made of them."""
    memo = cache() / "state" / f"index-{digest(paths)}.json"
    before = read_state(memo)
    if (files := index(files_in(paths), before)) != before:
        write_whole(memo, json.dumps(files))
    return files


def _content(path: str, status: os.stat_result) -> str:
    if status.st_size > _HASHED_UP_TO:
        return f"{status.st_size}-{status.st_mtime_ns}"
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20] + ("x" if status.st_mode & 0o100 else "")


def contents(files: Index) -> dict[str, int | str]:
    return {path: state[3] for path, state in files.items()}


def git(folder: Path, *arguments: str, env: dict[str, str] | None = None) -> bytes | None:
    """Its output, or None where there is no git or no repository."""
    base = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=base | (env or {}),
        )
    except OSError:
        return None
    return None if done.returncode else done.stdout


def checkout_files(source: Path) -> list[str]:
    """What a copy holds: the files that git knows or would add, submodules' too."""
    tracked = git(source, "ls-files", "-z", "--recurse-submodules")
    if not tracked:
        return list(files_in([source]))
    untracked = git(source, "ls-files", "-z", "--others", "--exclude-standard") or b""
    names = [os.fsdecode(name) for name in (tracked + untracked).split(b"\0") if name]
    files = [str(source / name) for name in names if not name.endswith("/")]
    return list(dict.fromkeys(files + [path for module in _submodules(source) for path in checkout_files(module)]))


def _submodules(source: Path) -> list[Path]:
    """Those that are checked out."""
    entries = (
        (git(source, "ls-files", "-z", "--stage") or b"").split(b"\0") if (source / ".gitmodules").exists() else []
    )
    folders = (source / os.fsdecode(entry.partition(b"\t")[2]) for entry in entries if entry.startswith(b"160000"))
    return [folder for folder in folders if (folder / ".git").exists()]


def mirror(source: Path, copy: Path, files: Index, before: Index) -> None:
    """Brings the copy from `before` to `files`. What a build wrote there stays, and changed files get a new mtime."""
    old, new = contents(before), contents(files)
    for path in old.keys() - new.keys():
        (copy / Path(path).relative_to(source)).unlink(missing_ok=True)
    for path in checkout_files(source):
        target = copy / Path(path).relative_to(source)
        if os.path.islink(path) or (path in new and (old.get(path) != new[path] or not target.exists())):
            _copy(Path(path), target)
    _mirror_git(source, copy)


def _mirror_git(source: Path, copy: Path) -> None:
    """Build scripts ask git for the commit and for submodules."""
    for module in _submodules(source):
        _mirror_git(module, copy / module.relative_to(source))
    if (source / ".git").is_file():
        _copy(source / ".git", copy / ".git")
    for folder, _, names in os.walk(source / ".git"):
        (copy / Path(folder).relative_to(source)).mkdir(parents=True, exist_ok=True)
        for path in (Path(folder, name) for name in names):
            target = copy / path.relative_to(source)
            if "objects" not in path.relative_to(source).parts:
                _copy(path, target)
            elif not target.exists():  # objects never change, so they can be shared
                try:
                    target.hardlink_to(path)
                except OSError:
                    _copy(path, target)


def _copy(path: Path, target: Path) -> None:
    if path.is_symlink() and target.is_symlink() and path.readlink() == target.readlink():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    partial = target.with_name(".gpumatrix-partial")
    partial.unlink(missing_ok=True)
    shutil.copy(path, partial, follow_symlinks=False)
    partial.replace(target)
