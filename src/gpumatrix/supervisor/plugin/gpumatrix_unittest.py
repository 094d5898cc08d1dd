"""Carries out a command line of Python that runs unittest, and follows whichever runner that starts.

Its arguments are those that would follow `python`: `-m unittest ...`, another module, or a script.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import re
import runpy
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpumatrix.supervisor.plugin import gpumatrix_connection, gpumatrix_unittest_events, gpumatrix_unittest_hooks
else:
    sys.path.insert(0, os.path.dirname(__file__))  # also under python -I
    import gpumatrix_connection
    import gpumatrix_unittest_events
    import gpumatrix_unittest_hooks

    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

_RUNS_ITSELF = re.compile(rb"^[^#\n]*(\bunittest\.main\(|TestRunner\()|^from unittest import .*\bmain\b", re.MULTILINE)


def main(words: list[str]) -> None:
    settings = json.loads(os.environ.pop("GPUMATRIX_UNITTEST"))
    gpumatrix_connection.allow_stacks(settings)
    faulthandler.enable()
    events = gpumatrix_unittest_events.UnittestEvents(gpumatrix_connection.connect(settings))
    gpumatrix_unittest_hooks.install(events, settings)
    try:
        _run_command_line(words)
    except SystemExit:
        if not settings["list_only"]:  # unittest takes a run without tests for an error
            raise
    except Exception as error:
        events.end_by(error)
        raise


def _run_command_line(words: list[str]) -> None:
    if not words[0].startswith("-m"):
        _run_script(words[0], words[1:])
        return
    module, *arguments = words[1:] if words[0] == "-m" else [words[0][2:], *words[1:]]
    sys.path.insert(0, os.getcwd())
    first, second, *_ = *arguments, "", ""
    if module == "unittest" and os.path.isabs(first) and first.endswith(".py"):
        _run_file(first, arguments[1:])
    elif module == "unittest" and first == "discover" and os.path.isabs(second):
        _run_module(module, _for_folder(second, arguments[2:]))
    else:
        _run_module(module, arguments)


def _run_file(path: str, arguments: list[str]) -> None:
    """Runs a file of tests. One that starts a runner itself runs as a script, for whatever else it does around that."""
    if not os.path.isfile(path):
        sys.exit(f"gpumatrix: cannot start {path}: there is no such file")
    top, module = _place_of(os.path.splitext(path)[0])
    with open(path, "rb") as file:
        runs_itself = _RUNS_ITSELF.search(file.read())
    if runs_itself and top == os.path.dirname(path):
        _run_script(path, arguments)
        return
    _make_importable(top, os.path.dirname(path))
    if runs_itself:
        _run_module(module, arguments)
    else:
        _run_module("unittest", [*arguments, module])


def _for_folder(path: str, arguments: list[str]) -> list[str]:
    """unittest's arguments. Where there is no such folder, the last part of the path is a dotted name."""
    if not os.path.isdir(path):
        name = os.path.basename(path)
        sys.path.insert(0, os.path.dirname(path))
        if not name.partition(".")[0] or not importlib.util.find_spec(name.partition(".")[0]):
            sys.exit(f"gpumatrix: cannot start {path}: there is no such folder, and no module {name}")
        if not (path := _folder_of(name)):
            return [*arguments, name]
    path = os.path.normpath(path)
    is_package = os.path.exists(f"{path}/__init__.py")
    if not is_package or any(each.startswith(("-t", "--top")) for each in arguments):
        return ["discover", path, *arguments]
    top, _ = _place_of(path)
    _make_importable(top, path)
    return ["discover", path, *arguments, "-t", top]


def _folder_of(name: str) -> str:
    """The folder of a package, or an empty text for any other name."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return ""
    return next(iter(spec.submodule_search_locations or ()), "") if spec else ""


def _place_of(path: str) -> tuple[str, str]:
    """The folder above its packages, and its dotted name from there."""
    top = os.path.dirname(path)
    while top != "/" and os.path.exists(f"{top}/__init__.py"):
        top = os.path.dirname(top)
    return top, os.path.relpath(path, top).replace("/", ".")


def _make_importable(top: str, folder: str) -> None:
    """Tests in a package may still import their neighbours by their bare names."""
    sys.path.insert(0, top)
    sys.path.append(folder)


def _run_script(path: str, arguments: list[str]) -> None:
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    sys.argv[:] = [path, *arguments]
    runpy.run_path(path, run_name="__main__")


def _run_module(module: str, arguments: list[str]) -> None:
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(sys.argv[1:])
