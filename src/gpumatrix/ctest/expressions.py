"""CMake's regular expressions, which know no escapes such as \\d, no counts in braces and no lines."""

import re
from collections.abc import Iterable
from functools import cache

_TOKEN = re.compile(r"\\(?P<escaped>.)|\[(?P<negation>\^?)(?P<members>\]?[^\]]*)\]|.", re.DOTALL)
_OPERATORS = {"^": r"\A", "$": r"\Z", "(": "(?:", **{each: each for each in ".*+?|)"}}


@cache
def compiled(expression: str) -> re.Pattern[str] | None:
    """Returns the pattern, or None if the expression is not valid. CTest lets such a one match nothing."""
    if expression.startswith(".*"):  # it finds nothing more, and makes the search of a long output quadratic
        return compiled(expression[2:])
    try:
        return re.compile(_TOKEN.sub(_translated, expression), re.DOTALL)
    except re.error:
        return None


def _translated(token: re.Match[str]) -> str:
    if token["escaped"]:
        return re.escape(token["escaped"])
    if token["members"] is not None:  # among them only the dash is special
        members = "-".join(map(re.escape, token["members"].split("-")))
        return f"[{token['negation']}{members}]"
    return _OPERATORS.get(token[0], re.escape(token[0]))


def search(expressions: Iterable[str], text: str) -> re.Match[str] | None:
    """Returns the match of the first expression that has one."""
    for expression in expressions:
        pattern = compiled(expression)
        if found := pattern and pattern.search(text):
            return found
    return None


def tell_apart(expressions: Iterable[str], wanted: str, other: str) -> bool:
    """Says whether one of the expressions matches the first text, and not the second."""
    return any(search([each], wanted) and not search([each], other) for each in expressions)


def line_of(found: re.Match[str]) -> str:
    """Returns the line in which the match starts."""
    start = found.string.rfind("\n", 0, found.start()) + 1
    return found.string[start : start + 300].partition("\n")[0]
