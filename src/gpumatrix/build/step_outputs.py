"""Keeps track of the files that each prepare step has made, so that none outlives the run that it came from."""

import filecmp
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from gpumatrix.build.snapshot import clear
from gpumatrix.store.paths import opened, read_state, remove, write_whole
from gpumatrix.workspace.folders import Workspace

LARGEST_COPIED = 16 << 20  # a larger file, such as a model's weights, is shared as a hard link


class StepOutput(TypedDict):
    """What one run of a step has left. Its paths are those of a Listing."""

    name: str  # of the step
    suite: str  # the suite for which the step ran
    key: str  # the step's key once it has finished, and empty until then
    made: list[str]
    changed: list[str]  # the files of the build, the packages or the source's copy that it has changed or removed
    linked: list[str]  # the further folders of {prepared} that have its files
    altered: list[str]  # the ids of the steps that it needs, and whose files it has changed or removed


class StepOutputs:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._tree = workspace, workspace.tree
        self._file = workspace.tree / "prepared.json"
        self.by_id: dict[str, StepOutput] = read_state(self._file, dict[str, StepOutput])
        for output in self.by_id.values():  # launches can write this file, and its paths get moved and removed
            output["made"], output["changed"] = _within(output["made"]), _within(output["changed"])

    def save(self) -> None:
        write_whole(self._file, json.dumps(self.by_id))

    def forget(self, lost: Collection[Path]) -> set[Path]:
        """Marks the steps that made any of these paths as unfinished. Returns the paths that steps made."""
        made_by_steps: set[Path] = set()
        for output in self.by_id.values() if lost else ():
            if own := {self._tree / name for name in output["made"]}.intersection(lost):
                output["key"] = ""
                made_by_steps |= own
            if not {self._tree / name for name in output["changed"]}.isdisjoint(lost):
                output["key"], output["changed"] = "", []
        self.save()
        return made_by_steps

    def forget_incomplete(self) -> None:
        """Marks the steps that have lost a file as unfinished, as after a build that emptied its tree."""
        names = {name for output in self.by_id.values() if output["key"] for name in output["made"]}
        self.forget({self._tree / name for name in names if not os.path.lexists(self._tree / name)})

    def discard(self, ids: Iterable[str], incremental: Collection[str]) -> None:
        """Removes what these steps have made. The `incremental` ones keep what lies outside {prepared}."""
        for each in ids:
            if each in self.by_id:
                self.by_id[each]["key"] = ""
        self.save()
        kept = {name for output in self.by_id.values() if output["key"] for name in output["made"]}
        for each in self.by_id.keys() & set(ids) - set(incremental):
            for name in sorted(set(self.by_id.pop(each)["made"]) - kept, reverse=True):
                self._remove(name)
        prepared = self._workspace.prepared
        folders = [prepared] if self._workspace.shares_prepared else list(prepared.iterdir())
        kept_files = {self._tree / name for name in kept if not name.endswith("/") or _is_empty(self._tree / name)}
        for folder in filter(Path.is_dir, folders):  # a step that was killed has left no list
            clear(folder, kept_files | self._workspace.mount_points)
        self.save()

    def _remove(self, name: str) -> None:
        """Removes one path. A folder stays while it holds the files of others."""
        path = self._tree / name
        if path.parent.resolve().is_relative_to(self._tree) and path not in self._workspace.mount_points:
            with suppress(OSError), opened(path.parent):
                (os.rmdir if name.endswith("/") else os.unlink)(path)

    def link(self, step: str, origin: Path, folder: Path) -> None:
        """Gives another folder of {prepared} what the step has made in its own."""
        output, start = self.by_id[step], f"{origin.relative_to(self._tree)}/"
        for name in sorted(each for each in output["made"] if each.startswith(start)):
            target = folder / name.removeprefix(start)
            if name.endswith("/"):
                target.mkdir(parents=True, exist_ok=True)
            elif not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                _copy_or_link(self._tree / name, target)
            output["made"].append(f"{folder.relative_to(self._tree)}/{name.removeprefix(start)}")
        output["linked"].append(folder.name)
        self.save()

    @contextmanager
    def hidden(self, ids: Collection[str]) -> Iterator[dict[str, str]]:
        """Hides what these steps have made in the folders that all sessions share: a fresh clone would not have it.

        Afterwards the dictionary has, by id, a file that was meanwhile made with other content.
        """
        aside, conflicts = self._tree / "aside", dict[str, str]()
        shared = {each: self._shared_tops(self.by_id[each]["made"]) for each in ids}
        keys = {each: self.by_id[each]["key"] for each in ids if shared[each]}
        with suppress(FileNotFoundError):
            remove(aside)
        for each in keys:
            self.by_id[each]["key"] = ""  # should we be killed
        self.save()
        tops = sorted({name for names in shared.values() for name in names})
        for name in tops:
            if os.path.lexists(self._tree / name):
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                (self._tree / name).rename(aside / name)
        try:
            yield conflicts
        finally:
            differing = {str(path.relative_to(self._tree)) for path in _merge(aside, self._tree)}
            for each, key in keys.items():
                if own := sorted(differing.intersection(self.by_id[each]["made"])):
                    conflicts[each] = own[0]
                else:
                    self.by_id[each]["key"] = key
            self.save()

    def _shared_tops(self, made: list[str]) -> list[str]:
        """Returns the outermost of these paths, less those in a session's own {prepared}."""
        own = set(made)
        shared = [name for name in made if self._workspace.shares_prepared or not name.startswith("prepared/")]
        return [name.removesuffix("/") for name in shared if f"{Path(name).parent}/" not in own]


def _within(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith("/") and "../" not in name]


def _copy_or_link(original: Path, target: Path) -> None:
    if original.lstat().st_size <= LARGEST_COPIED:
        shutil.copy2(original, target, follow_symlinks=False)
    else:
        os.link(original, target)


def _is_empty(folder: Path) -> bool:
    return not folder.is_dir() or not os.listdir(folder)


def _merge(old: Path, new: Path) -> list[Path]:
    """Moves `old` into `new`. Returns the paths that both have with different content, of which the new ones stay."""
    if not os.path.lexists(old):
        return []
    if not os.path.lexists(new):
        old.rename(new)
        return []
    if old.is_symlink() or new.is_symlink():
        return [] if old.is_symlink() and new.is_symlink() and old.readlink() == new.readlink() else [new]
    if old.is_dir() and new.is_dir():
        return [path for name in os.listdir(old) for path in _merge(old / name, new / name)]
    return [] if filecmp.cmp(old, new, shallow=False) else [new]
