"""Lets the noxfile list the sessions and run gpumatrix where only nox is installed."""

import argparse
import json
import subprocess
import sys
import tomllib
from collections.abc import Callable
from functools import cache as once
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from gpumatrix.cli import report_error
from gpumatrix.errors import GpumatrixError, Unavailable, plural
from gpumatrix.matrix import Session, expand
from gpumatrix.projects import add_project, project_from
from gpumatrix.store.locks import Lock, entry_lock
from gpumatrix.store.paths import bundled, cache, digest, python_calling

_ZSTD = ("backports", "backports.zstd") if sys.version_info < (3, 14) else ()  # a parent must be found first
_MODULES = (
    "dependency_groups",
    "docker",
    "jinja2",
    "msgspec",
    "packaging",
    "pynvml",
    "rattler",
    "requests",
    "rich",
    "tree_sitter",
    "tree_sitter_bash",
    "yaml",
    *_ZSTD,
)


def python_with_dependencies(log: Callable[[str], None]) -> str:
    """Returns this Python if it has gpumatrix's dependencies, or else that of one environment for all sessions."""
    pyproject = bundled() / "pyproject.toml"
    if not pyproject.exists() or all(map(find_spec, _MODULES)):
        return sys.executable
    requirements = tomllib.loads(pyproject.read_text())["project"]["dependencies"]
    folder = cache() / "venvs" / digest(requirements, sys.version, sys.base_prefix)
    python, finished = str(folder / "bin/python"), folder / "finished"
    _keep_until_exit(folder).sign("nox")
    with entry_lock(folder.with_name(f"{folder.name}.install")) as lock:
        lock.wait()
        if not finished.exists():
            log(f"installing gpumatrix's dependencies in {folder}")
            # virtualenv comes with nox, and works where the distribution has split ensurepip off.
            create = [sys.executable, "-m", "virtualenv", "--quiet", "--clear", "--no-periodic-update", str(folder)]
            if subprocess.call(create) or subprocess.call([python, "-m", "pip", "install", "--quiet", *requirements]):
                raise Unavailable(
                    "cannot install gpumatrix's dependencies; check pip's index, or `pip install .` yourself"
                )
            finished.touch()
    return python


@once
def _keep_until_exit(folder: Path) -> Lock:
    """Locks the folder against `clean` while this process lives. Every run that uses it ends with this process."""
    lock = entry_lock(folder)
    lock.wait(alone=False)
    return lock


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
