"""The commands with which gpumatrix completes a build, after those of `run`."""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from gpumatrix.manifest.placeholders import fill, fill_some, literal, used
from gpumatrix.manifest.tables import LaunchTable, Manifest
from gpumatrix.runtime.base import probe_command
from gpumatrix.store.paths import walk
from gpumatrix.supervisor.probes.cmake_presets import BuildRequest
from gpumatrix.supervisor.probes.meson_probe import TESTS_FILE, MesonSelection
from gpumatrix.workspace.folders import Workspace

# A binary whose target was removed would otherwise stay, and run.
_REMOVE_DEAD_TARGETS = "test ! -e {build}/build.ninja || ninja -C {build} -t cleandead >/dev/null || true"


def settings(manifest: Manifest) -> list[str]:
    """Returns all that the manifest says about these commands, so that a change of it builds again."""
    of_meson = {shlex.join([launch.meson, *launch.args]) for launch in manifest.launches if launch.meson}
    return [*(manifest.build.build_presets or _test_presets(manifest)), *sorted(of_meson)]


def after_run(workspace: Workspace) -> Iterator[str]:
    """Yields shell commands, with placeholders. Each must have run before the next is asked for."""
    manifest = workspace.context.project.manifest
    if manifest.build.preset:
        yield _by_build_presets(workspace, manifest.build.preset)
    if launches := [launch for launch in manifest.launches if launch.meson]:
        trees = list(meson_trees(workspace.build))
        yield from dict.fromkeys(command for launch in launches for command in _for_meson(workspace, launch, trees))
    yield _REMOVE_DEAD_TARGETS


def _for_meson(workspace: Workspace, launch: LaunchTable, trees: list[str]) -> Iterator[str]:
    """Builds what the launch's tests depend on. `meson compile` leaves out what is not built by default."""
    values = workspace.values
    if used(launch.meson, launch.args) - values.keys():  # each session may select other tests
        target = f"meson-{'benchmark' if '--benchmark' in launch.args else 'test'}-prereq"
        yield from (f"ninja -C {{build}}/{literal(shlex.quote(tree))} {target}" for tree in trees)
        return
    folder = os.path.join(values["build"], fill(launch.meson or "", values))
    selection = MesonSelection(folder=folder, arguments=[fill(word, values) for word in launch.args])
    command = probe_command("python3", workspace.context.runtime.library, "build", "meson_probe")
    yield literal(shlex.join([*command, json.dumps(selection)]))


def meson_trees(build: Path) -> Iterator[str]:
    for folder, subfolders, names in walk(build):
        if "build.ninja" in names and Path(folder, TESTS_FILE).exists():
            subfolders.clear()
            yield os.path.relpath(folder, build)


def _test_presets(manifest: Manifest) -> list[str]:
    return sorted({launch.preset for launch in manifest.launches if launch.preset and manifest.build.preset})


def _by_build_presets(workspace: Workspace, preset: str) -> str:
    manifest, values = workspace.context.project.manifest, workspace.values
    request = BuildRequest(
        source=values["source"],
        build=values["build"],
        preset=fill(preset, values),
        chosen=[fill(name, values) for name in manifest.build.build_presets],
        test_presets=[fill_some(name, values) for name in _test_presets(manifest)],
    )
    command = probe_command("python3", workspace.context.runtime.library, module="cmake_presets")
    return literal(shlex.join([*command, json.dumps(request)]))
