"""Tells what must be built and prepared for a session, on any host."""

import re
import shlex
from collections.abc import Iterable

from gpumatrix.manifest.axes import axis_variable, in_environment
from gpumatrix.manifest.checks import steps_in_order
from gpumatrix.manifest.placeholders import fill_some, texts, used
from gpumatrix.manifest.tables import BuildTable, Manifest
from gpumatrix.matrix import Launch, Session


def build_commands(manifest: Manifest, session: Session) -> tuple[str, ...]:
    if not session.table.build:
        return ()
    return with_targets(manifest.build.run, build_targets(manifest, session.unwaived))


def build_targets(manifest: Manifest, launches: Iterable[Launch]) -> list[str]:
    """Returns the launches' targets, where [build] asks for them."""
    if "targets" not in used(manifest.build.run):
        return []
    return sorted({target for launch in launches for target in launch.targets})


def with_targets(commands: Iterable[str], targets: Iterable[str]) -> tuple[str, ...]:
    """Fills in {targets}, with each target as a word of its own."""
    return tuple(fill_some(command, {"targets": shlex.join(targets)}) for command in commands)


def build_axes(manifest: Manifest, session: Session) -> dict[str, str]:
    """Returns the axes that keep builds apart: the SM, and any other that may change the build or environment."""
    build = manifest.build if session.table.build else BuildTable()
    apart = {"sm", *used(build.run, build.env, build.inputs)}
    if session.other_axes:
        apart |= _own_axes_apart(manifest, build, [axis for axis, _ in session.other_axes])
    return {axis: value for axis, value in session.axes.items() if axis in apart}


def _own_axes_apart(manifest: Manifest, build: BuildTable, axes: list[str]) -> set[str]:
    """Returns the own axes that keep builds apart.

    Nobody can tell which variables a build or a prepare step reads, so any that a value brings may change them.
    """
    mounts = [(mount.from_, mount.to) for mount in manifest.container.mounts]
    apart = in_environment(manifest, axes) | used(manifest.project.env, manifest.project.path, mounts)
    commands = " ".join(texts((build.run, build.env)))
    apart |= {axis for axis in axes if re.search(rf"\b{axis_variable(axis)}\b", commands)}
    if build.run or manifest.prepare:
        for axis in axes:
            if envs := [value.env for value in manifest.axes.get(axis, {}).values() if value.env]:
                apart |= {axis, *used(envs)}
    return apart


def build_key(manifest: Manifest, session: Session) -> tuple[object, ...]:
    """Returns a key that is the same for sessions that share an environment and a build."""
    return (session.table.stage, session.table.build, *build_axes(manifest, session).items())


def prepare_steps(manifest: Manifest, launches: Iterable[Launch]) -> list[str]:
    """Names the prepare steps that the launches need, in the order in which they run."""
    needs = [name for launch in launches for name in launch.needs]
    return steps_in_order(manifest, needs) if needs else []


def gpus_needed(manifest: Manifest, launch: Launch) -> int:
    """Returns the most GPUs on one node that a launch, or one of its prepare steps, needs."""
    by_steps = [manifest.prepare[name].gpus for name in prepare_steps(manifest, [launch])]
    return max([launch.gpus_per_node, *by_steps])
