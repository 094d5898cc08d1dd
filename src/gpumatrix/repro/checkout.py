"""Restores a recorded commit and diff in the cache, and saves edits to it. The user's repository is only read."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.reports.terminal import Terminal
from gpumatrix.repro.consent import Consent
from gpumatrix.results import Source
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.results.source.fingerprint import changes_in, hashes_of
from gpumatrix.results.source.provenance import LARGEST_FILE, MOST_FILES
from gpumatrix.store.git import GitFailed, git, run_git, split_paths
from gpumatrix.store.locks import Lock, using
from gpumatrix.store.paths import cache, digest, remove

LOCAL = "gpumatrix-checkout"  # the copy's name for the user's repository
_PULL_REQUEST = re.compile(r"refs/remotes/([^/]+/)?(pr|pull|merge-requests)/\d+(/head|/merge)?$")
CHECKOUT, READY = "checkout", "ready"  # in an entry of the cache; the second holds the id of the restored tree


def _text(output: bytes | None) -> str:
    return os.fsdecode(output or b"").removesuffix("\n")


def _complaint(error: GitFailed) -> str:
    return Secrets(os.environ).hide(str(error))[-600:]


class RestoredSource(NamedTuple):
    folder: Path
    missing: list[str]  # the files that differ from those of the recorded run


@contextmanager
def restored(repository: Path, source: Source, consent: Consent, terminal: Terminal) -> Iterator[RestoredSource]:
    """Restores the source in a copy. It stays for the next time, and so does the build tree of its path."""
    commit, found = str(source.commit), _omitted_files_in(repository, source)
    key = digest(repository, commit, source.diff, found)
    with using(cache() / "repro" / f"{commit[:12]}-{key}") as entry:
        copy, ready = entry / CHECKOUT, entry / READY
        with Lock(entry / "restore.lock") as lock:
            lock.wait()
            if patch := save_edits(entry):
                terminal.say(f"what was changed in the restored copy is undone, and saved as {patch}", "yellow")
            if ready.exists() and _reset(copy, commit, _recorded_tree(entry)):
                _require_a_branch(repository, copy, commit, consent)
            else:
                ready.unlink(missing_ok=True)
                _make(repository, copy, source, list(found), consent, terminal)
                ready.write_text(_text(run_git(copy, "write-tree")))
        missing = [name for name in source.omitted if name not in found]
        yield RestoredSource(copy, missing or (["further files"] if len(source.omitted) >= MOST_FILES else []))


def _omitted_files_in(repository: Path, source: Source) -> dict[str, str]:
    """Returns the hashes of the files that the record omits, and that the working tree has just as they were."""
    recorded = source.hashes or {}
    tracked, untracked = changes_in(repository) if recorded else ([], [])
    here = hashes_of(repository, [name for name in (*tracked, *untracked) if name in recorded])
    is_folder = {name for name in here if (repository / name).is_dir() and not (repository / name).is_symlink()}
    return {name: content for name, content in here.items() if content == recorded[name] and name not in is_folder}


def _reset(copy: Path, commit: str, tree: str) -> bool:
    """Puts the copy back to the recorded tree, without what earlier launches have left there."""
    commands = (
        ("update-ref", "--no-deref", "HEAD", commit),
        ("read-tree", "--reset", "-u", tree),
        ("clean", "-ffdxq"),
        ("submodule", "foreach", "--recursive", "git reset -q --hard $sha1 && git clean -ffdxq"),
    )
    return (copy / ".git").exists() and all(git(copy, *command) is not None for command in commands)


def _make(repository: Path, copy: Path, source: Source, found: list[str], consent: Consent, terminal: Terminal) -> None:
    """Clones and patches the copy. `found` are the files to take from the user's working tree."""
    commit = str(source.commit)
    _discard(copy)
    try:
        run_git(copy.parent, "clone", "--quiet", "--no-checkout", "--origin", LOCAL, "--", str(repository), str(copy))
        remotes = _copy_remotes(repository, copy)
        if not (_has(copy, commit) or _fetch(copy, commit, "--update-shallow", "--", LOCAL, commit)):
            _fetch_from_remotes(repository, copy, commit, remotes, terminal)
        _require_a_branch(repository, copy, commit, consent)
        run_git(copy, "checkout", "--quiet", "--detach", commit)
        _complete(repository, copy, terminal)
        if source.diff:
            _apply(copy, source.diff)
        for name in found:
            _take_file(repository, copy, name)
    except BaseException as error:
        _discard(copy)
        if isinstance(error, GitFailed):
            problem = f"git cannot restore {commit[:12]}: {_complaint(error)}"
            raise Unavailable(f"{problem}; check it out and use --here") from None
        raise


def _take_file(repository: Path, copy: Path, name: str) -> None:
    target = copy / name
    if not target.parent.resolve().is_relative_to(copy):
        raise UsageError(f"the record's {name!r} lies behind a link; fetch the record again, or use --here")
    if os.path.lexists(target):
        remove(target)
    if os.path.lexists(repository / name):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(repository / name, target, follow_symlinks=False)
    run_git(copy, "update-index", "--add", "--remove", "--replace", "--", name)


