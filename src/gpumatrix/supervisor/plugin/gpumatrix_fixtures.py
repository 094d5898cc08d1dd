"""Tells the failures of pytest's shared fixtures from those of the tests, to which pytest gives them.

What it learns travels on pytest's reports, so that it also arrives from xdist's workers.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Callable, Generator

import pytest
from _pytest.fixtures import FixtureDef

if TYPE_CHECKING:
    from gpumatrix.supervisor.events import Problem, RankEvent
    from gpumatrix.supervisor.plugin import gpumatrix_patches, gpumatrix_problems
else:
    import gpumatrix_patches
    import gpumatrix_problems

_NO_FAILURES = (pytest.skip.Exception, pytest.xfail.Exception, pytest.exit.Exception, KeyboardInterrupt)


def suite_of(item: Any, fixture: Any) -> str | None:
    """A key that the tests share which get this fixture from one set-up. None for a fixture of each test."""
    kinds = {"class": pytest.Class, "module": pytest.Module, "package": pytest.Package, "session": pytest.Session}
    if fixture.scope not in kinds:
        return None
    holder = item.getparent(kinds[fixture.scope]) or item.session
    parameter = item.callspec.indices.get(fixture.argname) if hasattr(item, "callspec") else None
    return f"{holder.nodeid} {fixture.baseid} {fixture.argname} {parameter}"


class SharedFixtures:
    def __init__(self, send: Callable[[RankEvent], None], is_worker: bool) -> None:
        self._send = send
        self._item: Any = None
        self._suites: list[str] = []  # that are being set up: one fixture may ask for another
        self._set_up_errors: dict[int, tuple[BaseException, str]] = {}  # by id, with the suite
        self._tear_down_errors: dict[int, BaseException] = {}  # by id
        self._unsent: list[Problem] = []
        self._report: Callable[[Problem], None] = self._unsent.append if is_worker else send
        gpumatrix_patches.around(FixtureDef, "finish", self._finish_fixture)
        gpumatrix_patches.around(pytest.Collector, "addfinalizer", self._add_finalizer)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: Any) -> None:
        self._item = item

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        suite = self._item and suite_of(self._item, fixturedef)
        if not suite:
            yield
            return
        self._suites.append(suite)
        self._send({"event": "setting-up", "suite": suite, "name": None})
        outcome = yield
        if outcome.excinfo and not isinstance(outcome.excinfo[1], _NO_FAILURES):  # pytest raises it again for each test
            self._set_up_errors.setdefault(id(outcome.excinfo[1]), (outcome.excinfo[1], suite))
        self._suites.pop()
        self._send({"event": "setting-up", "suite": self._suites[-1] if self._suites else None, "name": None})

    def _finish_fixture(self, original: Any, fixture: Any, request: Any) -> None:
        if fixture.scope == "function" or getattr(fixture, "cached_result", None) is None:
            original(fixture, request)
        else:
            name = "::".join(filter(None, [fixture.baseid.lstrip("."), fixture.argname]))
            self._tear_down(name, lambda: original(fixture, request))

    def _add_finalizer(self, original: Any, node: Any, finalizer: Any) -> None:
        is_of_fixture = isinstance(getattr(getattr(finalizer, "func", None), "__self__", None), FixtureDef)
        original(node, finalizer if is_of_fixture else lambda: self._tear_down(node.nodeid or "session", finalizer))

    def _tear_down(self, name: str, finalizer: Callable[[], None]) -> None:
        name = f"{name} (tear-down)"
        self._send({"event": "tearing-down", "name": name})
        try:
            finalizer()
        except _NO_FAILURES:
            raise
        except BaseException:
            for error in _leaves(sys.exc_info()[1]):
                if id(error) not in self._tear_down_errors:
                    self._tear_down_errors[id(error)] = error
                    problem = gpumatrix_problems.of_error(name, (type(error), error, error.__traceback__))
                    self._report({**problem, "shared": "tear-down"})
            raise
        finally:
            self._send({"event": "tearing-down", "name": None})

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        outcome = yield
        if not call.excinfo or outcome.excinfo:
            return
        report, error = outcome.get_result(), call.excinfo.value
        if id(error) in self._set_up_errors:
            report.gpumatrix_broken_suite = self._set_up_errors[id(error)][1]
        if all(id(each) in self._tear_down_errors for each in _leaves(error)):
            report.gpumatrix_is_of_tear_down = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._unsent:
            report.gpumatrix_problems = list(self._unsent)
            self._unsent.clear()


def _leaves(error: Any) -> list[BaseException]:
    """The errors in a group of exceptions, or else the error itself."""
    if not type(error).__name__.endswith("ExceptionGroup"):
        return [error]
    return [leaf for each in error.exceptions for leaf in _leaves(each)]
