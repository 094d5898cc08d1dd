"""Combines gtest's filters, which have the form WANTED:WANTED-UNWANTED:UNWANTED."""

from functools import cache
from itertools import product

from gpumatrix.frameworks.globs import matches


def narrow_gtest_filter(first: str, second: str) -> str:
    """A gtest filter for the cases that both filters select."""
    wanted1, unwanted1 = _split(first)
    wanted2, unwanted2 = _split(second)
    wanted = sorted({glob for a, b in product(wanted1, wanted2) for glob in _intersection(a, b)})
    unwanted = unwanted1 + unwanted2
    if not wanted:
        return "-*"
    if not unwanted:
        return ":".join(wanted)
    return f"{':'.join(wanted)}-{':'.join(unwanted)}"


def may_select(gtest_filter: str, glob: str) -> bool:
    """Whether some gtest name could match both. One with a colon is pytest's."""
    wanted, _ = _split(gtest_filter)
    return ":" not in glob and any(_intersection(each, glob) for each in wanted)


def _split(gtest_filter: str) -> tuple[list[str], list[str]]:
    wanted, _, unwanted = gtest_filter.partition("-")
    return _globs(wanted) or ["*"], _globs(unwanted)


def _globs(text: str) -> list[str]:
    return [glob for glob in text.split(":") if glob]


@cache
def _intersection(a: str, b: str) -> frozenset[str]:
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
    return frozenset(first + rest for rest in _intersection(a[1:], b[1:]))


def _is_literal(glob: str) -> bool:
    return "*" not in glob and "?" not in glob


def _after_star(starred: str, other: str) -> frozenset[str]:
    """The star either ends here, or also takes the start of the other glob."""
    ends, goes_on = _intersection(starred[1:], other), _intersection(starred, other[1:])
    if other.startswith("*"):
        return frozenset("*" + rest.lstrip("*") for rest in ends | goes_on)
    return ends | {other[0] + rest for rest in goes_on}
