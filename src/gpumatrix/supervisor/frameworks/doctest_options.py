"""Reads and writes doctest's options, and the filters for exactly some of a program's tests.

Each option has a long and a short name, with or without the prefix dt-.
"""

from __future__ import annotations

import re
from typing import Callable, Collection, Iterable, NamedTuple, Sequence

from .base import LONGEST_ARGUMENT, distinguishing_lengths, glob_for
from .xml_listener import Catalogue, DeclaredTest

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
_FIELDS = {"test-case": "name", "test-suite": "suite", "source-file": "file"}


def value(words: Sequence[str], option: str) -> str | None:
    """The option's last value, which is empty for a bare flag."""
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


def selection_of(words: Sequence[str]) -> Callable[[DeclaredTest], bool]:
    """A function that says whether the filters among these arguments select a test."""
    rules = [
        (field, _regex(globs, _flags(words)), option == name)
        for name, field in _FIELDS.items()
        for option in (name, f"{name}-exclude")
        if (globs := items(words, option))
    ]
    return lambda entry: all(bool(regex.fullmatch(getattr(entry, field))) == wanted for field, regex, wanted in rules)


def within_range(catalogue: Catalogue, words: Sequence[str]) -> list[str]:
    """The tests that --first and --last leave. They count from 1, and only the tests that are not skipped."""
    first, last = (number(words, option) for option in ("first", "last"))
    if not first and not last:
        return list(catalogue.entries)
    running = [test for test, entry in catalogue.entries.items() if not entry.is_skipped]
    return running[max(0, first - 1) : last if last >= first else None]


class SelectionFilters(NamedTuple):
    options: list[str]
    tests: list[str]  # those of the wanted ones that the options reach. A later attempt is for the others.


def narrowing(
    tests: list[str], catalogue: Catalogue, words: Sequence[str], barred: Collection[str]
) -> SelectionFilters:
    """The options that run only these tests.

    The others are excluded by name, since `main` may add to the wanted names, and by a range of places.
    One that has a wanted test's name, and lies between two wanted tests, runs as well; unless it is `barred`.
    """
    running = {test: entry.name for test, entry in catalogue.entries.items() if not entry.is_skipped}
    wanted = running.keys() & tests
    globs = _excluding([running[test] for test in wanted], [running[test] for test in running if test not in wanted])
    excluded = [*items(words, "test-case-exclude"), *globs]
    options = [f"--dt-test-case-exclude={join(excluded)}"] if excluded else []
    regex = _regex(globs, _flags(words))
    left = [test for test, name in running.items() if not (globs and regex.fullmatch(name))]
    places = [place for place, test in enumerate(left) if test in wanted]
    if len(places) in (0, len(left)):
        return SelectionFilters(options, tests)
    end = next((place for place in range(places[0], places[-1]) if left[place] in barred), places[-1] + 1)
    beyond = set(left[end:])
    options += [f"--dt-first={places[0] + 1}", f"--dt-last={end}"]
    return SelectionFilters(options, [test for test in tests if test not in beyond])


def by_name(tests: list[str]) -> str:
    """The option for tests that were not listed. Any part before a `::` may be a suite."""
    names = [name for test in tests for name in (test, test.partition("::")[2]) if name]
    names += [f"  {name}" for name in names if name.startswith("Scenario: ")]
    return f"--dt-test-case={join(name.replace('*', '?') for name in names)}"


def _excluding(wanted: list[str], others: list[str]) -> list[str]:
    """Globs for as many of the others as an argument can hold, and as can be told from the wanted names."""
    folded = {_folded(name) for name in wanted}
    lengths = distinguishing_lengths(folded, map(_folded, others))
    distinct = (name for name in others if _folded(name) not in folded)
    globs, room = [], LONGEST_ARGUMENT
    for glob in sorted({glob_for(name.replace("*", "?"), lengths[_folded(name)]) for name in distinct}):
        if "?" in glob and any(map(_regex([glob], re.IGNORECASE).fullmatch, folded)):
            continue
        room -= len(join([glob]).encode()) + 1
        if room > 0:
            globs.append(glob)
    return globs


def _flags(words: Sequence[str]) -> int:
    return 0 if is_on(words, "case-sensitive") else re.IGNORECASE


def _folded(name: str) -> str:
    """doctest ignores the case of ASCII letters only."""
    return name.encode().lower().decode()


def _regex(globs: Iterable[str], flags: int) -> re.Pattern[str]:
    patterns = [re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") for glob in globs]
    return re.compile("|".join(patterns), flags | re.DOTALL | re.ASCII)
