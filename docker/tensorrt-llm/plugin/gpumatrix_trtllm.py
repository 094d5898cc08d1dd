"""A pytest plugin: it hands a launch's entries to upstream's conftest, and checks which package the tests import."""

import importlib.util
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import gpumatrix_trtllm_setup as setup
import pytest
from _pytest.mark.expression import Expression

_collected: set[str] = set()  # ids, before anything deselects them


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpumatrix")
    group.addoption("--entry", action="append", default=[], help="an id to write into the file of --test-list")
    group.addoption("--may-be-gone", action="append", default=[], help="an entry that a waive skips")
    group.addoption("--package-origin", help="a file that names the folder from which tensorrt_llm must come")
    group.addoption("--workers-by-gpu", help="JSON: the number of xdist's workers, by a GPU's name")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    options = early_config.known_args_namespace
    origin = Path(options.package_origin)
    package = Path(origin.read_text())
    setup.restore_binaries(origin.with_name("binaries"), package)
    setup.put_libraries_on_path(package)
    if options.workers_by_gpu and (workers := setup.worker_count(options.workers_by_gpu)) > 1:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        args += ["-n", str(workers)]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if workspace := config.getoption("--workspace", None):  # the sets of a split launch would empty each other's
        config.option.workspace = f"{workspace}-{os.urandom(4).hex()}"
    if (entries := config.getoption("--entry")) and (file := config.getoption("--test-list", None)):
        Path(file).write_text("".join(f"{entry}\n" for entry in entries))


def pytest_itemcollected(item: pytest.Item) -> None:
    _collected.add(item.nodeid)


@pytest.hookimpl(hookwrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, Any, None]:
    """Lets an entry whose file or test is gone select nothing. pytest would call it a wrong command line."""
    outcome = yield
    config, error = session.config, outcome.excinfo and outcome.excinfo[1]
    is_gone = isinstance(error, pytest.UsageError) and "not found" in str(error)
    if is_gone:
        print(error)
        outcome.force_result(None)
    if config.getoption("--test-list", None):
        known = _collected.union(config.getoption("--may-be-gone"))
        stale = [entry for entry in config.getoption("--entry") if entry not in known]
    else:
        stale = config.args if is_gone else []
    if config.option.keyword and not session.testsfailed:
        fail_those_that_match(config, stale)
    if Path(config.getoption("--package-origin")).with_name("has-all-gtests").exists():
        skip_the_build(config)


def fail_those_that_match(config: pytest.Config, stale: list[str]) -> None:
    """Under -k a launch may select nothing. An id that is gone must not pass for one that the filter leaves out."""
    for entry in stale:
        if Expression.compile(config.option.keyword).evaluate(lambda word, id=entry, **_: word.lower() in id.lower()):
            problem = f"the filter selects the entry {entry}, which is out of date; correct or remove it"
            config.hook.pytest_collectreport(report=pytest.CollectReport(entry, "failed", problem, []))


def skip_the_build(config: pytest.Config) -> None:
    """The conftest of cpp/ would build from nothing, while it holds GPUs, what gpumatrix has just built."""
    if os.environ.get("TLLM_BUILD_TYPE", "Release") == "Release":
        for plugin in config.pluginmanager.get_plugins():
            if "build_trt_llm" in getattr(plugin, "__dict__", ()):
                vars(plugin)["build_trt_llm"] = lambda *_, **__: None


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
