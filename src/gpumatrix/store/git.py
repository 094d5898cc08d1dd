"""Runs git, on the repository that is named and no other."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from gpumatrix.errors import Unavailable
from gpumatrix.store.paths import home

# Hooks and `git bisect run` may set these, and they would turn our commands on another repository.
_REPOSITORY_VARIABLES = (
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX"),
    *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES"),
)
# Nothing runs, is written or is downloaded that we did not ask for.
_OPTIONS = ("--no-optional-locks", "-c", "core.hooksPath=/dev/null", "-c", "gc.auto=0", "-c", "maintenance.auto=false")
_NO_DOWNLOADS = {"GIT_LFS_SKIP_SMUDGE": "1"}
_SUBMODULE_MODE = "160000"


class GitFailed(Unavailable):
    """A git command failed. The message is git's own, which may quote an address with a password in it."""


def run_git(folder: Path, *arguments: str, env: Mapping[str, str] | None = None, stdin: bytes = b"") -> bytes:
    inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = ["git", *_OPTIONS, "-C", str(folder), *arguments]
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, env={**inherited, **_NO_DOWNLOADS, **(env or {})}
        )
    except OSError as error:
        raise GitFailed(f"cannot start git: {error.strerror}") from None
    if done.returncode:
        raise GitFailed(done.stderr.decode(errors="replace").strip())
    return done.stdout


def git(folder: Path, *arguments: str, env: Mapping[str, str] | None = None) -> bytes | None:
    """Returns git's output, or None where it fails, as it does without git or without a repository."""
    try:
        return run_git(folder, *arguments, env=env)
    except GitFailed:
        return None


def split_paths(output: bytes | None) -> list[str]:
    """The entries of a listing that was asked for with -z."""
    return [os.fsdecode(entry) for entry in (output or b"").split(b"\0") if entry]


def checked_out_submodules(source: Path) -> list[Path]:
    if not (source / ".gitmodules").exists():
        return []
    folders = []
    for entry in split_paths(git(source, "ls-files", "-z", "--stage")):
        details, _, name = entry.partition("\t")
        if details.startswith(_SUBMODULE_MODE) and (source / name / ".git").exists():
            folders.append(source / name)
    return folders


def repository_of(folder: Path) -> Path | None:
    """The top of the working tree that the folder belongs to.

    A folder that git ignores belongs to none. Nor does one that merely lies in a home folder which is kept in git.
    """
    if not (output := git(folder, "rev-parse", "--show-toplevel")):
        return None
    top = Path(os.fsdecode(output.removesuffix(b"\n")))
    if top == folder:
        return top
    is_apart = top == home().resolve() or git(folder, "check-ignore", "--quiet", "--no-index", ".") is not None
    return None if is_apart and not git(folder, "ls-files") else top
