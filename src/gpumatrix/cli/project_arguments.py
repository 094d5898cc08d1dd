"""The arguments that choose the project. The noxfile reads them too, so they need only the standard library."""

import argparse

from gpumatrix.argument_types import path
from gpumatrix.projects import CheckoutOptions, Project, ProjectChoice, load_project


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


def project_choice(arguments: argparse.Namespace) -> ProjectChoice:
    options = CheckoutOptions.from_arguments(arguments)
    return ProjectChoice(
        arguments.folder, arguments.source, arguments.models, arguments.image, arguments.waivers, options
    )


def project_from(arguments: argparse.Namespace) -> Project:
    return load_project(*project_choice(arguments))
