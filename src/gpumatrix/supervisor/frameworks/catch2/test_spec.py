"""Catch2's test specs: commas separate alternatives, and a test must match every pattern of one."""

from __future__ import annotations

import re
from itertools import product
from typing import Iterable, Iterator

NOTHING = "~*"
_NOT_HIDDEN = "~[.]"
_TOKEN = re.compile(
    r'\s*(?:,|(?P<negation>~|exclude:)?\s*(?:(?P<tag>\[[^\]]*\])|"(?P<quoted>(?:\\.|[^"\\])*)"|(?P<bare>(?:\\.|[^\[,])+)))',
    re.DOTALL,
)


def intersection(own: str | None, wanted: str) -> str:
    """A spec for the tests that both select."""
    if not own:
        return joined([wanted]) or NOTHING
    pairs = product(alternatives(explicit(own)), alternatives(wanted))
    return ",".join("".join([*first, *second]) for first, second in pairs) or NOTHING


def explicit(spec: str) -> str:
    """Says so where it leaves hidden tests out. A pattern that is not negated would select them, if it were added."""
    parts = []
    for patterns in alternatives(spec) or [[]]:
        only_excludes = all(pattern.startswith("~") for pattern in patterns)
        parts.append("".join([*patterns, _NOT_HIDDEN if only_excludes else ""]))
    return ",".join(parts)


def joined(words: Iterable[str]) -> str:
    """One spec for several arguments, each of which goes on with the last alternative of the one before."""
    return "".join(token for word in words for token in _tokens(word))


def exactly(name: str, tags: Iterable[str] = (), other_tags: Iterable[str] = ()) -> str:
    """As near as Catch2 allows: it ignores case, and takes a star at either end for a wildcard even if escaped."""
    name = re.sub("^exclude:", "Exclude:", name.strip())
    name = re.sub(r"^\*|\*$", "**", name)
    if "\n" in name:  # a file of specs has one on each line
        name = name.partition("\n")[0] + "*"
    wanted = [f"[{_escaped(tag)}]" for tag in tags]
    unwanted = [f"~[{_escaped(tag)}]" for tag in other_tags]
    return "".join([f'"{_escaped(name)}"', *wanted, *unwanted])


def alternatives(spec: str) -> list[list[str]]:
    """The patterns of each."""
    found: list[list[str]] = [[]]
    for token in _tokens(spec):
        if token == ",":
            found.append([])
        else:
            found[-1].append(token)
    return [patterns for patterns in found if patterns]


def _tokens(spec: str) -> Iterator[str]:
    """Commas and patterns. Each name is quoted, so that another pattern can follow it."""
    for found in _TOKEN.finditer(spec.strip()):
        negation, name = "~" if found["negation"] else "", found["quoted"] or found["bare"]
        if found["tag"]:
            yield negation + re.sub(r"(?<!\\),", r"\,", found["tag"])
        elif name:
            plain = re.sub(r"\\(.)", r"\1", name, flags=re.DOTALL)
            yield f'{negation}"{_escaped(plain)}"'
        elif found["quoted"] is None:
            yield ","


def _escaped(text: str) -> str:
    return re.sub(r'[\\,"\[\]]', r"\\\g<0>", text)