def _require_a_branch(repository: Path, copy: Path, commit: str, consent: Consent) -> None:
    """Asks for consent to a commit that is on no branch.

    Anyone can write the commit of a pull request or a fork, and it may have been fetched only to be read.
    """
    containing = ("for-each-ref", "--format=%(refname)", "--contains", commit)
    here = _text(git(repository, *containing, "refs/heads", "refs/remotes")) if _has(repository, commit) else ""
    fetched = _text(git(copy, *containing, "refs/remotes")).split()
    branches = [*here.split(), *(name for name in fetched if not name.startswith(f"refs/remotes/{LOCAL}/"))]
    if all(map(_PULL_REQUEST.match, branches)):
        summary = _text(run_git(copy, "log", "-1", "--format=%an: %s", commit))
        consent.require([f"commit {commit}, which is on no branch ({summary})"])


def _discard(copy: Path) -> None:
    with suppress(OSError):
        remove(copy)


def _copy_remotes(repository: Path, copy: Path) -> list[str]:
    """Gives the copy the original's remotes, which a partial clone, relative submodule addresses and LFS need."""
    remotes = [name for name in _text(run_git(repository, "remote")).split() if name != LOCAL]
    for name in remotes:
        url = _text(run_git(repository, "remote", "get-url", "--", name))
        run_git(copy, "remote", "add", "--", name, str(repository / url) if os.path.exists(repository / url) else url)
        for key in (f"remote.{name}.promisor", f"remote.{name}.partialCloneFilter"):
            if value := _text(git(repository, "config", key)):
                run_git(copy, "config", key, value)
    return remotes


def _has(repository: Path, commit: str) -> bool:
    """Looks for a commit, in a way that keeps a partial clone from fetching it."""
    found = git(repository, "rev-list", "--missing=allow-any", "--max-count=1", commit, "--")
    return _text(found) == commit


def _fetch(copy: Path, commit: str, *arguments: str) -> bool:
    git(copy, "fetch", "--quiet", "--no-recurse-submodules", *arguments)
    return _has(copy, commit)


def _fetch_from_remotes(repository: Path, copy: Path, commit: str, remotes: list[str], terminal: Terminal) -> None:
    for remote in remotes:
        terminal.say(f"commit {commit[:12]} is not in {repository}; asking its remote {remote!r}")
        is_shallow = _text(run_git(copy, "rev-parse", "--is-shallow-repository")) == "true"
        if _fetch(copy, commit, *(["--unshallow"] if is_shallow else []), "--", remote):
            return
        if _fetch(copy, commit, "--", remote, commit):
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
    """Yields each submodule's section of .gitmodules, and its path."""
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
    """Applies the record's diff. git refuses paths outside the copy, in .git or behind a symbolic link."""
    try:
        run_git(copy, "apply", "--index", "--whitespace=nowarn", stdin=os.fsencode(diff))
    except GitFailed as error:
        problem = f"the record's diff does not apply: {_complaint(error)}"
        raise UsageError(f"{problem}; fetch the record again, or use --here") from None


def _recorded_tree(entry: Path) -> str:
    """Returns the id of the restored tree. Where none was noted, the copy's index stands for it."""
    tree = (entry / READY).read_text()
    return tree or _text(run_git(entry / CHECKOUT, "write-tree"))


def save_edits(entry: Path) -> Path | None:
    """Saves what someone has changed in a restored copy, as a patch that `clean` never removes."""
    if not (entry / READY).exists() or not (entry / CHECKOUT / ".git").exists():
        return None
    if not (patch := _patch_of_edits(entry / CHECKOUT, _recorded_tree(entry), "")):
        return None
    folder = cache() / "edits"
    folder.mkdir(exist_ok=True)
    name = f"{entry.name[:12]}-{digest(patch.hex())[:6]}.patch"
    path = next(folder.glob(f"*-{name}"), folder / f"{time.strftime('%Y-%m-%d')}-{name}")
    path.write_bytes(patch)
    return path


def _patch_of_edits(folder: Path, tree: str, prefix: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        env = {"GIT_INDEX_FILE": f"{scratch}/index"}
        run_git(folder, "read-tree", tree, env=env)
        git(folder, "add", "--all", "--ignore-errors", env=env)
        ignored = split_paths(run_git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", env=env))
        small = [name for name in ignored if os.lstat(folder / name).st_size <= LARGEST_FILE and name[-1] != "/"]
        git(folder, "update-index", "--add", "--", *small[:MOST_FILES], env=env)
        options = ["--binary", "--ignore-submodules", f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}"]
        patch = run_git(folder, "diff-index", "--cached", "--patch", *options, tree, env=env)
    for entry in split_paths(run_git(folder, "ls-tree", "-rz", tree)):
        details, _, name = entry.partition("\t")
        _, object_type, commit = details.split()
        if object_type == "commit" and (folder / name / ".git").exists():
            patch += _patch_of_edits(folder / name, commit, f"{prefix}{name}/")
    return patch
