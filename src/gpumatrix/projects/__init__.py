"""Finds the project. The built-in ones here are the only code that knows what is being tested."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.manifest import FILE_NAME, read_manifest, read_waivers
from gpumatrix.manifest.axes import with_one_image
from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix.checkout_options import CheckoutOptions
from gpumatrix.matrix.project import Project
from gpumatrix.store.paths import bundled

__all__ = ["Project", "for_checkout", "load_project"]


def load_project(
    folder: Path | None = None,
    source: Path | None = None,
    models: Path | None = None,
    image: str | None = None,
    waivers: Sequence[Path] = (),
    options: CheckoutOptions | None = None,
    more_waivers: Sequence[Waiver] = (),
) -> Project:
    """`source` selects the built-in project for that checkout; else `folder`, the working folder, or `reference`."""
    models = models and models.expanduser().resolve()
    own_waivers = (*(waiver for path in waivers for waiver in read_waivers(path)), *more_waivers)
    if source:
        project = for_checkout(source.expanduser().resolve(), models, options, own_waivers)
    elif options and (given := options.as_json()):
        raise UsageError(f"--{next(iter(given))} is for a TensorRT-LLM checkout; name one with --source")
    else:
        root = _root(folder)
        project = Project(read_manifest(root / FILE_NAME), root, root, models)
    manifest = replace(project.manifest, waivers=tuple(dict.fromkeys(project.manifest.waivers + own_waivers)))
    if image:
        manifest = with_one_image(manifest, image)
    return replace(project, manifest=manifest, own_waivers=own_waivers if source else manifest.waivers)


def for_checkout(
    source: Path, models: Path | None, options: CheckoutOptions | None = None, waivers: Sequence[Waiver] = ()
) -> Project:
    """The project that --source selects. `waivers` are those that the caller will add."""
    from gpumatrix.projects import tensorrt_llm

    return tensorrt_llm.load(source, models, options, waivers)


def _root(folder: Path | None) -> Path:
    if folder is None:
        return Path.cwd() if Path(FILE_NAME).exists() else bundled()
    if not folder.expanduser().is_dir():
        raise UsageError(f"-C {str(folder)!r} is not a folder; name the folder that holds {FILE_NAME}")
    return folder.expanduser().resolve()
