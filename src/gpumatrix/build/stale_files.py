"""Removes from a build tree whatever would make the next build differ from that of a fresh clone."""

import glob
import os
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpumatrix.build import cmake_trees
from gpumatrix.build.last_commands import meson_trees
from gpumatrix.build.source_copy import SourceCopy
from gpumatrix.store.outputs import CODE, COMPILED
from gpumatrix.store.paths import cache, read_or_empty, walk
from gpumatrix.store.sources import Changes
from gpumatrix.workspace.folders import Workspace

_MAKE = re.compile(r"\b(g?make|ninja)\b")
_NINJA_RECORD = ".ninja_deps"
_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(\w+)((?:.*\\\r?\n)*.*)", re.MULTILINE)
_QUOTED = re.compile(rb'[<"]([^<>"\n]+)[>"]')
_LARGEST_SEARCHED = 4 << 20  # larger code is generated data


class StaleFileRemover:
    """Decides how much of a tree the next build can keep, and removes the rest.

    Build tools go by modification times, and remember old options, headers and outputs.
    `unconfigured` are the CMake trees whose caches an earlier run removed.
    """

    def __init__(self, workspace: Workspace, source_copy: SourceCopy, unconfigured: Sequence[Path]) -> None:
        self._workspace, self._source_copy = workspace, source_copy
        self._folders = [workspace.build, *([workspace.source] if workspace.is_copy else [])]
        sources = [workspace.values["source"], str(workspace.repository)]
        self.configured = cmake_trees.find(self._folders, sources)
        self.unconfigured = [tree for tree in unconfigured if tree.exists() and tree not in self.configured]

    def needs_empty_tree(self, changes: Changes, built_at: int) -> bool:
        """Whether nothing can be kept of the build that ended at `built_at`, in nanoseconds."""
        is_copy = self._workspace.is_copy  # its files get new modification times
        if not is_copy and any(file.mtime <= built_at for file in changes.edited.values()):
            return True
        has_cmake = bool(self.configured or self.unconfigured)
        # Meson's CMake subprojects are trees within its own.
        has_another_tool = not has_cmake or any(meson_trees(self._workspace.build))
        if has_another_tool and not self._another_tool_follows(changes):
            return True
        if not has_cmake:
            return False
        if cmake_trees.is_fetched(changes.paths, [*self.configured, *self.unconfigured]):
            return True
        return not is_copy and _may_include_otherwise(changes, self._folders)

    def _another_tool_follows(self, changes: Changes) -> bool:
        """Whether a build without CMake sees the changes. Only make and ninja are trusted, with edits of code."""
        if changes.came_or_went or not all(path.endswith(CODE) for path in changes.edited):
            return False
        if not changes.edited or any(_dependency_records(self._folders)):  # the tool keeps track of headers
            return True
        uses_make = any(map(_MAKE.search, self._workspace.context.project.manifest.build.run))
        return (
            uses_make and all(path.endswith(COMPILED) for path in changes.edited) and not _are_edits_included(changes)
        )

    def refresh(self, changes: Changes) -> None:
        """Removes what the changes have outdated from a tree that is kept."""
        if self._workspace.is_copy and _may_include_otherwise(changes, self._folders):
            self._source_copy.touch()
        is_checked = cmake_trees.is_checked(changes.edited, filter(cmake_trees.is_script, changes.unchanged))
        outdated = [
            tree
            for tree in self.configured
            if is_checked or cmake_trees.is_outdated(tree, changes) or self._may_read(tree, changes.removed)
        ]
        self.unconfigure(outdated)
        data = [path for path in (*changes.edited, *changes.added) if not path.endswith(CODE)]
        for tree in self.configured:
            if self._may_read(tree, data):
                cmake_trees.remove_generated(tree, self._source_copy.paths)

    def _may_read(self, tree: Path, paths: Collection[str]) -> bool:
        """Whether the tree may hold a copy of one of these files, or something made from it."""
        workspace, folder = self._workspace, cmake_trees.source_of(tree)
        if not workspace.is_copy or not folder.is_relative_to(workspace.values["source"]):
            return bool(paths)
        original = workspace.context.project.source / folder.relative_to(workspace.values["source"])
        return any(Path(path).is_relative_to(original) for path in paths)

    def unconfigure(self, trees: Sequence[Path]) -> None:
        for tree in sorted(trees, reverse=True):  # the inner ones first
            cmake_trees.unconfigure(tree, {*self._source_copy.paths, *self._workspace.mount_points})
        self.unconfigured += [tree for tree in trees if not any(map(tree.is_relative_to, set(trees) - {tree}))]
        self.configured = [tree for tree in self.configured if not any(map(tree.is_relative_to, trees))]

    def left_unconfigured(self) -> list[Path]:
        return [tree for tree in self.unconfigured if not (tree / cmake_trees.CACHE).exists()]


