"""Finds out which program a `cmake -P` script would start, if it does nothing else. It runs inside the environment.

CMake runs a copy of the script, in which a stand-in takes the program's place. That notes how it was started, and ends
with a given status.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple, TypedDict

from .ctest_probe import FoundProgram, ProgramFinder

# These change nothing but the script's own variables. The last three start a line in a long condition.
_HARMLESS = frozenset(
    {"execute_process", "cmake_minimum_required", "cmake_policy", "cmake_language", "cmake_path", "message", "return"}
    | {"set", "unset", "list", "string", "math", "separate_arguments", "get_filename_component", "find_program"}
    | {"if", "elseif", "else", "endif", "foreach", "endforeach", "break", "continue", "and", "or", "not"}
)
_COMMAND = re.compile(r'^[ \t"]*(\w+)[ \t]*\(', re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*#(?!\[=*\[).*", re.MULTILINE)
_START = re.compile(r"\b(?i:execute_process)\s*\(\s*COMMAND(?=\s)")
_NOT_PASSED_ON = re.compile(
    r"\b(COMMAND|TIMEOUT|INPUT_FILE|(OUTPUT|ERROR)_(VARIABLE|FILE|QUIET))\b"
    r"|\b(EXISTS|IS_(DIRECTORY|SYMLINK|NEWER_THAN|READABLE|WRITABLE|EXECUTABLE)|TIMESTAMP|(?i:find_program))\b"
)
_UNFORESEEN = re.compile(
    r"(?i:cmake_language)\s*\(\s*(CALL|DEFER)|(\$|DEFINED\s+)ENV\{(CUDA_VISIBLE_DEVICES|TMPDIR|MASTER_PORT)\}"
)
_STAND_IN = """
printf '%s\\0' "$(pwd -P)" "$@" >"$0.words"
command -p cat /proc/$$/environ >"$0.variables"
echo >>"$0.starts"
read status <"$0.status"
[ "$status" -ge 0 ] || kill -KILL $$
exit "$status"
"""
KILLED = -9


class ScriptRequest(TypedDict):
    command: list[str]
    place: int  # of the word that names the script
    cwd: str
    env: dict[str, str | None]  # the test's own variables; None: it is unset
    statuses: list[int]  # of the program, for which the script's own are wanted too
    launcher: str | None  # as in a ListingRequest
    signatures: dict[str, str]
    answer: str  # the file for the ScriptAnswer


class ScriptAnswer(TypedDict, total=False):
    why_not: str  # it cannot be followed. Both this and `command` are missing if it starts no program.
    command: list[str]
    cwd: str
    env: dict[str, str | None]  # what it changes
    programs: dict[str, FoundProgram]
    endings: list[tuple[int, int, str]]  # a status of the program, and the script's status and output after it


class _NotFollowed(Exception):
    """The script does more than start one program."""


class _Start(NamedTuple):
    cwd: str
    words: list[str]
    env: dict[str, str]


def _check(text: str) -> None:
    for name in _COMMAND.findall(text):
        if name.lower() not in _HARMLESS:
            raise _NotFollowed(f"its script calls {name}()")
    if found := _UNFORESEEN.search(text):
        raise _NotFollowed(f"its script has {found[0]}")
    _, *after_starts = _START.split(text)
    if len(after_starts) != text.lower().count("execute_process"):
        raise _NotFollowed("its script has an execute_process() that does not start with COMMAND")
    if found := _NOT_PASSED_ON.search(" ".join(after_starts)):
        raise _NotFollowed(f"its script has {found[0]} after the program")


class _Rehearsal:
    def __init__(self, request: ScriptRequest, path: str, text: str, folder: str) -> None:
        self._stand_in, copy = f"{folder}/stand-in", f"{folder}/script.cmake"
        self._command = list(request["command"])
        self._command[request["place"]] = ("-P=" if self._command[request["place"]].startswith("-P") else "") + copy
        own = {
            "CMAKE_CURRENT_LIST_DIR": os.path.dirname(path),
            "CMAKE_CURRENT_LIST_FILE": path,
            "CMAKE_SCRIPT_MODE_FILE": path,
            f"CMAKE_ARGV{request['place']}": request["command"][request["place"]],
            "gpumatrix_stand_in": self._stand_in,
        }
        preamble = "".join(f"set({name} [==[{value}]==])\n" for name, value in own.items())
        _write(copy, preamble + _START.sub(r"\g<0> /bin/sh ${gpumatrix_stand_in}", text))
        _write(self._stand_in, _STAND_IN)

    def run(self, status: int) -> tuple[int, int, str]:
        """The given status of the program, and the script's own status and output."""
        _write(f"{self._stand_in}.status", f"{status}\n")
        _write(f"{self._stand_in}.starts", "")
        done = subprocess.run(self._command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        starts = len(_read(f"{self._stand_in}.starts"))
        if starts != 1:
            raise _NotFollowed("its script starts several programs" if starts else "")
        if (done.returncode == 0) != (status == 0):
            raise _NotFollowed("its script does not fail exactly when the program does")
        return status, done.returncode, os.fsdecode(done.stdout).replace(f"'/bin/sh' '{self._stand_in}' ", "")

    def last_start(self) -> _Start:
        cwd, *words = _read(f"{self._stand_in}.words").split("\0")[:-1]
        entries = (entry.partition("=") for entry in _read(f"{self._stand_in}.variables").split("\0") if entry)
        return _Start(cwd, words, {name: value for name, _, value in entries})


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _write(path: str, text: str) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(text))


def _statuses_to_try(request: ScriptRequest, text: str) -> list[int]:
    """A script can tell statuses apart only by the numbers that it has, or is given."""
    given = [word.partition("=")[2] for word in request["command"]]
    numbers = [*re.findall(r"(?<![\w.])\d+(?![\w.])", text), *filter(str.isdecimal, given)]
    near = {int(number) + step for number in numbers for step in (-1, 0, 1)}
    return sorted({KILLED, 0, 1, *request["statuses"], *(number for number in near if 0 < number < 256)})


def _answer(request: ScriptRequest) -> ScriptAnswer:
    path = os.path.abspath(re.sub("^-P=?", "", request["command"][request["place"]]))
    text = _COMMENT.sub("", _read(path))
    if not re.search(r"execute_process|include", text, re.IGNORECASE):
        return ScriptAnswer()
    _check(text)
    with tempfile.TemporaryDirectory() as folder:
        rehearsal = _Rehearsal(request, path, text, folder)
        after_start = text[text.lower().find("execute_process") :]
        endings = [rehearsal.run(status) for status in _statuses_to_try(request, after_start)]
        cwd, words, env = rehearsal.last_start()
    changed = {name: env.get(name) for name in {*env, *os.environ} if env.get(name) != os.environ.get(name)}
    programs = ProgramFinder(request["launcher"], request["signatures"]).programs_in(words, cwd)
    return ScriptAnswer(command=words, cwd=cwd, env=changed, programs=programs, endings=endings)


def main() -> None:
    request: ScriptRequest = json.loads(sys.argv[1])
    os.chdir(request["cwd"])
    for name, value in request["env"].items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    try:
        answer = _answer(request)
    except _NotFollowed as reason:
        answer = ScriptAnswer(why_not=str(reason)) if str(reason) else ScriptAnswer()
    with open(request["answer"], "w") as file:
        json.dump(answer, file)
