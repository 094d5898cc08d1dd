"""Restores a recorded commit and diff in the cache. The user's repository is only read."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.reports.terminal import Terminal
from gpumatrix.repro.consent import Consent
from gpumatrix.results.secrets import Secrets
from gpumatrix.store.git import GitFailed, git, run_git, split_paths
from gpumatrix.store.locks import Lock, using
from gpumatrix.store.paths import cache, digest, remove

LOCAL = "gpumatrix-checkout"  # the copy's name for the user's repository


def _text(output: bytes | None) -> str:
    return os.fsdecode(output or b"").removesuffix("\n")


def _complaint(error: GitFailed) -> str:
    return Secrets(os.environ).hide(str(error))[-600:]


def repository_of(folder: Path) -> Path | None:
    top = _text(git(folder, "rev-parse", "--show-toplevel"))
    return Path(top) if top else None


@contextmanager
def restored(repository: Path, commit: str, diff: str, consent: Consent, terminal: Terminal) -> Iterator[Path]:
    """The copy stays for the next time, and so does the build tree that belongs to its path."""
    with using(cache() / "repro" / f"{commit[:12]}-{digest(repository, commit, diff)}") as entry:
        copy, ready = entry / "checkout", entry / "ready"
        with Lock(entry / "restore.lock") as lock:
            lock.wait()
            # The index holds the recorded state, so this undoes any edit that was made in a shell.
            if not (ready.exists() and git(copy, "checkout", "--quiet", "--", ".") is not None):
                ready.unlink(missing_ok=True)
                _make(repository, copy, commit, diff, consent, terminal)
                ready.touch()
        yield copy


def _make(repository: Path, copy: Path, commit: str, diff: str, consent: Consent, terminal: Terminal) -> None:
    _discard(copy)
    try:
        run_git(copy.parent, "clone", "--quiet", "--no-checkout", "--origin", LOCAL, "--", str(repository), str(copy))
        remotes = _copy_remotes(repository, copy)
        if not (_has(copy, commit) or _fetch(copy, commit, "--update-shallow", "--", LOCAL, commit)):
            _fetch_from_remotes(repository, copy, commit, remotes, consent, terminal)
        run_git(copy, "checkout", "--quiet", "--detach", commit)
        _complete(repository, copy, terminal)
        if diff:
            _apply(copy, diff)
    except BaseException as error:
        _discard(copy)
        if isinstance(error, GitFailed):
            problem = f"git cannot restore {commit[:12]}: {_complaint(error)}"
            raise Unavailable(f"{problem}; check it out and use --here") from None
        raise


def _discard(copy: Path) -> None:
    with suppress(OSError):
        remove(copy)


def _copy_remotes(repository: Path, copy: Path) -> list[str]:
    """With them a partial clone, relative submodule addresses and LFS work in the copy as in the original."""
    remotes = [name for name in _text(run_git(repository, "remote")).split() if name != LOCAL]
    for name in remotes:
        url = _text(run_git(repository, "remote", "get-url", "--", name))
        run_git(copy, "remote", "add", "--", name, str(repository / url) if os.path.exists(repository / url) else url)
        for key in (f"remote.{name}.promisor", f"remote.{name}.partialCloneFilter"):
            if value := _text(git(repository, "config", key)):
                run_git(copy, "config", key, value)
    return remotes


def _has(repository: Path, commit: str) -> bool:
    """Asked in a way that keeps a partial clone from fetching it."""
    found = git(repository, "rev-list", "--missing=allow-any", "--max-count=1", commit, "--")
    return _text(found) == commit


def _fetch(copy: Path, commit: str, *arguments: str) -> bool:
    git(copy, "fetch", "--quiet", "--no-recurse-submodules", *arguments)
    return _has(copy, commit)


def _fetch_from_remotes(
    repository: Path, copy: Path, commit: str, remotes: list[str], consent: Consent, terminal: Terminal
) -> None:
    for remote in remotes:
        terminal.say(f"commit {commit[:12]} is not in {repository}; asking its remote {remote!r}")
        is_shallow = _text(run_git(copy, "rev-parse", "--is-shallow-repository")) == "true"
        if _fetch(copy, commit, *(["--unshallow"] if is_shallow else []), "--", remote):
            return
        if _fetch(copy, commit, "--", remote, commit):
            # A forge also hands out the commits of pull requests and forks, which anyone can write.
            summary = _text(run_git(copy, "log", "-1", "--format=%an: %s", commit))
            consent.require([f"commit {commit}, which is on no branch of {remote!r} ({summary})"])
            return
    raise UsageError(
        f"commit {commit} is not in {repository}, and no remote of it gave that commit; fetch it, "
        "name the right repository with -C, or use --here to run the working tree"
    )


def _complete(original: Path, copy: Path, terminal: Terminal) -> None:
    """Adds LFS files and submodules: from the user's checkout where it has them, else from their remotes."""
    if run_git(copy, "ls-files", ":(attr:filter=lfs)") and not _pull_lfs(original, copy):
        terminal.say(f"the LFS files of {original} stay pointers; install git-lfs and run `git lfs fetch`", "yellow")
    for section, path in _submodules(copy):
        commit = _text(git(copy, "rev-parse", "--verify", f"HEAD:{path}"))
        if not commit:
            continue
        try:
            _add_submodule(original, copy, section, path, commit)
            _complete(original / path, copy / path, terminal)
        except GitFailed as error:
            if (original / path / ".git").exists():
                raise
            # The user has not fetched it either, so the project may well do without.
            terminal.say(f"submodule {path} stays empty: {_complaint(error)}", "yellow")


def _submodules(copy: Path) -> Iterator[tuple[str, str]]:
    """Each one's section of .gitmodules, and its path."""
    listing = git(copy, "config", "--null", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    for entry in split_paths(listing):
        key, _, path = entry.partition("\n")
        yield key.removesuffix(".path"), path


def _add_submodule(original: Path, copy: Path, section: str, path: str, commit: str) -> None:
    run_git(copy, "submodule", "init", "--", path)
    if (original / path / ".git").exists() and _has(original / path, commit):
        local = ("-c", f"{section}.url={original / path}", "-c", "protocol.file.allow=always")
        run_git(copy, *local, "submodule", "update", "--checkout", "--", path)
        run_git(copy, "submodule", "sync", "--", path)
    else:
        run_git(copy, "submodule", "update", "--checkout", "--", path)


def _pull_lfs(original: Path, copy: Path) -> bool:
    if git(copy, "lfs", "install", "--local", "--skip-repo") is None:
        return False
    if (original / ".git").exists():
        _copy_lfs_objects(original, copy)
    return git(copy, "lfs", "pull") is not None


def _copy_lfs_objects(original: Path, copy: Path) -> None:
    theirs, ours = _lfs_store(original), _lfs_store(copy)
    for line in _text(run_git(copy, "lfs", "ls-files", "--long")).splitlines():
        name = line.split()[0]
        path = Path(name[:2], name[2:4], name)
        if (theirs / path).exists():
            (ours / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(theirs / path, ours / path)


def _lfs_store(repository: Path) -> Path:
    return Path(_text(run_git(repository, "rev-parse", "--path-format=absolute", "--git-common-dir")), "lfs/objects")


def _apply(copy: Path, diff: str) -> None:
    """git refuses paths that lie outside the copy, in .git or behind a symbolic link."""
    try:
        run_git(copy, "apply", "--index", "--whitespace=nowarn", stdin=os.fsencode(diff))
    except GitFailed as error:
        problem = f"the record's diff does not apply: {_complaint(error)}"
        raise UsageError(f"{problem}; fetch the record again, or use --here") from None
