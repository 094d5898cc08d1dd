"""Globs over the names of tests, launches and sessions.

Only * and ? are special, as in gtest: pytest's names are full of brackets.
"""

import re
from collections.abc import Mapping
from functools import cache

MOST_GLOBS = 2000  # of an intersection, whose size grows exponentially with the stars


class TooManyGlobs(Exception):
    pass


@cache
def to_regex(glob: str) -> re.Pattern[str]:
    first, *rest = (".".join(map(re.escape, part.split("?"))) for part in glob.split("*"))
    # Atomic groups keep a glob with many stars from backtracking for ever.
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


def portable_regex(glob: str) -> str:
    """A glob's regular expression for the supervisor's older Python, which has no atomic groups."""
    return re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".")


def matches(glob: str, name: str) -> bool:
    return to_regex(glob).fullmatch(name) is not None


def matches_case(glob: str, name: str) -> bool:
    """A pytest case also answers to its name without the file."""
    return matches(glob, name) or ("::" in name and matches_case(glob, name.partition("::")[2]))


def case_regex(glob: str) -> str:
    """A regular expression for the supervisor that matches as `matches_case` does."""
    return f"(?:.*::)?{portable_regex(glob)}"


def skip_patterns(reasons: Mapping[str, str]) -> dict[str, str]:
    """A job's `skip`, from the reasons of waivers by glob."""
    return {case_regex(glob): f"waived: {reason}" for glob, reason in reasons.items()}


@cache
def intersection(a: str, b: str) -> frozenset[str]:
    """Globs that together match exactly what both a and b match."""
    if _is_literal(a) or b == "*":
        return frozenset([a] if matches(b, a) else [])
    if _is_literal(b) or a == "*":
        return frozenset([b] if matches(a, b) else [])
    if a.startswith("*"):
        return _after_star(a, b)
    if b.startswith("*"):
        return _after_star(b, a)
    if a[0] != b[0] and "?" not in (a[0], b[0]):
        return frozenset()
    first = b[0] if a[0] == "?" else a[0]
    return frozenset(first + rest for rest in intersection(a[1:], b[1:]))


def _is_literal(glob: str) -> bool:
    return "*" not in glob and "?" not in glob


def _after_star(starred: str, other: str) -> frozenset[str]:
    """The star either ends here, or also takes the start of the other glob."""
    ends, goes_on = intersection(starred[1:], other), intersection(starred, other[1:])
    if len(ends) + len(goes_on) > MOST_GLOBS:
        raise TooManyGlobs
    if other.startswith("*"):
        return frozenset("*" + rest.lstrip("*") for rest in ends | goes_on)
    return ends | {other[0] + rest for rest in goes_on}


def overlap(a: str, b: str) -> bool:
    """Whether some name matches both globs."""
    reached, waiting = set(), [(0, 0)]  # how much of each has been used
    while waiting:
        if (place := waiting.pop()) in reached:
            continue
        reached.add(place)
        i, j = place
        x, y = a[i : i + 1], b[j : j + 1]
        if "*" in (x, y):
            waiting += [(i + bool(x), j), (i, j + bool(y))]
        elif x and y and (x == y or "?" in (x, y)):
            waiting.append((i + 1, j + 1))
    return (len(a), len(b)) in reached
