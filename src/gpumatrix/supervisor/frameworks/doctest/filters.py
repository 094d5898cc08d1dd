"""Knows which tests doctest's filters select, and writes those for exactly some of a program's tests."""

from __future__ import annotations

import re
from typing import Callable, Collection, Iterable, NamedTuple, Sequence

from ..prefixes import LONGEST_ARGUMENT, distinguishing_lengths, glob_for
from ..xml.catalogue import Catalogue, DeclaredTest
from . import command_line

_FIELDS = {"test-case": "name", "test-suite": "suite", "source-file": "file"}


def selection_of(words: Sequence[str]) -> Callable[[DeclaredTest], bool]:
    """A function that says whether the filters among these arguments select a test."""
    rules = [
        (field, _regex(globs, _flags(words)), option == name)
        for name, field in _FIELDS.items()
        for option in (name, f"{name}-exclude")
        if (globs := command_line.items(words, option))
    ]
    return lambda entry: all(bool(regex.fullmatch(getattr(entry, field))) == wanted for field, regex, wanted in rules)


def within_range(catalogue: Catalogue, words: Sequence[str]) -> list[str]:
    """The tests that --first and --last leave. They count from 1, and only the tests that are not skipped."""
    first, last = (command_line.number(words, option) for option in ("first", "last"))
    if not first and not last:
        return list(catalogue.entries)
    running = [test for test, entry in catalogue.entries.items() if not entry.is_skipped]
    return running[max(0, first - 1) : last if last >= first else None]


class Narrowing(NamedTuple):
    options: list[str]
    tests: list[str]  # those of the wanted ones that the options reach. A later attempt is for the others.


def narrowing(tests: list[str], catalogue: Catalogue, words: Sequence[str], barred: Collection[str]) -> Narrowing:
    """The others are excluded by name, since `main` may add to the wanted names, and by a range of places.

    One that has a wanted test's name, and lies between two wanted tests, runs as well; unless it is `barred`.
    """
    running = {test: entry.name for test, entry in catalogue.entries.items() if not entry.is_skipped}
    wanted = running.keys() & tests
    globs = _excluding([running[test] for test in wanted], [running[test] for test in running if test not in wanted])
    excluded = [*command_line.items(words, "test-case-exclude"), *globs]
    options = [f"--dt-test-case-exclude={command_line.join(excluded)}"] if excluded else []
    regex = _regex(globs, _flags(words))
    left = [test for test, name in running.items() if not (globs and regex.fullmatch(name))]
    places = [place for place, test in enumerate(left) if test in wanted]
    if len(places) in (0, len(left)):
        return Narrowing(options, tests)
    end = next((place for place in range(places[0], places[-1]) if left[place] in barred), places[-1] + 1)
    beyond = set(left[end:])
    options += [f"--dt-first={places[0] + 1}", f"--dt-last={end}"]
    return Narrowing(options, [test for test in tests if test not in beyond])


def by_name(tests: list[str]) -> str:
    """The option for tests that were not listed. Any part before a `::` may be a suite."""
    names = [name for test in tests for name in (test, test.partition("::")[2]) if name]
    names += [f"  {name}" for name in names if name.startswith("Scenario: ")]
    return f"--dt-test-case={command_line.join(name.replace('*', '?') for name in names)}"


def _excluding(wanted: list[str], others: list[str]) -> list[str]:
    """Globs for as many of the others as an argument can hold, and as can be told from the wanted names."""
    folded = {_folded(name) for name in wanted}
    lengths = distinguishing_lengths(folded, map(_folded, others))
    distinct = (name for name in others if _folded(name) not in folded)
    globs, room = [], LONGEST_ARGUMENT
    for glob in sorted({glob_for(name.replace("*", "?"), lengths[_folded(name)]) for name in distinct}):
        if "?" in glob and any(map(_regex([glob], re.IGNORECASE).fullmatch, folded)):
            continue
        room -= len(command_line.join([glob]).encode()) + 1
        if room > 0:
            globs.append(glob)
    return globs


def _flags(words: Sequence[str]) -> int:
    return 0 if command_line.is_on(words, "case-sensitive") else re.IGNORECASE


def _folded(name: str) -> str:
    """doctest ignores the case of ASCII letters only."""
    return name.encode().lower().decode()


def _regex(globs: Iterable[str], flags: int) -> re.Pattern[str]:
    patterns = [re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") for glob in globs]
    return re.compile("|".join(patterns), flags | re.DOTALL | re.ASCII)
