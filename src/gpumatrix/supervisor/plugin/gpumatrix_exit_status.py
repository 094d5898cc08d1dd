"""Finds out whether pytest's exit status has any other source than the tests' results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generator

import pytest

if TYPE_CHECKING:
    from gpumatrix.supervisor.plugin import gpumatrix_patches
else:
    import gpumatrix_patches

_AFTER_THE_TESTS = ("pytest_runtestloop", "pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")


class ExitStatus:
    def __init__(self) -> None:
        self._session: Any = None  # once its tests have ended
        self._failed_reports = 0
        self._was_set = self._has_returned = False

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._failed_reports += report.failed and not hasattr(report, "wasxfail")  # as pytest counts them

    def pytest_collectreport(self, report: Any) -> None:
        self._failed_reports += report.failed

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> Generator[None, Any, None]:
        """Notices any later assignment of the status, also one that leaves it at 1."""

        def set_attribute(original: Any, owner: Any, name: str, value: Any) -> None:
            self._was_set |= owner is session and name == "exitstatus"
            original(owner, name, value)

        self._session = session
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
        return not any(hook.plugin_name.endswith("conftest.py") for hook in hooks)
