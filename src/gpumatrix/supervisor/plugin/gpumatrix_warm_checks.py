"""Gives warm start the moments at which it checks a pytest process, and the tests that this has collected."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gpumatrix.supervisor.plugin import gpumatrix_connection
else:
    import gpumatrix_connection


class WarmChecks:
    def __init__(self, is_worker: bool) -> None:
        self._is_worker = is_worker
        self._cases: Counter[str] = Counter()  # by their function, and by what skips them

    def pytest_itemcollected(self, item: Any) -> None:
        marks = (mark for mark in item.iter_markers() if mark.name in ("skip", "skipif", "xfail"))
        conditions = [(mark.name, [each for each in mark.args if isinstance(each, bool)]) for mark in marks]
        self._cases[f"{item.nodeid.partition('[')[0]} {conditions}"] += 1

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> None:
        tests = (f"{name} {count}" for name, count in self._cases.items())
        gpumatrix_connection.end_collection(tests, has_errors=bool(session.testsfailed))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._is_worker and (report.failed or report.when == "teardown"):  # it sends no events
            gpumatrix_connection.end_test(has_failed=report.failed)
