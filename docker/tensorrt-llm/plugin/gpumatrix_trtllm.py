"""A pytest plugin: it hands a launch's entries to upstream's conftest, and checks which package the tests import."""

import importlib.util
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpumatrix")
    group.addoption("--entry", action="append", default=[], help="an id to write into the file of --test-list")
    group.addoption("--package-origin", help="a file that names the folder from which tensorrt_llm must come")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if entries := config.getoption("--entry"):
        Path(config.getoption("--test-list")).write_text("".join(f"{entry}\n" for entry in entries))


@pytest.hookimpl(hookwrapper=True)
def pytest_collection() -> Generator[None, Any, None]:
    """Lets an entry whose file or test is gone select nothing. pytest would call it a wrong command line."""
    outcome = yield
    error = outcome.excinfo and outcome.excinfo[1]
    if isinstance(error, pytest.UsageError) and "not found" in str(error):
        print(error)
        outcome.force_result(None)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Checks the package before every test, since any conftest or earlier test may have changed Python's path."""
    wanted = Path(item.config.getoption("--package-origin")).read_text()
    if (found := package_folder()) != wanted:
        pytest.fail(
            f"the tests import tensorrt_llm from {found}, and not from {wanted}; "
            "keep the other one off sys.path and PYTHONPATH",
            pytrace=False,
        )


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item) -> bool | None:
    """Keeps pytest-timeout's timer unset: an entry's limit is the launch's test-timeout, which also takes stacks."""
    return True if item.config.getoption("--entry") else None


def package_folder() -> str:
    module = sys.modules.get("tensorrt_llm")
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec("tensorrt_llm")
    return os.path.dirname(os.path.realpath(spec.origin)) if spec and spec.origin else "nowhere"
