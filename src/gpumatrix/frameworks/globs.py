"""Globs over the names of tests, launches and sessions.

Only * and ? are special, as in gtest: pytest's names are full of brackets.
"""

import re
from functools import cache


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
