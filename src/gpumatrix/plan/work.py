"""What must be built and prepared for a session, on any host."""

import shlex
from collections.abc import Iterable

from gpumatrix.manifest import steps_in_order
from gpumatrix.manifest.placeholders import fill_some, used
from gpumatrix.manifest.tables import Manifest
from gpumatrix.matrix import Launch, Session


def build_commands(manifest: Manifest, session: Session) -> tuple[str, ...]:
    if not session.table.build:
        return ()
    return with_targets(manifest.build.run, build_targets(manifest, session.unwaived))


def build_targets(manifest: Manifest, launches: Iterable[Launch]) -> list[str]:
    """Those of the launches, where [build] asks for them."""
    if "targets" not in used(manifest.build.run):
        return []
    return sorted({target for launch in launches for target in launch.targets})


def with_targets(commands: Iterable[str], targets: Iterable[str]) -> tuple[str, ...]:
    """Each target is a word of its own."""
    return tuple(fill_some(command, {"targets": shlex.join(targets)}) for command in commands)


def build_axes(manifest: Manifest, session: Session) -> dict[str, str]:
    """The axes that keep builds apart: the SM, and any other that [build] mentions."""
    mentioned = used(manifest.build.run, manifest.build.env, manifest.build.inputs) if session.table.build else set()
    return {axis: value for axis, value in session.axes.items() if axis == "sm" or axis in mentioned}


def build_key(manifest: Manifest, session: Session) -> tuple[object, ...]:
    """Sessions with the same key share an environment and a build."""
    return (session.table.stage, session.table.build, *build_axes(manifest, session).items())


def prepare_steps(manifest: Manifest, launches: Iterable[Launch]) -> list[str]:
    """The names of those that the launches need, in the order in which they run."""
    needs = [name for launch in launches for name in launch.needs]
    return steps_in_order(manifest, needs) if needs else []


def gpus_needed(manifest: Manifest, launch: Launch) -> int:
    """By the launch or by its preparation."""
    by_steps = [manifest.prepare[name].gpus for name in prepare_steps(manifest, [launch])]
    return max([launch.gpus, *by_steps])
