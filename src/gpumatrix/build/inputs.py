"""Finds the files on which the build or a prepare step depends."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gpumatrix.environment.variables import download_settings, matching
from gpumatrix.manifest.placeholders import fill, texts, used
from gpumatrix.manifest.tables import BuildTable, PrepareTable
from gpumatrix.store import sources
from gpumatrix.store.limits import read_text
from gpumatrix.workspace.folders import Workspace

_NEIGHBOUR = re.compile(r"(?:\.\./)+[\w+-][\w.+-]*")
# Turning these on to look into a failure must not cost a build.
_ONLY_LOGGING = ("NCCL_DEBUG*", "UCX_LOG_*")


class Inputs:
    """The inputs of a tree's build and steps, as they are at the moment at which they are first asked for."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._project = workspace, workspace.context.project

    @cached_property
    def everything(self) -> sources.Scan:
        """What a step without `inputs` depends on: the whole repository, or all that is copied of it."""
        if self._workspace.is_copy:
            return sources.Scan(self._copied, ["copy", self._project.source])
        return sources.scan([self._workspace.repository, *self._neighbours()], self._workspace.repository)

    def declared(self, patterns: Sequence[str], values: Mapping[str, str], where: str) -> sources.Scan:
        source = self._project.source
        filled = [fill(pattern, {**values, "source": str(source)}) for pattern in patterns]
        paths = sources.expand_inputs(source, filled, f"{self._project.manifest.origin}: {where}")
        if not self._workspace.is_copy:
            return sources.scan(paths)
        # Of the source it sees only what is copied, unless it goes to the original by way of {project}.
        originals = sources.expand(
            source, [each for each, text in zip(filled, patterns, strict=True) if "project" in used(text)]
        )
        elsewhere = [path for path in paths if not Path(os.path.normpath(path)).is_relative_to(source)]
        starts = tuple(os.path.join(os.path.normpath(path), "") for path in paths)
        copied = [file for file in self._copied if f"{file}/".startswith(starts)]
        return sources.Scan([*copied, *sources.files_in([*originals, *elsewhere])], ["copy", paths])

    def variables(self, table: BuildTable | PrepareTable) -> dict[str, str]:
        """The caller's variables that a build or step depends on. They may be secrets, so they are only ever hashed."""
        passed = self._workspace.context.passed_to(table)
        named = {name: value for name, value in passed.items() if any(name in command for command in table.run)}
        variables = matching(passed, ["*"], without=_ONLY_LOGGING) | named
        if table.inputs:
            return variables
        return self._workspace.environment.env | download_settings(None) | variables

    @cached_property
    def _copied(self) -> list[str]:
        return sources.checkout_files(self._project.source)

    def _neighbours(self) -> list[Path]:
        """The paths outside the repository that the project names by `../`. Without git, only they show its extent."""
        manifest, source = self._project.manifest, self._project.source
        steps: list[BuildTable | PrepareTable] = [manifest.build, *manifest.prepare.values()]
        written = list(texts([(step.run, step.env) for step in steps]))
        for name in ("CMakeLists.txt", "Makefile", "meson.build"):
            with suppress(OSError):
                written.append(read_text(source / name))
        paths = {Path(os.path.normpath(source / found)) for text in written for found in _NEIGHBOUR.findall(text)}
        return sorted(path for path in paths if path.exists() and not path.is_relative_to(self._workspace.repository))