def remove_stale_bytecode(workspace: Workspace) -> None:
    """Removes the bytecode of changed files.

    Python compares only the size and the whole seconds of the modification time, and an edit may keep both.
    """
    folders = {str(workspace.repository): workspace.repository, str(workspace.tree): workspace.tree}
    folders[workspace.values["source"]] = workspace.source
    for inside, on_host in folders.items():
        top = workspace.bytecode / inside.lstrip("/")
        for parent, _, names in os.walk(top):
            originals = on_host / Path(parent).relative_to(top)
            for name in names:
                with suppress(OSError):
                    original = os.stat(originals / f"{name.partition('.')[0]}.py")
                    if original.st_ctime_ns >= os.stat(Path(parent, name)).st_mtime_ns:
                        os.unlink(Path(parent, name))


def remove_bytecode_of(paths: Iterable[str]) -> None:
    """Removes the bytecode of these files of a checkout, in every environment."""
    environments = list(cache().glob("compiled/python-*/"))
    for module in (path.removesuffix(".py") for path in paths if path.endswith(".py")):
        for environment in environments:
            for bytecode in glob.glob(glob.escape(f"{environment}{module}.") + "*.pyc"):
                with suppress(OSError):
                    os.unlink(bytecode)


def _may_include_otherwise(changes: Changes, trees: Sequence[Path]) -> bool:
    """Whether a file that came or went may change what untouched code includes. `trees` hold what was built.

    Build tools watch the headers that a compiler found, and not the places where it looked in vain.
    """
    came_or_went = _header_names(changes.came_or_went)
    if not came_or_went:
        return False
    records = list(_dependency_records(trees))
    included = {name for record in records for name in _names_in_record(record)}
    if included & _header_names(changes.added):
        return True
    # ninja's record has every header that was found, so only a test such as __has_include can have another answer.
    told_by_record = {b"include"} if any(record.name == _NINJA_RECORD for record in records) else set()
    code = _unchanged_code(changes)
    return any(came_or_went.intersection(_names_in_directives(path, told_by_record)) for path in code)


def _are_edits_included(changes: Changes) -> bool:
    """Whether any code includes one of the edited files."""
    edited = {os.fsencode(os.path.basename(path)) for path in changes.edited}
    code = _unchanged_code(changes)
    return any(edited.intersection(_names_in_directives(path, set())) for path in code)


def _header_names(paths: Iterable[str]) -> set[bytes]:
    """The names that may be headers', which can have any suffix or none."""
    return {os.fsencode(os.path.basename(path)) for path in paths if not path.endswith(COMPILED)}


def _unchanged_code(changes: Changes) -> list[str]:
    small = (path for path, file in changes.unchanged.items() if file.size <= _LARGEST_SEARCHED)
    return [path for path in small if path.removesuffix(".in").endswith(CODE)]


def _dependency_records(trees: Iterable[Path]) -> Iterator[Path]:
    for tree in trees:
        for folder, _, names in walk(tree):
            yield from (Path(folder, name) for name in names if name == _NINJA_RECORD or name.endswith(".d"))


def _names_in_record(record: Path) -> set[bytes]:
    data = read_or_empty(record)
    paths = _ninja_paths(data) if record.name == _NINJA_RECORD else re.findall(rb"(?:\\ |\S)+", data)
    return {os.path.basename(path).replace(b"\\ ", b" ") for path in paths}


def _ninja_paths(data: bytes) -> Iterator[bytes]:
    """Yields the paths in ninja's log of dependencies.

    After the file's header, each entry has its size. With the top bit clear, a padded path and a checksum follow.

    Both other ways cost too much. `ninja -t deps` needs the environment's ninja, and prints each header again for every
    object. And since a header may have any name, emptying the tree for each would mean a whole build for any new file.
    """
    position = len(b"# ninjadeps\n") + 4
    while position + 4 <= len(data):
        (word,) = struct.unpack_from("=I", data, position)
        start = position + 4
        position = start + (word & 0x7FFFFFFF)
        if not word >> 31:
            yield data[start : position - 4].rstrip(b"\0")


def _names_in_directives(path: str, without: set[bytes]) -> Iterator[bytes]:
    for directive, text in _DIRECTIVE.findall(read_or_empty(Path(path))):
        if directive not in without:
            yield from map(os.path.basename, _QUOTED.findall(text))
