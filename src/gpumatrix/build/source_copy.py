"""The private copy of the source, for projects that have `source = "copy"`."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gpumatrix.build.inputs import Inputs
from gpumatrix.build.snapshot import clear
from gpumatrix.store import sources
from gpumatrix.store.git import git
from gpumatrix.store.mirror import mirror
from gpumatrix.store.paths import digest, read_state, remove, write_whole
from gpumatrix.workspace.folders import Workspace


class Mirror:
    """For a project without a copy, it is always current and holds nothing."""

    def __init__(self, workspace: Workspace, inputs: Inputs) -> None:
        self._workspace, self._inputs, self._source = workspace, inputs, workspace.context.project.source
        self._state, self._index = workspace.tree / "mirror.json", workspace.tree / "mirror-files.json"
        self._key = workspace.is_copy and digest(inputs.everything.digest, git(self._source, "rev-parse", "HEAD"))

    @cached_property
    def paths(self) -> dict[Path, str]:
        """The files in the copy, each with its original."""
        originals = self._inputs.everything.index if self._workspace.is_copy else {}
        return {self._workspace.source / Path(path).relative_to(self._source): path for path in originals}

    def is_current(self) -> bool:
        return not self._key or read_state(self._state).get("key") == self._key

    def update(self) -> None:
        before, files = self._copied(), self._inputs.everything.index
        old, new = sources.contents(before), sources.contents(files)
        changing = [path for path in old | new if old.get(path) != new.get(path)]
        self._state.unlink(missing_ok=True)
        # Should we be interrupted, the files that were to change count as unknown.
        write_whole(self._index, json.dumps(before | dict.fromkeys(changing, sources.UNKNOWN)))
        mirror(self._source, self._workspace.source, files, before)
        write_whole(self._index, json.dumps(files))
        write_whole(self._state, json.dumps({"key": self._key}))

    def forget(self, lost: Collection[Path]) -> set[Path]:
        """Has these copied again. Returns those that it will bring back."""
        folder = self._workspace.source
        in_copy = [path for path in lost if path.is_relative_to(folder)]
        if in_copy:
            self._state.unlink(missing_ok=True)
        return {
            path for path in in_copy if ".git" in path.parts or os.path.lexists(self._source / path.relative_to(folder))
        }

    def changed_since(self, moment: int) -> list[str]:
        """The originals of the copied files that were changed or removed after it. It is in nanoseconds."""
        return [
            original
            for path, original in self.paths.items()
            if not os.path.lexists(path) or os.lstat(path).st_mtime_ns > moment
        ]

    def copy_again(self, originals: Collection[str]) -> None:
        wanted = set(originals)
        if paths := [path for path, original in self.paths.items() if original in wanted]:
            self._state.unlink(missing_ok=True)
            for path in filter(os.path.lexists, paths):
                remove(path)
            self.update()

    def start_over(self) -> None:
        """Removes all that builds and steps have made or changed in it."""
        if self._workspace.is_copy:
            self._state.unlink(missing_ok=True)
            clear(self._workspace.source, self._workspace.mount_points)
            self.update()

    def touch(self) -> None:
        """Makes every copied file newer than all that was built from it."""
        for path in self.paths:
            with suppress(FileNotFoundError):
                os.utime(path, follow_symlinks=False)

    def _copied(self) -> sources.Index:
        files = sources.as_index(read_state(self._index, sources.StoredIndex))
        inside = os.path.join(self._source, "")
        return {path: file for path, file in files.items() if path.startswith(inside) and "/../" not in path}
