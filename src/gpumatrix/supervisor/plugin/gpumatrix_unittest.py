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
import traceback
import unittest
from collections import Counter
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Iterator

if TYPE_CHECKING:
    from gpumatrix.supervisor.plugin import (
        gpumatrix_connection,
        gpumatrix_discovery,
        gpumatrix_patches,
        gpumatrix_unittest_events,
    )
else:
    sys.path.insert(0, os.path.dirname(__file__))  # also under python -I
    import gpumatrix_connection
    import gpumatrix_discovery
    import gpumatrix_patches
    import gpumatrix_unittest_events

    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

_NAME = "_gpumatrix_name"  # an attribute of each chosen test
_STAND_IN = re.compile(r"^unittest\.loader\.(_FailedTest|ModuleSkipped)\.")  # for a module that was not loaded
_RUNS_ITSELF = re.compile(rb"^[^#\n]*(\bunittest\.main\(|TestRunner\()|^from unittest import .*\bmain\b", re.MULTILINE)


def main(words: list[str]) -> None:
    settings = json.loads(os.environ.pop("GPUMATRIX_UNITTEST"))
    gpumatrix_connection.allow_stacks(settings)
    faulthandler.enable()
    send, exits_by_unittest = gpumatrix_connection.connect(settings), False
    gpumatrix_connection.explain_status_at_exit(send, lambda: exits_by_unittest)
    events = gpumatrix_unittest_events.UnittestEvents(send)
    _install_hooks(events, settings)
    try:
        _run_command_line(words)
    except SystemExit as error:
        exits_by_unittest = _is_from_unittest(error)
        if not settings["list_only"]:  # unittest takes a run without tests for an error
            raise
    except Exception as error:
        events.end_by(error)
        raise


def _is_from_unittest(error: SystemExit) -> bool:
    """Says whether unittest has chosen the status, and no script has had a look at it on the way."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    others = [frame for frame in frames if frame.f_globals is not globals()]
    has_handler = any("SystemExit" in frame.f_code.co_names for frame in others)
    return frames[-1].f_globals["__name__"] == "unittest.main" and error.__context__ is None and not has_handler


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


def _install_hooks(events: gpumatrix_unittest_events.UnittestEvents, settings: dict[str, Any]) -> None:
    """Hooks into TestSuite, through which every runner goes, to choose the tests and hear of their results."""
    hooks = Hooks(events, TestSelector(settings))
    gpumatrix_patches.around(unittest.TestSuite, "run", hooks.run)
    gpumatrix_patches.around(unittest.TestSuite, "_handleModuleFixture", hooks.change_module)
    gpumatrix_patches.around(unittest.TestSuite, "_handleModuleTearDown", hooks.tear_down_module)
    gpumatrix_patches.around(unittest.TestSuite, "_handleClassSetUp", hooks.set_up_class)
    gpumatrix_patches.around(unittest.TestSuite, "_tearDownPreviousClass", hooks.tear_down_class)
    gpumatrix_patches.around(unittest.TestLoader, "_find_test_path", gpumatrix_discovery.find_test_path)
    gpumatrix_patches.fail_bodies_that_never_run()


class TestSelector:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.only_lists: bool = settings["list_only"]
        self._skip: dict[str, str] = settings["skip"]
        part: dict[str, list[str]] = {"tests": [], "others": [], "broken": []}
        if settings["selection_file"]:
            with open(settings["selection_file"], "rb") as file:
                part = json.load(file)
        self._wanted, self._others, self._broken = set(part["tests"]), set(part["others"]), set(part["broken"])
        self._uses: Counter[str] = Counter()

    def name(self, test: Any) -> str:
        """A test may be there several times, as with another communicator in each."""
        name = _in_own_module(_STAND_IN.sub("", test.id()))
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name} ({self._uses[name]})"

    def is_left_out(self, test: Any, name: str) -> bool:
        """A part is known by the others: a script may start a second runner, whose tests nobody has heard of."""
        if _STAND_IN.match(test.id()):  # no filter can tell what it would have had, and other ranks may have loaded it
            return name in self._others and not any(each.startswith(f"{name}.") for each in self._wanted)
        if self._wanted and not self._others and name not in self._wanted:  # nobody has heard of any other
            return True
        return name in self._others or self.why_skipped(name) == "" or bool(self._broken & {*suites_of(test)})

    def why_skipped(self, name: str) -> str | None:
        """The reason of a test's waiver, or an empty text where the filter does not select the test."""
        return next((reason for pattern, reason in self._skip.items() if re.fullmatch(pattern, name, re.DOTALL)), None)


def _has_failed_import(suite: Any) -> bool:
    if type(suite).__name__ == "_FailedTest":
        return True
    return any(map(_has_failed_import, getattr(suite, "_tests", ())))


def _described(suite: Any) -> Iterator[str]:
    """Yields each test's name, with whether a decorator skips it."""
    if isinstance(suite, unittest.TestCase):
        owners = (type(suite), getattr(type(suite), suite._testMethodName, None))
        skips = [getattr(each, "__unittest_skip__", False) for each in owners]
        yield f"{type(suite).__qualname__}.{suite._testMethodName} {skips}"
    for each in getattr(suite, "_tests", ()):
        yield from _described(each)


