"""Finds the project. This is the one place that registers the built-in project of --source."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import UsageError
from gpumatrix.manifest import FILE_NAME, read_manifest, read_waivers
from gpumatrix.manifest.axes import with_one_image
from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix.project import Project
from gpumatrix.store.paths import bundled
from gpumatrix.tensorrt_llm.options import CheckoutOptions

__all__ = ["CheckoutOptions", "Project", "ProjectChoice", "load_project"]


class ProjectChoice(NamedTuple):
    """The options that choose the project, as `load_project` takes them."""

    folder: Path | None = None
    source: Path | None = None
    models: Path | None = None
    image: str | None = None
    waivers: Sequence[Path] = ()
    options: CheckoutOptions = CheckoutOptions()


def load_project(
    folder: Path | None = None,
    source: Path | None = None,
    models: Path | None = None,
    image: str | None = None,
    waivers: Sequence[Path] = (),
    options: CheckoutOptions | None = None,
    more_waivers: Sequence[Waiver] = (),
) -> Project:
    """Loads the built-in project of the checkout `source`, or else the manifest in `folder`.

    Without either, it takes the manifest of the working folder, or else the reference project.
    """
    models = models and models.expanduser().resolve()
    own_waivers = (*(waiver for path in waivers for waiver in read_waivers(path)), *more_waivers)
    if source:
        from gpumatrix.tensorrt_llm.project import load_checkout  # late: it needs PyYAML

        project = load_checkout(source.expanduser().resolve(), models, options or CheckoutOptions(), own_waivers)
    elif options and (given := options.as_json()):
        raise UsageError(f"--{next(iter(given))} is for {options.title}; name one with --source")
    else:
        root = _root(folder)
        project = Project(read_manifest(root / FILE_NAME), root, root, models)
    manifest = replace(project.manifest, waivers=tuple(dict.fromkeys(project.manifest.waivers + own_waivers)))
    if image:
        manifest = with_one_image(manifest, image)
    return replace(project, manifest=manifest, own_waivers=own_waivers if source else manifest.waivers)


def _root(folder: Path | None) -> Path:
    if folder is None:
        return Path.cwd() if Path(FILE_NAME).exists() else bundled()
    if not folder.expanduser().is_dir():
        raise UsageError(f"-C {str(folder)!r} is not a folder; name the folder that holds {FILE_NAME}")
    return folder.expanduser().resolve()
