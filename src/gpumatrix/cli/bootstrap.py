"""Lets the noxfile of a checkout run gpumatrix where only nox is installed."""

import subprocess
import sys
import tomllib
from collections.abc import Callable
from functools import cache as once
from importlib.util import find_spec
from pathlib import Path

from gpumatrix.errors import Unavailable
from gpumatrix.store.locks import Lock, entry_lock
from gpumatrix.store.paths import bundled, cache, digest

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
