"""Reads a Python command line."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Mapping, Sequence

_SWITCHES = set("bBOsuP")  # a server that is started with these passes them on


class Afresh(Exception):
    """The process is to start afresh, for this reason."""


class Command:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.python = _find(argv[0], env)
        words = list(argv[1:])
        if not os.path.basename(self.python).startswith("python"):  # such as torchrun's script
            (self.python, *flags), words = _interpreter_of(self.python, env), [self.python, *words]
            words = [*flags, *words]
        self.original = [self.python, *words]
        self.flags: list[str] = []
        while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
            self.flags.append(flag := words.pop(0))
            if flag in ("-W", "-X") and words:
                flag += words[0]
                self.flags.append(words.pop(0))
            if not flag.startswith(("-W", "-Xutf8", "-Xpycache_prefix")) and not set(flag[1:] or "-") <= _SWITCHES:
                raise Afresh(f"Python's option {flag} is not followed")
        if len(words) < 2 if words[:1] in (["-m"], ["-c"]) else not (words and os.path.isfile(words[0])):
            raise Afresh("its command names no script, module or code")
        self.main = words


def _find(program: str, env: Mapping[str, str]) -> str:
    folders = [""] if "/" in program else env.get("PATH", os.defpath).split(os.pathsep)
    for path in (os.path.join(folder, program) for folder in folders):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise Afresh("its program was not found")


def _interpreter_of(script: str, env: Mapping[str, str]) -> list[str]:
    with open(script, "rb") as file:
        line = file.readline(4096)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    if words[:1] == ["/usr/bin/env"] and len(words) == 2:
        words = [_find(words[1], env)]
    if not words or len(words) > 2 or not os.path.basename(words[0]).startswith("python"):
        raise Afresh("Python is started through another program")
    return words
