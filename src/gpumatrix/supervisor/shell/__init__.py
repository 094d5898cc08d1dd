"""Starts the shell commands of a manifest."""

from __future__ import annotations

import os
import re
import shlex
import shutil

from ..protocol import Job
from ..sanitizers.compiled_options import VARIABLES

_GUARDS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "guards.sh")
_BASH_OPTIONS = ("-e", "-o", "pipefail", "-c")
# A command is one program if it has no operator or substitution outside quotes, and starts with no builtin.
_WORD = r"""(?:[^\s;&|()`'"\\]|(?<=[<>])&|\\.|'[^']*'|"(?:[^"\\]|\\.)*")"""
_NO_PROGRAMS = r"exec|time|source|eval|exit|cd|command|builtin|type|ulimit|export|set|wait|read|trap|\[\[|[.!:{]"
_ONE_PROGRAM = re.compile(
    rf"(?P<assignments>(?:\w+={_WORD}*[ \t]+)*)"
    rf"(?!\w+=|(?:{_NO_PROGRAMS})(?:\s|$))(?:{_WORD}|[ \t])+",
    re.DOTALL,
)


def command_line(job: Job) -> list[str]:
    command = job["shell"] or ""
    script = _with_our_sanitizer_options(command, job["guarded_shell"] or command)
    if job["guarded_shell"]:
        # On the same line they keep the line numbers, but also keep bash from giving way to that line's last program.
        separator = "\n" if "&&" in command and "\n" not in command else "; "
        script = f". {shlex.quote(_GUARDS)}{separator}{script}"
    if bash := shutil.which("bash"):
        return bash_command(script, bash)
    has_pipeline = re.search(r"(?<!\|)\|(?!\|)", re.sub(r"""'[^']*'|"[^"]*\"""", "", command))
    return ["/bin/sh", "-e", "-c", f"set -o pipefail; {script}" if has_pipeline else script]


def bash_command(command: str, bash: str = "bash") -> list[str]:
    """Runs a command of the manifest so that it fails with its first line, or part of a pipeline, that does."""
    return [bash, *_BASH_OPTIONS, command]


def before_its_program(command: str) -> str | None:
    """The assignments at the start of a command that runs one program; None for any other command."""
    found = _ONE_PROGRAM.fullmatch(command)
    return found["assignments"] if found else None


def wrapped(job: Job, argv: list[str], words: list[str]) -> list[str]:
    """Puts words before a program. In a command that is one program they go inside, so as not to wrap the shell."""
    command = job["shell"] and _with_our_sanitizer_options(job["shell"], job["shell"])
    if not words or command is None or (assignments := before_its_program(command)) is None:
        return [*words, *argv]
    return [*argv[:-1], f'{assignments}exec "$@" {command[len(assignments) :]}', "sh", *words]


def _with_our_sanitizer_options(command: str, script: str) -> str:
    """A command that starts by setting a sanitizer's options would lose ours. They are put back, before its own.

    `script` is the command, with or without its guards.
    """
    assignments = before_its_program(command) or ""
    if not script.startswith(assignments):  # its guards come between them
        return script
    names = [name for name in VARIABLES if re.search(rf"\b{name}=", assignments)]
    saving = "".join(f'ours_{name}="${name}" ' for name in names)
    restoring = "".join(f'{name}="$ours_{name}:${name}" ' for name in names)
    return f"{saving}{assignments}{restoring}{script[len(assignments) :]}"
