"""Has bash run a command of the manifest, so that `tests | tee log` fails when the tests do.

Unlike pipefail, this lets `yes | head` pass, and changes no condition.
"""

from __future__ import annotations

import re

_DEFINITION = "gpumatrix_piped() { for part; do [ $part = 0 -o $part = 141 ] || return $part; done; }; "
_CHECK = 'gpumatrix_piped "${PIPESTATUS[@]}"'
_LAST_CHECK = '\nset -- $? "${PIPESTATUS[@]}"; [ $1 = 0 ] || exit $1; gpumatrix_piped "$@"'
_TOKEN = re.compile(
    r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|(?<!\S)#.*?$"""  # text
    r"|(?P<open>\(|(?<!\S)\[\[\s)|(?P<close>\)|\s\]\](?!\S))|(?P<and>&&)\s*|\|\|?\s*|(?P<end>[;\n])(?=\s*\S)"
    r"|(?P<unusual><<|(?<!\S)!\s)",
    re.DOTALL | re.MULTILINE,
)


def for_bash(command: str) -> str:
    """A command without a pipeline stays as it is: a shell replaces itself with a lone one, so its signal is seen."""
    if not re.search(r"(?<!\|)\|(?!\|)", command):
        return command
    for position in reversed(_last_ands(command)):
        command = f"{command[:position]}&& {_CHECK} {command[position:]}"
    return _DEFINITION + command + _LAST_CHECK


def _last_ands(command: str) -> list[int]:
    """Where `&&` joins the commands of the last list, which gives the status and is no condition."""
    positions: list[int] = []
    depth = 0
    for token in _TOKEN.finditer(command):
        if token.lastgroup in ("open", "close"):
            depth += 1 if token.lastgroup == "open" else -1
        elif depth:
            continue
        elif token.lastgroup == "unusual":  # a here-document, or a pipeline that is meant to fail
            return []
        elif token.lastgroup == "and":
            positions.append(token.start())
        elif token.lastgroup == "end":
            positions.clear()
    return positions
