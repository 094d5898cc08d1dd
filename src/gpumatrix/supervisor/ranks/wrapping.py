"""Builds each rank's command: its program, inside the wrapper, sanitizer or debugger that the job asks for."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import struct
import sys
import termios
from contextlib import suppress
from typing import Any, Mapping

from .. import gdb, shell
from ..events import Screen
from ..frameworks import LISTENERS
from ..frameworks.python import PYTHON_SIGNAL
from ..launchers import LAUNCHERS, libraries
from ..loop import Loop
from ..protocol import Emitter, Job, Prompt
from ..sanitizers import SANITIZERS
from ..sanitizers.base import Sanitizer
from ..sanitizers.compiled_options import CompiledOptions

_KEEPING_STATUS = '"$@"; echo $? > "$0"'
_LAUNCHER_PATH = re.compile(r"(?<![^\s='\";(])/[^\s='\";()]*/mpi(?:exec|run)[.\w]*")
# They would end the other ranks while they wait for the person.
WITHOUT_WATCHDOGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


def sanitizer_of(job: Job, rank: int | None) -> Sanitizer | None:
    sanitizer = job["sanitizer"]
    if not sanitizer or rank is None or sanitizer["rank"] not in (None, rank):
        return None
    return SANITIZERS[sanitizer["tool"]]


def program(job: Job, env: dict[str, str]) -> list[str]:
    if job["shell"] is not None:
        return shell.command_line(job)
    listener = LISTENERS.get(job["framework"])
    name, *arguments = listener.command(job) if listener else job["argv"]
    no_python3 = name == "python3" and not shutil.which(name, path=env["PATH"])
    return [sys.executable if no_python3 else name, *arguments]


def shared_variables(job: Job, env: dict[str, str], sanitizers: CompiledOptions) -> dict[str, str]:
    variables = {}
    if job["launcher"] and sanitizers.replaces_malloc:
        variables.update(_unless_set(LAUNCHERS[job["launcher"]].for_sanitizers, env))
    if job["prompt"]:
        variables.update(WITHOUT_WATCHDOGS)
    return variables


def with_stand_ins(argv: list[str], stand_ins: Mapping[str, str]) -> list[str]:
    """Replaces the launcher where a command names it by its path, as CTest's do."""
    by_file = {os.path.realpath(program): script for program, script in stand_ins.items()}

    def replaced(found: re.Match[str]) -> str:
        return by_file.get(os.path.realpath(found[0]), found[0])

    return [_LAUNCHER_PATH.sub(replaced, word) for word in argv]


def _unless_set(defaults: Mapping[str, str], env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in defaults.items() if name not in env}


def start(job: Job, argv: list[str], rank: int, env: dict[str, str], scratch: str, output: str) -> dict[str, Any]:
    """What wrapper.py must know to start a rank: `argv`, `env` and more. `output` is the path of its terminal."""
    if rank == job["debugged_rank"]:
        return _debugged(job, argv, env)
    wrapper = job["wrappers"][rank] if job["wrappers"] else []
    sanitizer, stays = sanitizer_of(job, rank), job["prompt"] is not None or job.get("holds_endings", False)
    if not sanitizer or not job["sanitizer"]:
        return {"argv": shell.wrapped(job, argv, wrapper), "env": {}, "stays": stays}
    words, variables = sanitizer_words(job, rank, env, output)
    started: dict[str, Any] = {"env": variables, "stays": stays}
    before = [*wrapper, *words]
    if sanitizer.hides_status:
        started["status_file"] = f"{scratch}/status-{rank}"
        before += ["/bin/sh", "-c", _KEEPING_STATUS, started["status_file"]]
    return {**started, "argv": [*before, *argv]}  # around a shell, and so around its redirections


def sanitizer_words(job: Job, rank: int, env: dict[str, str], output: str) -> tuple[list[str], dict[str, str]]:
    """The words before a program of that rank, and its variables."""
    if not (sanitizer := sanitizer_of(job, rank)) or not job["sanitizer"]:
        return [], {}
    return sanitizer.command(job["sanitizer"]["program"], job, output), _unless_set(sanitizer.variables, env)


def inner_rank_at_prompt(prompt: Prompt) -> dict[str, Any]:
    """What inner/start_rank.py must know to start a rank under a person's debugger."""
    variables = {"SHELL": "/bin/sh", "TERM": prompt["term"]}
    return {"before": gdb.at_prompt(prompt["debugger"], is_script=True), "env": variables}


def _debugged(job: Job, argv: list[str], env: dict[str, str]) -> dict[str, Any]:
    """The start of a rank under a debugger. It goes without the job's wrapper, which would wrap the debugger."""
    listener = LISTENERS.get(job["framework"])
    variables = {"SHELL": "/bin/sh"}
    if prompt := job["prompt"]:
        variables.update(listener.stopping_at_failures if listener else {}, TERM=prompt["term"])
        before = gdb.at_prompt(prompt["debugger"], is_script=not _is_binary(job, argv, env))
        return {"argv": shell.wrapped(job, argv, before), "env": variables, "apart": True, "interactive": True}
    then = ["delete", f"signal SIG{PYTHON_SIGNAL}"] if listener and listener.dumps_python else []
    before = gdb.until_fault(gdb.find(env) or "gdb", then)
    return {"argv": shell.wrapped(job, argv, before), "env": variables, "apart": True}


def _is_binary(job: Job, argv: list[str], env: dict[str, str]) -> bool:
    """Whether the program that a debugger would get is a binary, and no script."""
    if job["shell"] is not None:
        names = libraries.programs_of(job)[:1] if shell.before_its_program(job["shell"]) is not None else []
    else:
        names = argv[:1]
    for name in names:
        with suppress(OSError), open(shutil.which(name, path=env["PATH"]) or os.devnull, "rb") as file:
            return file.read(4) == b"\x7fELF"
    return False


class PromptTerminal:
    def __init__(self, loop: Loop, emit: Emitter) -> None:
        self._ours, self._theirs = os.openpty()  # theirs stays open, or ours would end before the rank opens it
        self._typed = b""
        self.path = os.ttyname(self._theirs)
        loop.read(self._ours, lambda data: emit.send(Screen(event="screen", data=data.hex())))

    def type(self, data: bytes = b"") -> None:
        """What the terminal has no room for waits for the next call."""
        self._typed += data
        with suppress(BlockingIOError):
            self._typed = self._typed[os.write(self._ours, self._typed) :]

    def resize(self, columns: int, rows: int) -> None:
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
