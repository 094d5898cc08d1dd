"""A pytest plugin that fits a rank into its launch, and connects it to the supervisor.

Its folder goes on the ranks' PYTHONPATH, so every module there has our name in its own.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import json
import os
import re
import socket
from typing import TYPE_CHECKING, Any, Generator

import pytest

if TYPE_CHECKING:
    from gpumatrix.supervisor.events import RankEvent
    from gpumatrix.supervisor.plugin import gpumatrix_ports, gpumatrix_reporter
else:
    import gpumatrix_ports
    import gpumatrix_reporter

SETTINGS = json.loads(os.environ["GPUMATRIX_PYTEST"])
WORKER = os.environ.get("PYTEST_XDIST_WORKER")

PR_SET_PTRACER = 0x59616D61
_prctl = ctypes.CDLL(None).prctl


def allow_debuggers() -> None:
    """Under Yama every process must itself let the supervisor's gdb attach. No child inherits that."""
    _prctl(PR_SET_PTRACER, SETTINGS["supervisor"], 0, 0, 0)


allow_debuggers()
os.register_at_fork(after_in_child=allow_debuggers)

_stacks = os.open(f"{SETTINGS['scratch']}/python-{os.getpid()}", os.O_WRONLY | os.O_CREAT, 0o600)
faulthandler.register(SETTINGS["signal"], file=_stacks, all_threads=True)

_connection = socket.socket(socket.AF_UNIX)
atexit.register(_connection.close)
_owner = os.getpid()
if WORKER:
    os.dup2(2, 1)  # xdist throws its workers' stdout away
else:
    _connection.connect(SETTINGS["socket"])
if WORKER and os.environ.get("CUDA_VISIBLE_DEVICES"):
    # Before anything loads CUDA, or every worker would take the first GPU.
    _devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = _devices[int(WORKER[2:]) % len(_devices)]
if WORKER and not SETTINGS["own_port"]:
    os.environ["MASTER_PORT"] = str(gpumatrix_ports.reserve())


def tell(event: RankEvent) -> None:
    """xdist's workers say nothing, and neither does a forked child: their parent hears it all."""
    if not WORKER and os.getpid() == _owner:
        _connection.sendall(json.dumps(event).encode() + b"\n")


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: Any) -> Generator[None, Any, None]:
    """Before other plugins read their options."""
    options = config.option
    if not WORKER:
        _take_over_report(options)
        _share_seed(options)
        if SETTINGS["ranks"] > 1 or SETTINGS["alone"]:
            _turn_workers_off(options)
    yield


def _take_over_report(options: Any) -> None:
    if getattr(options, "xmlpath", None):
        path = os.path.abspath(os.path.expanduser(os.path.expandvars(options.xmlpath)))
        tell({"event": "report-wanted", "path": path})
    options.xmlpath = SETTINGS["report"]


def _share_seed(options: Any) -> None:
    """pytest-randomly and pytest-random-order would draw one for each rank."""
    seed = os.environ["GPUMATRIX_SEED"]
    if getattr(options, "randomly_seed", None) in ("default", "last"):
        options.randomly_seed = int(seed)
    if str(getattr(options, "random_order_seed", "")).startswith("default:"):
        options.random_order_seed = f"default:{seed}"


def _turn_workers_off(options: Any) -> None:
    if getattr(options, "numprocesses", None) or getattr(options, "tx", None):
        options.numprocesses, options.dist, options.distload, options.tx = 0, "no", False, []
        why = "every rank must run each test itself" if SETTINGS["ranks"] > 1 else "the tool must see each test"
        tell({"event": "note", "text": f"pytest's -n was turned off, because {why}"})


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(gpumatrix_reporter.Reporter(tell), "gpumatrix-reporter")
    if WORKER:
        config.pluginmanager.register(CrashFile(), "gpumatrix-crash-file")


class CrashFile:
    """xdist's workers share one log, in which their traces would mix. The supervisor adds these files to it."""

    def __init__(self) -> None:
        self.fd = os.open(f"{SETTINGS['scratch']}/crash-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def pytest_sessionstart(self) -> None:
        if faulthandler.is_enabled():
            faulthandler.enable(self.fd)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        os.ftruncate(self.fd, 0)
        os.write(self.fd, f"\ngpumatrix: a worker in {json.dumps(nodeid)}\n".encode())


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests() -> Generator[None, Any, None]:
    outcome = yield
    if outcome.excinfo and hasattr(outcome.excinfo[1], "path"):
        error = outcome.excinfo[1]
        problem = gpumatrix_reporter.problem_of(None, str(error)[:8000])
        problem["file"] = str(error.path)
        tell(problem)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: Any, items: list[Any]) -> Generator[None, Any, None]:
    for pattern, reason in SETTINGS["skip"].items():
        for item in items:
            if re.fullmatch(pattern, item.nodeid, re.DOTALL):
                item.add_marker(pytest.mark.skip(reason=reason))
    yield
    if SETTINGS["part"]:  # last, so that the order is that of the first attempt
        _keep_part(config, items)
    if SETTINGS["lists"] and getattr(config.option, "dist", None) == "loadgroup":
        items.clear()  # such tests depend on each other, and get their names only in the workers


def _keep_part(config: Any, items: list[Any]) -> None:
    with open(SETTINGS["part"], "rb") as file:
        part = json.load(file)
    tests, broken = set(part["tests"]), set(part["broken"])
    kept = {item: None for item in items if item.nodeid in tests and not (broken and broken & _suites(item))}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


def _suites(item: Any) -> set[str | None]:
    fixtures = item._fixtureinfo.name2fixturedefs if hasattr(item, "_fixtureinfo") else {}
    return {gpumatrix_reporter.suite_of(item, fixture) for definitions in fixtures.values() for fixture in definitions}


def pytest_runtest_logreport(report: Any) -> None:
    """Where the user has turned capturing on again, a sanitizer's report would be lost with a test that passes."""
    for title, text in report.sections:
        if title == f"Captured stderr {report.when}" and "Sanitizer: " in text and not WORKER:
            os.write(2, f"\n{text}\n".encode(errors="backslashreplace"))


class Labels:
    """Names each test in the log, as `-v` does, so that a sanitizer's report there is given to the right one."""

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        os.write(2, f"\n{nodeid} \n".encode(errors="backslashreplace"))


def pytest_collection_finish(session: Any) -> None:
    _tell_mpi_library()
    is_checked = SETTINGS["alone"] or "san.so" in _maps()
    if is_checked and getattr(session.config.option, "verbose", 0) < 1 and not WORKER:
        session.config.pluginmanager.register(Labels(), "gpumatrix-labels")


def pytest_sessionfinish() -> None:
    _tell_mpi_library()


def _tell_mpi_library() -> None:
    for library in set(re.findall(r"/.*/libmpi(?:ch\w*)?\.so[.\d]*", _maps())):
        tell({"event": "linked", "library": library})


def _maps() -> str:
    with open("/proc/self/maps", errors="replace") as maps:
        return maps.read()
