"""Writes a gtest filter that selects exactly some of a program's tests."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from ...protocol import Part
from ..prefixes import glob_for, telling_lengths

SHORT = 2000  # characters
_PUNCTUATION = re.compile(r"[:*?\n]")  # a filter cannot quote these


def filter_for(part: Part, own: str | None) -> str:
    """`own` is the filter that selects all of the part's tests and others, if there is one.

    gtest copies its filter for every test, so a long one is worth shortening.
    """
    by_name = _by_name(part)
    if own is None or len(by_name) < SHORT or any(map(_PUNCTUATION.search, part["others"])):
        return by_name
    wanted, _, unwanted = own.partition("-")
    by_exclusion = f"{wanted or '*'}-{':'.join(filter(None, [unwanted, *_covering(part)]))}"
    return min(by_name, by_exclusion, key=len)


def _by_name(part: Part) -> str:
    """`?` stands in for punctuation, and what that lets in besides is ruled out."""
    wanted = [re.sub(r"[-:*\n]", "?", test) for test in part["tests"]]
    loose = [pattern.replace("[", "[[]") for pattern in wanted if "?" in pattern]
    lengths = {len(pattern) for pattern in wanted if "?" in pattern}
    suspects = [test for test in part["others"] if len(test) in lengths and not _PUNCTUATION.search(test)]
    unwanted = [test for test in suspects if any(fnmatchcase(test, pattern) for pattern in loose)]
    return f"{':'.join(wanted)}-{':'.join(unwanted)}"


def _covering(part: Part) -> list[str]:
    """Patterns for the others."""
    lengths = telling_lengths(part["tests"], part["others"])
    return sorted({glob_for(test, length) for test, length in lengths.items()})
