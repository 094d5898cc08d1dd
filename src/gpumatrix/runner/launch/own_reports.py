"""Writes a launch's merged JUnit report where the user's own options, such as --junitxml, ask for one."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gpumatrix.reports import junit
from gpumatrix.results import LaunchResult
from gpumatrix.runner.session import SessionRun
from gpumatrix.store.paths import write_whole
from gpumatrix.workspace.folders import Workspace


def write_own_reports(
    workspace: Workspace, session: SessionRun, result: LaunchResult, paths: Iterable[str]
) -> list[str]:
    """`paths` are the environment's. Returns a note on each that could not be written."""
    notes = []
    for path in paths:
        record = workspace.context.secrets.scrubbed(replace(session.record, launches=[result]))
        target = _on_host(workspace, session, Path(os.path.normpath(path)))
        if target is None:
            notes.append(f"{path} was not written, as it lies inside the container; put it under {{out}}")
            continue
        try:
            write_whole(target, junit.render([record]))
        except OSError as error:
            notes.append(f"{path} was not written: {error.strerror}")
    return notes


def _on_host(workspace: Workspace, session: SessionRun, path: Path) -> Path | None:
    """A container may only name a place that it shares with the host."""
    if not workspace.context.runtime.isolated:
        return path
    shared = {
        workspace.values[name]: Path(workspace.on_host[name]) for name in ("source", "build", "prepared", "cache")
    }
    shared[str(session.folder)] = session.folder
    for inside, outside in shared.items():
        if path.is_relative_to(inside):
            target = outside / path.relative_to(inside)
            return target if target.parent.resolve().is_relative_to(outside.resolve()) else None
    return None
