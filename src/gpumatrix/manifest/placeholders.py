"""Fills `{name}` in the manifest's texts. `{{name}}` is a literal, and the shell's `${name}` is left alone."""

import re
import shlex
from collections.abc import Iterator, Mapping

FOLDERS = ("source", "build", "prepared", "models", "project", "cache")
_NAME = r"[A-Za-z][A-Za-z0-9_-]*"
_PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")
_SHELL_TOKEN = re.compile(rf"{_PLACEHOLDER.pattern}|\\[\\\"]|\\(?=')|\$\(|[\"')]")


def texts(value: object) -> Iterator[str]:
    """Yields every text in a value, or in its items."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from texts(list(value.values()))
    elif isinstance(value, tuple | list):
        for each in value:
            yield from texts(each)


def used(*values: object) -> set[str]:
    names: set[str] = set()
    for text in texts(values):
        if "{" in text:
            names.update(found["name"] for found in _PLACEHOLDER.finditer(text) if found["name"])
    return names


def literal(text: str) -> str:
    """Escapes a text, so that filling gives this very text back."""
    return _PLACEHOLDER.sub(lambda found: f"{{{found[0]}}}", text)


def fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: found["literal"] or values[found["name"]], text)


def fill_some(text: str, values: Mapping[str, str]) -> str:
    """Fills the given placeholders and keeps the rest, literals too, for a later `fill`."""
    return _PLACEHOLDER.sub(lambda found: values.get(found["name"], found[0]), text) if "{" in text else text


def fill_shell(command: str, values: Mapping[str, str]) -> str:
    """Fills a shell command so that each value stays text, whether it stands bare or inside quotes."""
    opened = [""]  # the quote in force, one for each level of $( )
    escaped = -1

    def replace(found: re.Match[str]) -> str:
        nonlocal escaped
        token, quote = found[0], opened[-1]
        if found["literal"] or found["name"]:
            return found["literal"] or _quoted(values[found["name"]], quote)
        if token == "\\" and not quote:
            escaped = found.end()
        elif token in ("'", '"') and quote in ("", token) and found.start() != escaped:
            opened[-1] = "" if quote else token
        elif token == "$(" and quote != "'":
            opened.append("")
        elif token == ")" and not quote and len(opened) > 1:
            opened.pop()
        return token

    return _SHELL_TOKEN.sub(replace, command)


def _quoted(value: str, quote: str) -> str:
    word = shlex.quote(value)
    return word if word == value else f"{quote}{word}{quote}"
