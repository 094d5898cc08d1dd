"""Takes a Catch2 command line apart."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

SPEC = ""  # in place of an option's name
_LONG = {"-r": "--reporter", "-o": "--out", "-f": "--input-file", "-v": "--verbosity"}
# Any other option is taken to have a value, as those that a `main` adds mostly do.
_FLAG = re.compile(
    r"-[?hltsbeia#]+|--(help|list-[a-z-]+|success|break|nothrow|invisibles|abort|filenames-as-tags|libidentify"
    r"|skip-benchmarks|benchmark-no-analysis|allow-running-no-tests)"
)
_WITH_VALUE = re.compile(r"(--?[\w-]+)[=: ](.*)", re.DOTALL)


class Argument(NamedTuple):
    option: str
    value: str
    words: list[str]  # as they were written


def parse(words: Iterable[str]) -> list[Argument]:
    arguments = []
    left = list(words)
    while left:
        word = left.pop(0)
        if not word.startswith("-"):
            arguments.append(Argument(SPEC, word, [word]))
        elif found := _WITH_VALUE.fullmatch(word):
            arguments.append(Argument(_LONG.get(found[1], found[1]), found[2], [word]))
        elif left and not _FLAG.fullmatch(word) and not left[0].startswith("-"):
            value = left.pop(0)
            arguments.append(Argument(_LONG.get(word, word), value, [word, value]))
        else:
            arguments.append(Argument(word, "", [word]))
    return arguments


def values(arguments: Iterable[Argument], option: str) -> list[str]:
    return [each.value for each in arguments if each.option == option]


def last(arguments: Iterable[Argument], option: str) -> str | None:
    return next(reversed(values(arguments, option)), None)


def without(arguments: Iterable[Argument], *options: str) -> list[str]:
    return [word for each in arguments if each.option not in options for word in each.words]
