"""Keeps expected failures out of pytest's exit status, and finds out whether anything but the tests has set it."""

from __future__ import annotations

import inspect
import re
from typing import TYPE_CHECKING, Any, Generator

import pytest

if TYPE_CHECKING:
    from gpumatrix.supervisor.plugin import gpumatrix_patches
else:
    import gpumatrix_patches

_AFTER_THE_TESTS = ("pytest_runtestloop", "pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_INSTALLED = re.compile(r"/(site|dist)-packages/(?!.*conftest)|/gpumatrix_\w+\.py$")


class ExitStatus:
    def __init__(self, expected_failures: list[str]) -> None:
        self._expected_failures = expected_failures
        self._session: Any = None
        self._failed_reports = 0
        self._was_set = self._has_returned = False

    def pytest_sessionstart(self, session: Any) -> None:
        self._session = session

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        """Checks after the tests then run as they would after a pass. The failure's own event still counts."""
        if not report.failed or hasattr(report, "wasxfail"):  # pytest counts only the others
            return
        is_waived = any(re.fullmatch(pattern, report.nodeid, re.DOTALL) for pattern in self._expected_failures)
        if is_waived or str(report.longrepr).startswith("[XPASS(strict)]"):
            self._session.testsfailed -= 1
        else:
            self._failed_reports += 1

    def pytest_collectreport(self, report: Any) -> None:
        self._failed_reports += report.failed

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> Generator[None, Any, None]:
        """Notices any later assignment of the status, also one that leaves it at 1."""

        def set_attribute(original: Any, owner: Any, name: str, value: Any) -> None:
            self._was_set |= owner is session and name == "exitstatus"
            original(owner, name, value)

        gpumatrix_patches.around(type(session), "__setattr__", set_attribute)
        yield

    def note_return(self) -> None:
        """Notes that no hook has left pytest by an exception, such as SystemExit."""
        self._has_returned = True

    def is_explained(self) -> bool:
        session = self._session
        if not self._has_returned or session is None or self._was_set or session.testsfailed > self._failed_reports:
            return False
        # A project's own check may run only if the tests have passed.
        hooks = (hook for name in _AFTER_THE_TESTS for hook in getattr(session.config.hook, name).get_hookimpls())
        return all(_INSTALLED.search(getattr(inspect.getmodule(hook.function), "__file__", "")) for hook in hooks)
