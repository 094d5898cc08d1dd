"""Combines gtest's filters, which have the form WANTED:WANTED-UNWANTED:UNWANTED."""

from itertools import product

from gpumatrix.errors import UsageError
from gpumatrix.frameworks.globs import MOST_GLOBS, TooManyGlobs, intersection, overlap


def narrow_gtest_filter(first: str, second: str) -> str:
    """A gtest filter for the cases that both filters select."""
    wanted1, unwanted1 = _split(first)
    wanted2, unwanted2 = _split(second)
    try:
        wanted = sorted({glob for a, b in product(wanted1, wanted2) for glob in intersection(a, b)})
    except (TooManyGlobs, RecursionError):
        raise UsageError(
            f"the filters {first!r:.100} and {second!r:.100} combine into more than the limit of {MOST_GLOBS} "
            "patterns; use fewer stars in one of them"
        ) from None
    unwanted = unwanted1 + unwanted2
    if not wanted:
        return "-*"
    if not unwanted:
        return ":".join(wanted)
    return f"{':'.join(wanted)}-{':'.join(unwanted)}"


def may_select(gtest_filter: str, glob: str) -> bool:
    """Whether some gtest name could match both. One with a colon is pytest's."""
    wanted, _ = _split(gtest_filter)
    return ":" not in glob and any(overlap(each, glob) for each in wanted)


def _split(gtest_filter: str) -> tuple[list[str], list[str]]:
    wanted, _, unwanted = gtest_filter.partition("-")
    return _globs(wanted) or ["*"], _globs(unwanted)


def _globs(text: str) -> list[str]:
    return [glob for glob in text.split(":") if glob]
