"""Works out which folders of the host a workspace's containers get."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpumatrix.environment import variables
from gpumatrix.environment.conda import tools
from gpumatrix.errors import Unavailable
from gpumatrix.runtime.base import Bind
from gpumatrix.store.paths import cache
from gpumatrix.workspace.folders import Workspace
from gpumatrix.workspace.links import MOST_ENTRIES, LinkSearch


def binds_for(workspace: Workspace, results: Sequence[Path], required: Sequence[Path]) -> list[Bind]:
    """Returns all binds, also for the sessions' `results` and for the paths that their launches have `required`."""
    context, project = workspace.context, workspace.context.project
    if not context.runtime.isolated:
        return []
    binds = [Bind(project.root, str(project.root))]
    if workspace.values["source"] == str(project.source) and workspace.repository != project.source:
        binds.insert(0, Bind(workspace.repository, str(workspace.repository)))  # `..` leads where it does on the host
    if project.models and project.models.exists():
        binds.append(Bind(project.models, str(project.models)))
    for folder in (workspace.tree, workspace.ccache, workspace.bytecode, workspace.lasting, *results):
        binds.append(Bind(folder, str(folder), writable=True))
    is_writable = project.manifest.project.source != "read-only"
    binds.append(Bind(workspace.source, workspace.values["source"], writable=is_writable))
    if locks := context.local_machine.gpu_locks:
        binds.append(Bind(locks.folder, str(locks.folder), writable=True, optional=True))
    binds.append(Bind(tools.home(), str(tools.address()), optional=True))
    binds += _declared_binds(workspace)
    binds = [*_binds_for_pip(workspace, binds), *binds]
    return [*_linked_binds(workspace, binds, required), *binds]


def _declared_binds(workspace: Workspace) -> list[Bind]:
    for origin, target, point, writable in workspace.mounts:
        if not origin.exists() and not (writable or origin.is_relative_to(cache())):
            raise Unavailable(f"container.mounts: {origin} does not exist; create it, or correct 'from'")
        # Docker would create missing folders as root, or fail to inside a read-only mount.
        if not origin.exists():
            origin.mkdir(parents=True)
        if origin.is_dir() and target.is_relative_to(workspace.values["source"]):
            point.mkdir(parents=True, exist_ok=True)
    return [Bind(mount.origin.resolve(), str(mount.target), mount.writable) for mount in workspace.mounts]


def _binds_for_pip(workspace: Workspace, binds: list[Bind]) -> list[Bind]:
    """Returns binds for the local indexes and wheels that no other bind shows."""
    requirements = workspace.wanted.requirements
    if not requirements:
        return []
    places = [*requirements.folders, *variables.local_indexes(requirements.options), *requirements.archives]
    added: list[Bind] = []
    for path in places:
        if path.exists() and not any(path.is_relative_to(bind.target) for bind in (*binds, *added)):
            added.append(Bind(path.resolve(), str(path), optional=True))
    return added


def _linked_binds(workspace: Workspace, binds: list[Bind], required: Sequence[Path]) -> list[Bind]:
    """Returns binds for the targets of links. Models are often links to a shared disk or to a download cache."""
    links, models = LinkSearch(binds), workspace.context.project.models
    for path in (Path(os.path.normpath(each)) for each in required):
        if models and path.is_relative_to(models):
            links.require(path)
        else:  # where it leads into the system, the image may have that file
            links.search(path)
    for bind in binds:
        if models and bind.source.is_relative_to(models) and not links.search(Path(bind.target)):
            workspace.context.note_once(
                f"only {MOST_ENTRIES} entries of {models} were searched for links that lead out of it; "
                "name a launch's models in its `requires` to have them searched for certain"
            )
    return links.binds()
