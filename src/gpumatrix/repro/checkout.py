"""Restores a recorded commit and diff in the cache. The user's repository is only read."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.locks import Lock, using
from gpumatrix.paths import cache, digest
from gpumatrix.reports.terminal import Terminal
from gpumatrix.repro.consent import Consent
from gpumatrix.variables import Secrets, matching

LOCAL = "gpumatrix-checkout"  # the copy's name for the user's repository
# Hooks and `git bisect run` may set these, and they would turn our commands on the user's repository.
_REPOSITORY = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_*OBJECT_DIRECTOR*", "GIT_PREFIX")
_SETTINGS = ("-c", "core.hooksPath=/dev/null", "-c", "gc.auto=0", "-c", "maintenance.auto=false")


class GitFailed(Unavailable):
    pass


def _git(folder: Path, *arguments: str, stdin: str = "") -> str:
    env = matching(os.environ, ["*"], without=_REPOSITORY) | {"GIT_LFS_SKIP_SMUDGE": "1"}
    command = ["git", *_SETTINGS, "-C", str(folder), *arguments]
    done = subprocess.run(command, input=os.fsencode(stdin), capture_output=True, env=env)
    if done.returncode:
        raise GitFailed(Secrets(os.environ).hide(done.stderr.decode(errors="replace").strip()[-600:]))
    return os.fsdecode(done.stdout).removesuffix("\n")


def _try(folder: Path, *arguments: str) -> str | None:
    try:
        return _git(folder, *arguments)
    except GitFailed:
        return None


def repository_of(folder: Path) -> Path | None:
    top = shutil.which("git") and _try(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


@contextmanager
def restored(repository: Path, commit: str, diff: str, consent: Consent, terminal: Terminal) -> Iterator[Path]:
    """The copy stays for the next time, and so does the build tree that belongs to its path."""
    with using(cache() / "repro" / f"{commit[:12]}-{digest(repository, commit, diff)}") as entry:
        copy, ready = entry / "checkout", entry / "ready"
        with Lock(entry / "restore.lock") as lock:
            lock.wait()
            # The index holds the recorded state, so this undoes any edit that was made in a shell.
            if not (ready.exists() and _try(copy, "checkout", "--quiet", "--", ".") is not None):
                ready.unlink(missing_ok=True)
                _make(repository, copy, commit, diff, consent, terminal)
                ready.touch()
        yield copy


def _make(repository: Path, copy: Path, commit: str, diff: str, consent: Consent, terminal: Terminal) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    try:
        _git(copy.parent, "clone", "--quiet", "--no-checkout", "--origin", LOCAL, "--", str(repository), str(copy))
        remotes = _copy_remotes(repository, copy)
        if not (_has(copy, commit) or _fetch(copy, commit, "--update-shallow", "--", LOCAL, commit)):
            _fetch_from_remotes(repository, copy, commit, remotes, consent, terminal)
        _git(copy, "checkout", "--quiet", "--detach", commit)
        _complete(repository, copy, terminal)
        if diff:
            _apply(copy, diff)
    except BaseException as error:
        shutil.rmtree(copy, ignore_errors=True)
        if isinstance(error, GitFailed):
            raise Unavailable(f"git cannot restore {commit[:12]}: {error}; check it out and use --here") from None
        raise


def _copy_remotes(repository: Path, copy: Path) -> list[str]:
    """With them a partial clone, relative submodule addresses and LFS work in the copy as in the original."""
    remotes = [name for name in _git(repository, "remote").split() if name != LOCAL]
    for name in remotes:
        url = _git(repository, "remote", "get-url", "--", name)
        _git(copy, "remote", "add", "--", name, str(repository / url) if os.path.exists(repository / url) else url)
        for key in (f"remote.{name}.promisor", f"remote.{name}.partialCloneFilter"):
            if value := _try(repository, "config", key):
                _git(copy, "config", key, value)
    return remotes


def _has(repository: Path, commit: str) -> bool:
    """Asked in a way that keeps a partial clone from fetching it."""
    found = _try(repository, "rev-list", "--missing=allow-any", "--max-count=1", commit, "--")
    return found == commit


def _fetch(copy: Path, commit: str, *arguments: str) -> bool:
    _try(copy, "fetch", "--quiet", "--no-recurse-submodules", *arguments)
    return _has(copy, commit)


def _fetch_from_remotes(
    repository: Path, copy: Path, commit: str, remotes: list[str], consent: Consent, terminal: Terminal
) -> None:
    for remote in remotes:
        terminal.say(f"commit {commit[:12]} is not in {repository}; asking its remote {remote!r}")
        is_shallow = _git(copy, "rev-parse", "--is-shallow-repository") == "true"
        if _fetch(copy, commit, *(["--unshallow"] if is_shallow else []), "--", remote):
            return
        if _fetch(copy, commit, "--", remote, commit):
            # A forge also hands out the commits of pull requests and forks, which anyone can write.
            summary = _git(copy, "log", "-1", "--format=%an: %s", commit)
            consent.require([f"commit {commit}, which is on no branch of {remote!r} ({summary})"])
            return
    raise UsageError(
        f"commit {commit} is not in {repository}, and no remote of it gave that commit; fetch it, "
        "name the right repository with -C, or use --here to run the working tree"
    )


def _complete(original: Path, copy: Path, terminal: Terminal) -> None:
    """Adds LFS files and submodules: from the user's checkout where it has them, else from their remotes."""
    if _git(copy, "ls-files", ":(attr:filter=lfs)") and not _pull_lfs(original, copy):
        terminal.say(f"the LFS files of {original} stay pointers; install git-lfs and run `git lfs fetch`", "yellow")
    listed = _try(copy, "config", "--null", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$") or ""
    for key, _, path in (entry.partition("\n") for entry in listed.split("\0") if entry):
        if wanted := _try(copy, "rev-parse", "--verify", f"HEAD:{path}"):
            try:
                _add_submodule(original, copy, key.removesuffix(".path"), path, wanted)
                _complete(original / path, copy / path, terminal)
            except GitFailed as error:
                if (original / path / ".git").exists():
                    raise
                # The user has not fetched it either, so the project may well do without.
                terminal.say(f"submodule {path} stays empty: {error}", "yellow")


def _add_submodule(original: Path, copy: Path, section: str, path: str, commit: str) -> None:
    _git(copy, "submodule", "init", "--", path)
    if (original / path / ".git").exists() and _has(original / path, commit):
        local = ("-c", f"{section}.url={original / path}", "-c", "protocol.file.allow=always")
        _git(copy, *local, "submodule", "update", "--checkout", "--", path)
        _git(copy, "submodule", "sync", "--", path)
    else:
        _git(copy, "submodule", "update", "--checkout", "--", path)


def _pull_lfs(original: Path, copy: Path) -> bool:
    if _try(copy, "lfs", "install", "--local", "--skip-repo") is None:
        return False
    store = ("rev-parse", "--path-format=absolute", "--git-common-dir")
    if (original / ".git").exists():
        theirs, ours = (Path(_git(each, *store), "lfs/objects") for each in (original, copy))
        for name in (line.split()[0] for line in _git(copy, "lfs", "ls-files", "--long").splitlines()):
            if (theirs / (path := Path(name[:2], name[2:4], name))).exists():
                (ours / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(theirs / path, ours / path)
    return _try(copy, "lfs", "pull") is not None


def _apply(copy: Path, diff: str) -> None:
    """git refuses paths that lie outside the copy, in .git or behind a symbolic link."""
    try:
        _git(copy, "apply", "--index", "--whitespace=nowarn", stdin=diff)
    except GitFailed as error:
        raise UsageError(f"the record's diff does not apply: {error}; fetch the record again, or use --here") from None
