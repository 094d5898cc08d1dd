"""The private copy of the source, for projects that have `source = "copy"`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from gpumatrix.execution.workspace import Workspace
from gpumatrix.store import sources
from gpumatrix.store.git import git
from gpumatrix.store.mirror import checkout_files, mirror
from gpumatrix.store.paths import digest, read_state, write_whole


class _State(TypedDict):
    files: sources.StoredIndex
    key: NotRequired[str]


class Mirror:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._source = workspace, workspace.context.project.source
        self._state = workspace.tree / "mirror.json"
        self._wanted = workspace.source != self._source
        self.files: sources.Index = {}
        self._key = ""

    def scan(self) -> None:
        if self._wanted:
            self.files = sources.index(checkout_files(self._source), self._copied())
            self._key = digest(sources.contents(self.files), git(self._source, "rev-parse", "HEAD"))

    def is_current(self) -> bool:
        if not self._wanted:
            return True
        shares_repository = (self._workspace.source / ".git").is_file()  # as earlier releases left a worktree's copy
        return read_state(self._state, _State).get("key") == self._key and not shares_repository

    def update(self) -> None:
        before = self._copied()
        old, new = sources.contents(before), sources.contents(self.files)
        changing = [path for path in old | new if old.get(path) != new.get(path)]
        # Should we be interrupted, the files that were to change count as unknown.
        write_whole(self._state, json.dumps({"files": before | dict.fromkeys(changing, sources.UNKNOWN)}))
        mirror(self._source, self._workspace.source, self.files, before)
        write_whole(self._state, json.dumps({"key": self._key, "files": self.files}))

    def touch(self) -> None:
        """Makes every copied file newer than all that was built from it."""
        for path in self.files:
            with suppress(FileNotFoundError):
                os.utime(self._workspace.source / Path(path).relative_to(self._source), follow_symlinks=False)

    def _copied(self) -> sources.Index:
        files = sources.as_index(read_state(self._state, _State).get("files", {}))
        inside = os.path.join(self._source, "")
        return {path: file for path, file in files.items() if path.startswith(inside) and "/../" not in path}
