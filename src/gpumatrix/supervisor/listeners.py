"""Has each rank tell of its tests as they run: one function for each framework that can, and their table."""

from __future__ import annotations

import json
import linecache
import os
import socket
from contextlib import suppress
from typing import Callable, NamedTuple

from . import stacks
from .events import TestEvent
from .gtest_stream import GtestStream
from .loop import Loop, Reader, by_line
from .protocol import Job

_PLUGIN_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "plugin")


class Listening(NamedTuple):
    """What a listener has to work with, for one rank."""

    job: Job
    rank: int
    env: dict[str, str]  # that of every rank
    scratch: str  # a folder that the ranks share
    report: str  # where the rank is to write its JUnit XML
    loop: Loop
    tell: Callable[[TestEvent], None]


class Additions(NamedTuple):
    """To the rank's command."""

    arguments: list[str]
    variables: dict[str, str]


def listen_to_gtest(to: Listening) -> Additions:
    def source_line(file: str, line: int) -> str:
        with suppress(SyntaxError, ValueError):  # not UTF-8
            return linecache.getline(os.path.join(to.job["cwd"], file), line)
        return ""

    def on_connection() -> Reader:
        stream = GtestStream(source_line)

        def on_line(line: bytes) -> None:
            for event in stream.feed(line):
                to.tell(event)

        return by_line(on_line)

    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    to.loop.listen(server, on_connection)
    _, port = server.getsockname()
    return Additions([f"--gtest_output=xml:{to.report}", f"--gtest_stream_result_to=127.0.0.1:{port}"], {})


def listen_to_pytest(to: Listening) -> Additions:
    def on_line(line: bytes) -> None:
        with suppress(ValueError):  # a rank may die in the middle of a line
            to.tell(json.loads(line))

    address = f"{to.scratch}/pytest-{to.rank}"
    to.loop.listen_at(address, lambda: by_line(on_line))
    settings = {
        "socket": address,
        "scratch": to.scratch,
        "supervisor": os.getpid(),
        "signal": stacks.PYTHON_SIGNAL,
        "skip": to.job["skip"],
    }
    arguments = [
        *("-p", "gpumatrix_pytest", "-o", f"cache_dir={to.scratch}/cache-{to.rank}", "-o", "junit_family=legacy"),
        *(f"--junitxml={to.report}", f"--basetemp={to.scratch}/t{to.rank}"),
    ]
    path = os.pathsep.join(filter(None, (to.env.get("PYTHONPATH"), _PLUGIN_FOLDER)))
    return Additions(arguments, {"GPUMATRIX_PYTEST": json.dumps(settings), "PYTHONPATH": path})


LISTENERS = {"gtest": listen_to_gtest, "pytest": listen_to_pytest}
