"""Describes a project's sessions for the noxfile, which may run where only nox is installed."""

import argparse
import json
import subprocess
import sys
from typing import NamedTuple

from gpumatrix.cli import report_error
from gpumatrix.cli.project_arguments import add_project, project_from
from gpumatrix.errors import GpumatrixError, plural
from gpumatrix.matrix import Session, expand
from gpumatrix.store.paths import python_calling


class NoxSession(NamedTuple):
    name: str
    description: str
    tags: list[str]


def parse_project_arguments(words: list[str]) -> argparse.Namespace:
    """Reads the words that choose the project, and leaves the others to `gpumatrix run`."""
    parser = argparse.ArgumentParser(prog="nox -s SESSION --", add_help=False, allow_abbrev=False)
    add_project(parser)
    return parser.parse_known_args(words, argparse.Namespace(folder=None))[0]


def nox_sessions(arguments: argparse.Namespace) -> list[NoxSession]:
    return [_described(session) for session in expand(project_from(arguments).manifest)]


def _described(session: Session) -> NoxSession:
    if session.unavailable:
        return NoxSession(session.name, f"Not available: {session.unavailable}", [])
    description = plural(len(session.launches), "launch")
    if session.gpus:
        description += f", up to {plural(session.gpus, 'GPU')}"
    return NoxSession(session.name, description, list(session.tags))


def nox_sessions_of_checkout(words: list[str]) -> list[NoxSession]:
    """Asks a Python that has gpumatrix's dependencies, since the project of --source needs them."""
    from gpumatrix.cli.bootstrap import python_with_dependencies

    python = python_with_dependencies(lambda text: print(f"gpumatrix: {text}", file=sys.stderr))
    child = subprocess.run([*python_calling(f"{__name__}:print_sessions", python), *words], stdout=subprocess.PIPE)
    if child.returncode:
        sys.exit(child.returncode)  # the child has said why
    return [NoxSession(*row) for row in json.loads(child.stdout)]


def print_sessions() -> None:
    """Answers `nox_sessions_of_checkout`. Unlike `gpumatrix list`, it includes the unavailable sessions."""
    try:
        print(json.dumps(nox_sessions(parse_project_arguments(sys.argv[1:]))))
    except (GpumatrixError, OSError) as error:
        sys.exit(report_error(error))
