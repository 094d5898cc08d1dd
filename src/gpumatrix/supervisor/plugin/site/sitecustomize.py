"""Has a command's unittest say that a subtest passed. Its own summary counts only the skipped ones.

Every Python that the command starts loads this file, so it imports nothing that Python has not loaded anyway.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _UnittestWatcher:
    """A finder that finds nothing. It waits for the import of unittest's runner, which follows that of its result."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "unittest.runner" and "unittest.result" in sys.modules:
            _watch_subtests(sys.modules["unittest.result"].TestResult)


def _watch_subtests(result_class: "Any") -> None:
    add_subtest, stop_run = result_class.addSubTest, result_class.stopTestRun

    def add(result: "Any", test: object, subtest: object, err: object) -> None:
        if err is None:
            result.gpumatrix_has_passed_subtest = True
        add_subtest(result, test, subtest, err)

    def stop(result: "Any") -> None:
        if hasattr(result, "gpumatrix_has_passed_subtest") and len(result.skipped) >= result.testsRun:
            os.write(2, b"\n[gpumatrix] some subtests passed\n")
        stop_run(result)

    result_class.addSubTest, result_class.stopTestRun = add, stop


def _load_the_next_of_this_name() -> None:
    here, own = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


sys.meta_path.insert(0, _UnittestWatcher)
_load_the_next_of_this_name()
