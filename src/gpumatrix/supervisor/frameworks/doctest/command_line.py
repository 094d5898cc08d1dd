"""Reads and writes doctest's options. Each has a long and a short name, with or without the prefix dt-."""

from __future__ import annotations

import re
from typing import Iterable, Sequence

_SHORT = {
    "test-case": "tc",
    "test-case-exclude": "tce",
    "test-suite": "ts",
    "test-suite-exclude": "tse",
    "source-file": "sf",
    "source-file-exclude": "sfe",
    "no-breaks": "nb",
    "reporters": "r",
    "out": "o",
    "order-by": "ob",
    "rand-seed": "rs",
    "first": "f",
    "last": "l",
    "case-sensitive": "cs",
    "no-skip": "ns",
    "quiet": "q",
}
_OPTION = re.compile(r"-+(?:dt-)?([a-z-]+)(?:=(.*))?", re.DOTALL)
_ITEM = re.compile(r"(?:\\[\\,]|[^,])+")


def value(words: Sequence[str], option: str) -> str | None:
    """The last that is given. It is empty for a bare flag."""
    return next(reversed(_by_spelling(words, option).values()), None)


def is_on(words: Sequence[str], option: str) -> bool:
    given = value(words, option)
    return given is not None and given.lower() in ("", "1", "true", "on", "yes")


def number(words: Sequence[str], option: str) -> int:
    """The option's value as a number, or 0 where none is given."""
    given = value(words, option) or ""
    return int(given) if given.isdecimal() else 0


def items(words: Sequence[str], option: str) -> list[str]:
    """The items of a list option, such as a filter. doctest adds up the last under its long and its short name."""
    return [item for given in _by_spelling(words, option).values() for item in split(given)]


def without(words: Iterable[str], *options: str) -> list[str]:
    names = {*options, *(_SHORT[option] for option in options)}
    return [word for word in words if not ((found := _OPTION.fullmatch(word)) and found[1] in names)]


def split(text: str) -> list[str]:
    return [re.sub(r"\\([\\,])", r"\1", item) for item in _ITEM.findall(text)]


def join(items: Iterable[str]) -> str:
    return ",".join(re.sub(r"[\\,]", r"\\\g<0>", item) for item in items)


def _by_spelling(words: Sequence[str], option: str) -> dict[str, str]:
    matches = filter(None, map(_OPTION.fullmatch, words))
    return {found[1]: found[2] or "" for found in matches if found[1] in (option, _SHORT[option])}
