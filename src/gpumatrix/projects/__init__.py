"""Finds the project. The built-in ones here are the only code that knows what is being tested."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.manifest import FILE_NAME, read_manifest, read_waivers
from gpumatrix.manifest.tables import Image
from gpumatrix.projects.project import Project
from gpumatrix.store.paths import bundled

__all__ = ["Project", "for_checkout", "load_project"]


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
        project = for_checkout(source.expanduser().resolve(), models)
    else:
        root = _root(folder)
        project = Project(read_manifest(root / FILE_NAME), root, root, models)
    manifest = project.manifest
    for path in waivers:
        manifest = replace(manifest, waivers=manifest.waivers + read_waivers(path))
    if image:
        manifest = replace(manifest, image=Image(name=image))
    return replace(project, manifest=manifest)


def for_checkout(source: Path, models: Path | None) -> Project:
    """The project that --source selects."""
    from gpumatrix.projects import tensorrt_llm

    return tensorrt_llm.load(source, models)


def _root(folder: Path | None) -> Path:
    if folder is None:
        return Path.cwd() if Path(FILE_NAME).exists() else bundled()
    if not folder.expanduser().is_dir():
        raise UsageError(f"-C {str(folder)!r} is not a folder; name the folder that holds {FILE_NAME}")
    return folder.expanduser().resolve()
