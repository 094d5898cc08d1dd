"""Removes from a build tree whatever would make the next build differ from that of a fresh clone."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from gpumatrix.build.source_copy import SourceCopy
from gpumatrix.build.staleness import cmake_trees, includes
from gpumatrix.store.outputs import CODE, COMPILED
from gpumatrix.store.sources import Changes
from gpumatrix.workspace.folders import Workspace

_MAKE = re.compile(r"\b(g?make|ninja)\b")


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
        if not (self.configured or self.unconfigured):
            return not self._another_tool_follows(changes)
        if cmake_trees.is_fetched(changes.paths, [*self.configured, *self.unconfigured]):
            return True
        return not is_copy and includes.may_resolve_otherwise(changes, self._folders)

    def _another_tool_follows(self, changes: Changes) -> bool:
        """Whether a build without CMake sees the changes. Only make and ninja are trusted, with edits of code."""
        if changes.came_or_went or not all(path.endswith(CODE) for path in changes.edited):
            return False
        if not changes.edited or includes.are_recorded(self._folders):
            return True
        uses_make = any(map(_MAKE.search, self._workspace.context.project.manifest.build.run))
        return (
            uses_make and all(path.endswith(COMPILED) for path in changes.edited) and not includes.are_included(changes)
        )

    def refresh(self, changes: Changes) -> None:
        """Removes what the changes have outdated from a tree that is kept."""
        if self._workspace.is_copy and includes.may_resolve_otherwise(changes, self._folders):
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
