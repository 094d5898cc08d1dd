"""A project: a manifest, and the folders that it speaks of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.manifest import FILE_NAME, read_manifest, read_waivers
from gpumatrix.matrix import Session
from gpumatrix.paths import bundled
from gpumatrix.tables import Image, Manifest


@dataclass(frozen=True)
class Project:
    manifest: Manifest
    root: Path  # {project}: the project's own files
    source: Path  # {source}: the code under test
    models: Path | None = None
    check: Callable[[Sequence[Session]], None] | None = None  # may refuse sessions before anything is built


def load_project(
    folder: Path | None = None,
    source: Path | None = None,
    models: Path | None = None,
    image: str | None = None,
    waivers: Sequence[Path] = (),
) -> Project:
    """`source` selects the built-in project for that checkout; else `folder`, the working folder, or `reference`."""
    models = models and models.expanduser().resolve()
    if source:
        from gpumatrix.projects import for_checkout

        project = for_checkout(source.expanduser().resolve(), models)
    else:
        root = _root(folder)
        project = Project(read_manifest(root / FILE_NAME), root, root, models)
    extra = tuple(waiver for path in waivers for waiver in read_waivers(path))
    manifest = replace(project.manifest, waivers=project.manifest.waivers + extra)
    return replace(project, manifest=replace(manifest, image=Image(name=image)) if image else manifest)


def _root(folder: Path | None) -> Path:
    if folder is None:
        return Path.cwd() if Path(FILE_NAME).exists() else bundled()
    if not folder.expanduser().is_dir():
        raise UsageError(f"-C {str(folder)!r} is not a folder; name the folder that holds {FILE_NAME}")
    return folder.expanduser().resolve()
