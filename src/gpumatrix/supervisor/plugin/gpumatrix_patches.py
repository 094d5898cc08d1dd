"""Changes to the test frameworks for which they have no hook."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import unittest
from fnmatch import fnmatch
from typing import Any, Callable

_HAS_TEST_CLASS = re.compile(rb"^\s*class \w+\((?!object\))\w", re.MULTILINE)
_OF_OTHER_PROJECTS = {".git", "pyproject.toml", "setup.py", "pyvenv.cfg", "conda-meta", "CMakeCache.txt"}


def around(owner: Any, method: str, hook: Callable[..., Any]) -> None:
    """Has the hook called in the method's place. It gets the method itself, before its arguments."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments, **options: hook(original, *arguments, **options))


def fail_bodies_that_never_run() -> None:
    """unittest passes a test with `yield`, or with `async def` in a plain TestCase, although a call runs none of it."""
    around(unittest.TestCase, "_callTestMethod", _call_test_method)
    around(unittest.TestCase, "__call__", _call_test)


def _call_test_method(original: Any, test: Any, method: Any) -> None:
    @functools.wraps(method)
    def checked() -> Any:
        returned = method()
        if inspect.iscoroutine(returned):
            returned.close()
            test.fail("its body never ran: an `async def` test needs a class such as IsolatedAsyncioTestCase")
        if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            test.fail("its body never ran, because it has a `yield`")
        return returned

    original(test, checked)


def _call_test(original: Any, test: Any, *arguments: Any, **options: Any) -> Any:
    """IsolatedAsyncioTestCase calls its tests in a way of its own. Importing it here would load asyncio."""
    method = getattr(test, test._testMethodName, None)
    has_yield = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
    if has_yield and hasattr(test, "asyncSetUp"):
        test._callTestMethod = functools.partial(unittest.TestCase._callTestMethod, test)  # type: ignore[attr-defined]
    return original(test, *arguments, **options)


def discover_in_all_folders() -> None:
    """unittest's discovery silently passes over the tests in a folder without __init__.py."""
    around(unittest.TestLoader, "_find_test_path", _find_test_path)


def _find_test_path(original: Any, loader: Any, path: str, pattern: str, *rest: Any) -> tuple[Any, bool]:
    if os.path.isdir(path) and not os.path.exists(f"{path}/__init__.py") and _holds_tests(path, pattern):
        sys.path.append(path)
        return None, True
    found: tuple[Any, bool] = original(loader, path, pattern, *rest)
    return found


def _holds_tests(folder: str, pattern: str) -> bool:
    names = os.listdir(folder) if os.access(folder, os.R_OK) and not os.path.islink(folder) else []
    if "." in os.path.basename(folder) or os.path.basename(folder) == "build" or _OF_OTHER_PROJECTS.intersection(names):
        return False
    for name in names:
        path = os.path.join(folder, name)
        if os.path.isdir(path) and _holds_tests(path, pattern):
            return True
        if fnmatch(name, pattern) and name.endswith(".py") and os.path.isfile(path):
            with open(path, "rb") as file:
                if _HAS_TEST_CLASS.search(file.read()):
                    return True
    return False
