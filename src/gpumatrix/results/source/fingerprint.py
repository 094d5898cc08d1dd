"""Tells whether two runs had the same code, in git or outside it."""

import functools
import itertools
import json
import os
import platform
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpumatrix.results.record import IgnoredCode
from gpumatrix.results.source.leftovers import MOST_RUNS, PROGRAM_TEXT, NonCodeFiles
from gpumatrix.store import sources
from gpumatrix.store.git import git, repository_of, split_paths
from gpumatrix.store.outputs import is_made_by_tool, without_report
from gpumatrix.store.paths import cache, digest, read_state, write_whole

_HIDDEN = re.compile(r"(^|/)\.(?!env)")  # the state of editors and other tools
_LOADED = (*PROGRAM_TEXT, ".json", ".yaml", ".yml", ".so")  # what programs load as code or as settings


class WorkingTree:
    """A project's files as a run found them. Each part is looked up once, when it is first asked for."""

    def __init__(self, folder: Path) -> None:
        repository = repository_of(folder)
        head = repository and git(folder, "rev-parse", "HEAD", "--show-prefix")
        self.top = repository if repository and head else folder
        commit, _, prefix = os.fsdecode(head or b"").partition("\n")
        self.commit, self.subfolder = commit or None, prefix.removesuffix("\n")
        self._ignored_file = cache() / "state" / f"ignored-{digest(self.top)}.json"

    @functools.cached_property
    def changes(self) -> tuple[list[str], list[str]]:
        return changes_in(self.top)

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        """The hash of each changed or untracked file, by its name."""
        return hashes_of(self.top, sorted([*self.changes[0], *self.changes[1]]))

    @functools.cached_property
    def files(self) -> sources.Scan:
        """All files of a project that is not in git."""
        return sources.Scan(sources.files_in([self.top]), "project", self.top, unless=NonCodeFiles(self.top).includes)

    @functools.cached_property
    def ignored(self) -> IgnoredCode | None:
        """The code that git ignores. What a run itself writes there does not change it."""
        if not self.commit:
            return None
        now = digest(self._ignored_at_start)
        return IgnoredCode(
            digest(platform.node(), self.top), read_state(self._ignored_file, dict[str, str]).get(now, now)
        )

    @functools.cached_property
    def _ignored_at_start(self) -> dict[str, str]:
        return _ignored_code(self.top)

    def note_own_writes(self) -> None:
        """Notes, at the end of a run that could write into the checkout, that its writes have made no other code.

        A change to a source file that was there before may be the user's edit, and so does make other code.
        """
        if not self.ignored or (now := _ignored_code(self.top)) == (before := self._ignored_at_start):
            return
        if all(now.get(path) == content for path, content in before.items() if path.endswith(PROGRAM_TEXT)):
            known = read_state(self._ignored_file, dict[str, str]) | {digest(now): self.ignored.fingerprint}
            with suppress(OSError):
                write_whole(self._ignored_file, json.dumps(dict(list(known.items())[-MOST_RUNS:])))

    def code_without(self, paths: Container[str]) -> str:
        """Returns a hash of the code that the run started with, as if these files were not there."""
        hashes = self.hashes if self.commit else sources.contents(self.files.index)
        kept = {name: each for name, each in hashes.items() if os.path.join(self.top, name) not in paths}
        return digest(self.commit, kept)

    def untracked_among(self, paths: Iterable[str]) -> set[str]:
        """Returns the files among these that git neither tracks nor has staged."""
        if not (wanted := set(paths)) or not self.commit:
            return wanted
        tracked = split_paths(git(self.top, "ls-files", "-z", "--recurse-submodules"))
        return wanted - {os.path.join(self.top, name) for name in tracked}

    @functools.cached_property
    def untracked_code(self) -> set[str]:
        """The files that were part of the code when the run started, although git does not track them."""
        if not self.commit:
            return set(self.files.paths)
        ignored = {path for path in self._ignored_at_start if path.endswith(PROGRAM_TEXT)}
        return ignored | {os.path.join(self.top, name) for name in self.changes[1]}

    def edited_since(self, moment: float) -> list[str]:
        """Returns the tracked files that have been edited since that Unix time."""
        if not self.commit:
            return []
        # Against the recorded commit, so that a checkout of another one counts too.
        changed = split_paths(git(self.top, "diff", "--name-only", "--no-renames", "-z", self.commit, "--"))
        return sorted(name for name in {*changed, *self.changes[0]} if self._is_edited(name, moment))

    def _is_edited(self, name: str, moment: float) -> bool:
        if not os.path.lexists(self.top / name):
            return name not in self.changes[0]
        return not os.path.isdir(self.top / name) and os.lstat(self.top / name).st_ctime >= moment