class Hooks:
    def __init__(self, events: gpumatrix_unittest_events.UnittestEvents, selector: TestSelector) -> None:
        self._events, self._selector = events, selector
        self._result: Any = None  # of the run that we follow. A test may run a suite of its own, with another.
        self._next: Any = None  # the test for which the module is changing

    def run(self, original: Any, suite: Any, result: Any, *rest: Any, **options: Any) -> Any:
        if self._result is not None:
            return original(suite, result, *rest, **options)
        gpumatrix_connection.end_collection(_described(suite), has_errors=_has_failed_import(suite))
        self._choose(suite)
        self._result = result
        self._listen_to(result)
        try:
            returned = original(suite, result, *rest, **options)
        finally:
            self._result = None
        self._events.end_run()
        return returned

    def _choose(self, suite: Any) -> None:
        listed, waived, kept = [], {}, set()
        for test in _tests_in(suite):
            name = self._selector.name(test)
            if self._selector.is_left_out(test, name):
                continue
            listed.append(name)
            if reason := self._selector.why_skipped(name):
                waived[name] = reason
            elif not self._selector.only_lists:
                setattr(test, _NAME, name)
                kept.add(id(test))
        _keep(suite, kept)
        self._events.start_run(listed, waived)

    def _listen_to(self, result: Any) -> None:
        """The runner's own result goes on working, and prints what it always does."""
        if getattr(result, _NAME, None):
            return
        setattr(result, _NAME, True)
        listeners = {"startTest": self._start_test, **self._events.listeners}
        for method, listener in listeners.items():
            if hasattr(result, method):
                gpumatrix_patches.around(result, method, _first(listener))

    def _start_test(self, test: Any) -> None:
        self._begin(test)
        self._events.enter()

    def _begin(self, test: Any) -> None:
        if not hasattr(test, _NAME):  # a suite has made it as it ran
            setattr(test, _NAME, self._selector.name(test))
        self._events.begin(getattr(test, _NAME), test)

    def change_module(self, original: Any, suite: Any, test: Any, result: Any) -> None:
        """Wraps the step that tears the last module down, and then sets up the next."""
        if result is self._result:
            self._next = test
        original(suite, test, result)

    def tear_down_module(self, original: Any, suite: Any, result: Any) -> None:
        with self._tearing_down(result, "tearDownModule", 0):
            original(suite, result)
        if result is self._result and self._next is not None:
            self._begin(self._next)
            self._events.set_up(suites_of(self._next)[0])

    def tear_down_class(self, original: Any, suite: Any, test: Any, result: Any) -> None:
        if getattr(result, "_previousTestClass", None) is type(test):
            return
        with self._tearing_down(result, "tearDownClass", 1):
            original(suite, test, result)

    @contextmanager
    def _tearing_down(self, result: Any, method: str, level: int) -> Iterator[None]:
        last_class = getattr(result, "_previousTestClass", None) if result is self._result else None
        if last_class:
            self._events.tear_down(f"{method} ({_suites_of_class(last_class)[level]})")
        yield
        if last_class:
            self._events.tear_down(None)

    def set_up_class(self, original: Any, suite: Any, test: Any, result: Any) -> None:
        if result is not self._result:
            original(suite, test, result)
            return
        self._next = None
        self._begin(test)
        if getattr(result, "_previousTestClass", None) is not type(test):
            self._events.set_up(suites_of(test)[1])
        original(suite, test, result)
        self._events.end_set_up(suites_of(test))


def suites_of(test: Any) -> tuple[str, str]:
    """The keys of the set-ups that it needs: its module's and its class's."""
    return _suites_of_class(type(test))


def _suites_of_class(kind: type) -> tuple[str, str]:
    return kind.__module__, f"{kind.__module__}.{kind.__qualname__}"


def _first(listener: Callable[..., None]) -> Callable[..., Any]:
    def hook(original: Any, *arguments: Any, **named: Any) -> Any:
        listener(*arguments, *named.values())
        return original(*arguments, **named)

    return hook


def _in_own_module(name: str) -> str:
    """A test has one name, whether its file is run as a script or is imported."""
    if not name.startswith("__main__."):
        return name
    script = sys.modules["__main__"]
    module = script.__spec__.name if script.__spec__ else os.path.splitext(os.path.basename(script.__file__ or ""))[0]
    return name.replace("__main__", module, 1)


def _tests_in(suite: Any) -> Iterator[Any]:
    for member in suite:
        if isinstance(member, unittest.BaseTestSuite):
            yield from _tests_in(member)
        elif member is not None:  # as one that has run becomes
            yield member


def _keep(suite: Any, kept: set[int]) -> None:
    """The suites stay, as one of the user's own may do something around its tests."""
    suite._tests[:] = [each for each in suite if isinstance(each, unittest.BaseTestSuite) or id(each) in kept]
    for member in suite:
        if isinstance(member, unittest.BaseTestSuite):
            _keep(member, kept)


if __name__ == "__main__":
    main(sys.argv[1:])
