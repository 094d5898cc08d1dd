"""Has unittest's discovery load the tests in folders without __init__.py, which it would silently pass over."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import unittest.loader
from fnmatch import fnmatch
from typing import Any, Iterator

_HAS_TEST_CLASS = re.compile(rb"^\s*class \w+\(\s*(?!object\))\w|^def load_tests\b", re.MULTILINE)
_OF_OTHER_PROJECTS = {".git", "pyproject.toml", "setup.py", "pyvenv.cfg", "conda-meta", "CMakeCache.txt"}
_stand_ins: Any = unittest.loader  # which makes a test of a module that fails or skips


def find_test_path(original: Any, loader: Any, path: str, pattern: str, *rest: Any) -> tuple[Any, bool]:
    """Returns the tests at one path, and whether unittest is to enter it."""
    if os.path.isdir(path) and not os.path.exists(f"{path}/__init__.py"):
        return loader.suiteClass([_load(loader, file, pattern) for file in _test_files(path, pattern)]), False
    found: tuple[Any, bool] = original(loader, path, pattern, *rest)
    return found


def _test_files(top: str, pattern: str) -> Iterator[str]:
    for folder, folders, files in os.walk(top):
        name = os.path.basename(folder)
        is_copy = name == "build" and any(each.startswith("lib") for each in folders)  # as setuptools makes it
        if name.startswith(".") or is_copy or _OF_OTHER_PROJECTS.intersection([*folders, *files]):
            folders.clear()
            continue
        folders.sort()
        paths = [os.path.join(folder, each) for each in sorted(files) if fnmatch(each, pattern)]
        yield from (path for path in paths if path.endswith(".py") and os.path.isfile(path) and _has_tests(path))


def _has_tests(path: str) -> bool:
    with open(path, "rb") as file:
        return _HAS_TEST_CLASS.search(file.read()) is not None


def _load(loader: Any, path: str, pattern: str) -> Any:
    name = loader._get_name_from_path(path)
    try:
        return loader.loadTestsFromModule(_import(name, path), pattern=pattern)
    except unittest.SkipTest as skip:
        return _stand_ins._make_skipped_test(name, skip, loader.suiteClass)
    except (Exception, SystemExit):
        return _stand_ins._make_failed_import_test(name, loader.suiteClass)[0]


def _import(name: str, path: str) -> Any:
    """Imports a file by its path, since its folder may have the name of some other package, such as `io`.

    It may import its neighbours by their bare names, which other folders may have too.
    """
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    folder, known = os.path.dirname(path), set(sys.modules)
    sys.path.insert(0, folder)
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(folder)
        sys.path.append(folder)  # for what the tests import as they run
        for neighbour in set(sys.modules) - known:
            if getattr(sys.modules[neighbour], "__file__", None) == f"{folder}/{neighbour}.py":
                del sys.modules[neighbour]
    return module