def changes_in(top: Path) -> tuple[list[str], list[str]]:
    """Returns the tracked files that differ from the commit, and the untracked files that may be code."""
    status = split_paths(git(top, "status", "--porcelain", "-z", "--untracked-files=all", "--no-renames"))
    tracked = {entry[len("XY ") :] for entry in status if not entry.startswith("??")}
    untracked = [entry[len("XY ") :].removesuffix("/") for entry in status if entry.startswith("??")]
    kept = _without_leftovers(top, [os.path.join(top, name) for name in _outside_outputs(top, untracked)])
    start = os.path.join(top, "")
    return sorted(tracked), sorted({path.removeprefix(start) for path in kept} - tracked)


def hashes_of(top: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns the hash of each file by its name. A file that is gone has an empty one."""
    paths = {name: os.path.join(top, name) for name in names}
    index = sources.Scan(paths.values(), ["changes", top]).index
    return {
        name: index[path].content if path in index and not os.path.islink(path) else _hash(path)
        for name, path in paths.items()
    }


def _hash(path: str) -> str:
    if os.path.islink(path):
        return f"link-{digest(os.readlink(path))}"
    if not os.path.exists(os.path.join(path, ".git")):
        return ""
    tracked, untracked = changes_in(Path(path))  # a submodule
    return digest(git(Path(path), "rev-parse", "HEAD"), hashes_of(Path(path), [*tracked, *untracked]))


def _ignored_code(top: Path) -> dict[str, str]:
    """Returns the hash of each file that git ignores and a test may read."""
    listing = git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    names = [name for name in split_paths(listing) if not _is_tool_state(name)]
    return sources.contents(sources.Scan(_without_logs(top, _files_among(top, names)), ["ignored", top]).index)


def _is_tool_state(name: str) -> bool:
    """Tells hidden files and Python's caches from code. A hidden file of settings, such as .local.json, is code."""
    may_be_hidden = os.path.dirname(name) if name.endswith(_LOADED) else name
    return bool(_HIDDEN.search(may_be_hidden)) or "__pycache__" in name


def _files_among(top: Path, names: list[str]) -> Iterator[str]:
    """Yields the named files, and the code and settings in the named folders, which may also hold much data.

    A link to a folder counts as that folder.
    """
    for name in _outside_outputs(top, [name.removesuffix("/") for name in names]):
        path = os.path.join(top, name)
        if not os.path.isdir(path):
            yield path
        elif os.access(path, os.R_OK) and not is_made_by_tool(path, os.listdir(path)):
            yield from (file for file in sources.files_in([Path(path)]) if file.endswith(_LOADED))


def _without_logs(top: Path, paths: Iterable[str]) -> list[str]:
    found = list(paths)
    return list(itertools.filterfalse(NonCodeFiles(top).is_log, found)) if found else []


def _without_leftovers(top: Path, paths: list[str]) -> list[str]:
    if not paths:
        return []
    leftovers, kept = NonCodeFiles(top), []
    for path in paths:
        with suppress(OSError):
            if not leftovers.includes(path, os.lstat(path).st_ctime_ns):
                kept.append(path)
    return kept


def _outside_outputs(top: Path, names: list[str]) -> list[str]:
    """Keeps the names that are neither gpumatrix's results nor in a build tree or an environment."""

    @functools.cache
    def sources_in(folder: str) -> frozenset[str]:
        parent, name = os.path.split(folder)
        if folder and name not in sources_in(parent):
            return frozenset()
        try:
            entries = set(os.listdir(top / folder))
        except OSError:
            return frozenset()
        if folder and is_made_by_tool(str(top / folder), entries):
            return frozenset()
        return frozenset(without_report(entries))

    return [name for name in names if os.path.basename(name) in sources_in(os.path.dirname(name))]
