"""Has bash run a command of the manifest, so that `tests | tee log` fails when the tests do.

Each pipeline gets a check of its parts. Unlike pipefail, that lets `yes | head` pass, and changes no condition.
"""

from __future__ import annotations

import re

_DEFINITION = 'gpumatrix_piped() { local s; for s; do [ "$s" = 0 -o "$s" = 141 ] || return "$s"; done; }; '
_BEFORE, _AFTER = "{ ", '; gpumatrix_piped "${PIPESTATUS[@]}"; }'
_TOKEN = re.compile(
    r"(?P<blank>[ \t]+|\\\n|(?<![^\s;&|(])#[^\n]*)"
    r"|<<<|<<-?[ \t]*['\"\\]?(?P<heredoc>\w+)['\"]?|[<>][&|]|&>"
    r"|(?P<end>&&|\|\||[;&\n])|(?P<pipe>\|&?)"
    r"|(?P<open>[$<>]?\(|\")|(?P<close>\))"
    r"|\[\[\s.*?\s\]\]|case\s+\S+\s+in\s.*?\besac\b|\$'(?:\\.|[^'\\])*'|'[^']*'|`[^`]*`|\$\{[^}]*\}|\\."
    r"|(?P<word>[^\s;&|()<>\"'`$\\]+)|.",
    re.DOTALL,
)
_IN_QUOTES = re.compile(r"(?P<open>\$\()|(?P<close>\")|\\.|.", re.DOTALL)
_OPENING = {"{": False, "for": False, "select": False, "if": True, "while": True, "until": True}  # a condition follows
_CONTINUING = {"then": False, "else": False, "do": False, "elif": True}
_CLOSING = {"}", "fi", "done"}
_WORD = r"""(?:[^\s;&|()`'"\\]|(?<=[<>])&|\\.|'[^']*'|"(?:[^"\\]|\\.)*")"""
_NO_PROGRAMS = r"exec|time|source|eval|exit|cd|command|builtin|type|ulimit|export|set|wait|read|trap|\[\[|[.!:{]"
_ONE_PROGRAM = re.compile(
    rf"(?P<assignments>(?:\w+={_WORD}*[ \t]+)*)"
    rf"(?!\w+=|(?:{_NO_PROGRAMS})(?:\s|$))(?:{_WORD}|[ \t])+",
    re.DOTALL,
)


class _Level:
    """A list of commands, and the pipeline that is being read in it."""

    def __init__(self, is_condition: bool = False, is_inert: bool = False, is_quoted: bool = False) -> None:
        self.is_condition, self.is_quoted = is_condition, is_quoted
        self.is_inert = is_inert  # it lies in a condition, or its status counts for nothing
        self.start: int | None = None
        self.end = 0
        self.is_piped = self.is_negated = False
        self.wants_command = True

    @property
    def is_checked(self) -> bool:
        return not (self.is_condition or self.is_inert or self.is_negated)


def for_bash(command: str) -> str:
    """A command without a pipeline stays as it is: a shell replaces itself with a lone one, so its signal is seen."""
    if "|" not in command or re.search("PIPESTATUS|pipefail", command):  # it sees to that itself
        return command
    pipelines = _Reader(command).pipelines()
    marks = [(start, _BEFORE) for start, _ in pipelines] + [(end, _AFTER) for _, end in pipelines]
    for position, text in sorted(marks, reverse=True):
        command = command[:position] + text + command[position:]
    return _DEFINITION + command if pipelines else command


def before_its_program(command: str) -> str | None:
    """The assignments at the start of a command that runs one program; None for any other command."""
    found = _ONE_PROGRAM.fullmatch(command)
    return found["assignments"] if found else None


class _Reader:
    def __init__(self, command: str) -> None:
        self._command, self._position = command, 0
        self._levels = [_Level()]
        self._heredocs: list[str] = []  # the words that end those which start on the next line
        self._found: list[tuple[int, int]] = []

    def pipelines(self) -> list[tuple[int, int]]:
        """The start and the end of each that is to be checked."""
        while token := (_IN_QUOTES if self._levels[-1].is_quoted else _TOKEN).match(self._command, self._position):
            self._position = token.end()
            self._take(token)
        self._end_pipeline()
        return self._found

    def _take(self, token: re.Match[str]) -> None:
        kind, text, level = token.lastgroup, token[0], self._levels[-1]
        keyword = text if kind == "word" and level.wants_command else None
        if text == "\n" and kind == "end":
            self._skip_heredocs()
        if kind == "blank" or (text == "\n" and level.wants_command):
            return
        if kind == "end" or keyword in _CONTINUING:
            self._end_pipeline()
            level.is_condition = _CONTINUING.get(text, level.is_condition)
        elif kind == "pipe":
            level.is_piped = level.wants_command = True
        elif kind == "close" or keyword in _CLOSING:
            self._close(token)
        else:
            self._take_part(token, keyword)

    def _take_part(self, token: re.Match[str], keyword: str | None) -> None:
        level, text = self._levels[-1], token[0]
        level.start, level.end = token.start() if level.start is None else level.start, token.end()
        level.is_negated |= keyword == "!"
        if token.lastgroup == "heredoc":
            self._heredocs.append(token["heredoc"])
        if token.lastgroup == "open" or keyword in _OPENING:
            # Any other parenthesis is a substitution, an array, arithmetic or part of a function's name.
            is_list = keyword in _OPENING or (text == "(" and level.wants_command and not self._is_arithmetic(token))
            is_inert = not (is_list and level.is_checked)
            self._levels.append(_Level(_OPENING.get(text, False), is_inert, is_quoted=text == '"'))
        level.wants_command = keyword in ("!", "time")

    def _is_arithmetic(self, token: re.Match[str]) -> bool:
        return self._command.startswith("((", token.start())

    def _close(self, token: re.Match[str]) -> None:
        if len(self._levels) > 1:
            self._end_pipeline()
            self._levels.pop()
        self._levels[-1].end = token.end()
        self._levels[-1].wants_command = self._command.endswith("()", 0, token.end())  # a function's body follows

    def _end_pipeline(self) -> None:
        level = self._levels[-1]
        if level.start is not None and level.is_piped and level.is_checked:
            self._found.append((level.start, level.end))
        level.start, level.is_piped, level.is_negated, level.wants_command = None, False, False, True

    def _skip_heredocs(self) -> None:
        for word in self._heredocs:
            body = re.compile(rf".*?^\t*{word}$\n?|.*", re.DOTALL | re.MULTILINE).match(self._command, self._position)
            self._position = body.end() if body else self._position
        self._heredocs.clear()
