"""Gives a package that is imported from the source what only its build makes.

pytest and `python -m` put the source on the path, where it hides the installed package with its extensions.
gpumatrix copies this file to beside that package.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from typing import Sequence


class BuiltModules:
    def __init__(self, packages: Sequence[str], whole: Sequence[str]) -> None:
        """The packages in `whole` look for built files beside their modules, so only the installed ones can work."""
        self._packages, self._whole = packages, whole

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        parts = name.split(".")
        if parts[0] not in self._packages:
            return None
        built = PathFinder.find_spec(name, [os.path.join(os.path.dirname(__file__), *parts[:-1])])
        if not built or not built.loader:
            return None
        usual = PathFinder.find_spec(name, path)
        if not usual or isinstance(built.loader, ExtensionFileLoader):  # one in the source is from an earlier build
            return built
        if name not in self._whole or usual.origin == built.origin:
            return None
        if built.submodule_search_locations and usual.submodule_search_locations:
            built.submodule_search_locations += usual.submodule_search_locations  # for tests that are not installed
        return built


def install(packages: Sequence[str], whole: Sequence[str]) -> None:
    sys.meta_path.insert(0, BuiltModules(packages, whole))
    if whole:  # pytest finds a test in the source, and may then get its installed twin
        os.environ.setdefault("PY_IGNORE_IMPORTMISMATCH", "1")
