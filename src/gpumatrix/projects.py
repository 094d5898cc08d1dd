"""Finds the project that the arguments choose. This is the one place that registers the built-in one of --source.

The noxfile loads this module too, so it needs only the standard library.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpumatrix.argument_types import path
from gpumatrix.errors import UsageError
from gpumatrix.manifest import FILE_NAME, read_manifest, read_waivers
from gpumatrix.manifest.axes import with_one_image
from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix.project import Project
from gpumatrix.store.paths import bundled
from gpumatrix.tensorrt_llm.options import CheckoutOptions

__all__ = ["CheckoutOptions", "Project", "ProjectChoice", "add_project", "load_project", "project_from"]


def add_project(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("project")
    # Without a default, it leaves a -C in front of the command as it is.
    group.add_argument(
        "-C", dest="folder", type=path, metavar="DIR", default=argparse.SUPPRESS, help="the folder of gpumatrix.toml"
    )
    group.add_argument(
        "--source", type=path, metavar="DIR", help=f"{CheckoutOptions.title}: selects that built-in project"
    )
    group.add_argument("--models", type=path, metavar="DIR", help="the folder that {models} stands for")
    group.add_argument("--image", metavar="NAME", help="a ready image, in place of the project's")
    group.add_argument(
        "--waivers", type=path, metavar="FILE", action="append", default=[], help="a file of further [[waivers]]"
    )
    CheckoutOptions.add_arguments(parser)


class ProjectChoice(NamedTuple):
    """The options that choose the project, as `load_project` takes them."""

    folder: Path | None = None
    source: Path | None = None
    models: Path | None = None
    image: str | None = None
    waivers: Sequence[Path] = ()
    options: CheckoutOptions = CheckoutOptions()

    @staticmethod
    def from_arguments(given: argparse.Namespace) -> "ProjectChoice":
        options = CheckoutOptions.from_arguments(given)
        return ProjectChoice(given.folder, given.source, given.models, given.image, given.waivers, options)

    def arguments(self, joined: bool = False) -> tuple[str, ...]:
        """Returns the words that make this choice again. A `joined` option's value may start with a dash."""
        given = [("--source", self.source), ("--models", self.models), ("--image", self.image)]
        words = ["-C", str(self.folder)] if self.folder else []
        for flag, value in [*given, *(("--waivers", file) for file in self.waivers)]:
            if value:
                words += [f"{flag}={value}"] if joined else [flag, str(value)]
        return (*words, *self.options.arguments())


def project_from(arguments: argparse.Namespace) -> Project:
    return load_project(*ProjectChoice.from_arguments(arguments))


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
    own_waivers = (*(waiver for file in waivers for waiver in read_waivers(file)), *more_waivers)
    if source:
        from gpumatrix.tensorrt_llm.project import load_checkout  # late: it needs PyYAML

        options = options or CheckoutOptions()
        project = load_checkout(source.expanduser().resolve(), models, options, own_waivers, has_own_image=bool(image))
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
