"""Globs over test names. Only * and ? are special, as in gtest: pytest's names are full of brackets."""

import re
from functools import cache
from itertools import product


@cache
def to_regex(glob: str) -> re.Pattern[str]:
    first, *rest = (".".join(map(re.escape, part.split("?"))) for part in glob.split("*"))
    # Atomic groups keep a glob with many stars from backtracking for ever.
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


def portable_regex(glob: str) -> str:
    """For the supervisor's older Python, which has no atomic groups."""
    return re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".")


def matches(glob: str, name: str) -> bool:
    return to_regex(glob).fullmatch(name) is not None


def matches_case(glob: str, name: str) -> bool:
    """A pytest case also answers to its name without the file."""
    return matches(glob, name) or ("::" in name and matches_case(glob, name.partition("::")[2]))


def narrow_gtest_filter(first: str, second: str) -> str:
    """A gtest filter for the cases that both filters select."""
    (wanted1, unwanted1), (wanted2, unwanted2) = _split(first), _split(second)
    wanted = sorted({glob for pair in product(wanted1, wanted2) for glob in _intersection(*pair)})
    unwanted = unwanted1 + unwanted2 if wanted else ["*"]
    return ":".join(wanted) + ("-" + ":".join(unwanted) if unwanted else "")


def may_select(gtest_filter: str, glob: str) -> bool:
    """Whether some gtest name could match both. One with a colon is pytest's."""
    return ":" not in glob and any(_intersection(wanted, glob) for wanted in _split(gtest_filter)[0])


def _split(gtest_filter: str) -> tuple[list[str], list[str]]:
    wanted, _, unwanted = gtest_filter.partition("-")
    return [glob for glob in wanted.split(":") if glob] or ["*"], [glob for glob in unwanted.split(":") if glob]


@cache
def _intersection(a: str, b: str) -> frozenset[str]:
    """Globs that together match exactly what both a and b match."""
    for literal, glob in ((a, b), (b, a)):
        if glob == "*" or not {"*", "?"} & set(literal):
            return frozenset([literal] if matches(glob, literal) else [])
    if a[0] == b[0] == "*":
        return frozenset("*" + rest.lstrip("*") for rest in _intersection(a[1:], b) | _intersection(a, b[1:]))
    if b[0] == "*":
        return _intersection(b, a)
    if a[0] == "*":
        return _intersection(a[1:], b) | {b[0] + rest for rest in _intersection(a, b[1:])}
    if a[0] == b[0] or "?" in (a[0], b[0]):
        return frozenset((b[0] if a[0] == "?" else a[0]) + rest for rest in _intersection(a[1:], b[1:]))
    return frozenset()
