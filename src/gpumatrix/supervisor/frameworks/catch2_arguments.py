"""Takes a Catch2 command line apart, and reads and writes its test specs.

In a spec, commas separate alternatives, and a test must match every pattern of one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import product
from typing import Iterable, Iterator, NamedTuple

from .base import distinguishing_lengths
from .xml_listener import Catalogue, DeclaredTest

SPEC = ""  # in place of an option's name
_LONG = {"-r": "--reporter", "-o": "--out", "-f": "--input-file", "-v": "--verbosity"}
# Any other option is taken to have a value, as those that a `main` adds mostly do.
_FLAG = re.compile(
    r"-[?hltsbeia#]+|--(help|list-[a-z-]+|success|break|nothrow|invisibles|abort|filenames-as-tags|libidentify"
    r"|skip-benchmarks|benchmark-no-analysis|allow-running-no-tests)"
)
_WITH_VALUE = re.compile(r"(--?[\w-]+)[=: ](.*)", re.DOTALL)
NOTHING = "~*"
MOST_NAMES = 200  # past this, globs stand for several tests
_PLAIN_NAME = re.compile(r"(?!(?i:exclude:))\w[ -~]*", re.ASCII)
_NOT_HIDDEN = "~[.]"
_TOKEN = re.compile(
    r'\s*(?:,|(?P<negation>~|exclude:)?\s*(?:(?P<tag>\[[^\]]*\])|"(?P<quoted>(?:\\.|[^"\\])*)"|(?P<bare>(?:\\.|[^\[,])+)))',
    re.DOTALL,
)


class Argument(NamedTuple):
    option: str
    value: str
    words: list[str]  # as they were written


def parse(words: Iterable[str]) -> list[Argument]:
    arguments = []
    left = list(words)
    while left:
        word = left.pop(0)
        if not word.startswith("-"):
            arguments.append(Argument(SPEC, word, [word]))
        elif found := _WITH_VALUE.fullmatch(word):
            arguments.append(Argument(_LONG.get(found[1], found[1]), found[2], [word]))
        elif left and not _FLAG.fullmatch(word) and not left[0].startswith("-"):
            value = left.pop(0)
            arguments.append(Argument(_LONG.get(word, word), value, [word, value]))
        else:
            arguments.append(Argument(word, "", [word]))
    return arguments


def values(arguments: Iterable[Argument], option: str) -> list[str]:
    return [each.value for each in arguments if each.option == option]


def last(arguments: Iterable[Argument], option: str) -> str | None:
    return next(reversed(values(arguments, option)), None)


def without(arguments: Iterable[Argument], *options: str) -> list[str]:
    return [word for each in arguments if each.option not in options for word in each.words]


def with_spec(words: Iterable[str], spec: str) -> list[str]:
    """The same command line, narrowed to the tests that this spec selects too."""
    arguments = parse(words)
    return [intersection(joined(values(arguments, SPEC)), spec), *without(arguments, SPEC)]


def intersection(own: str | None, wanted: str) -> str:
    """A spec for the tests that both select."""
    if not own:
        return joined([wanted]) or NOTHING
    pairs = product(alternatives(explicit(own)), alternatives(wanted))
    return ",".join("".join([*first, *second]) for first, second in pairs) or NOTHING


def explicit(spec: str) -> str:
    """Makes a spec say that it leaves hidden tests out. An added pattern that is not negated would select them."""
    parts = []
    for patterns in alternatives(spec) or [[]]:
        only_excludes = all(pattern.startswith("~") for pattern in patterns)
        parts.append("".join([*patterns, _NOT_HIDDEN if only_excludes else ""]))
    return ",".join(parts)


def joined(words: Iterable[str]) -> str:
    """One spec for several arguments, each of which goes on with the last alternative of the one before."""
    return "".join(token for word in words for token in _tokens(word))


def exactly(name: str, tags: Iterable[str] = (), other_tags: Iterable[str] = ()) -> str:
    """The spec for one name, as exact as Catch2 allows: it ignores case, and a star at either end is a wildcard."""
    name = re.sub("^exclude:", "Exclude:", name.strip())
    name = re.sub(r"^\*|\*$", "**", name)
    if "\n" in name:  # a file of specs has one on each line
        name = name.partition("\n")[0] + "*"
    wanted = [f"[{_escaped(tag)}]" for tag in tags]
    unwanted = [f"~[{_escaped(tag)}]" for tag in other_tags]
    return "".join([f'"{_escaped(name)}"', *wanted, *unwanted])


def alternatives(spec: str) -> list[list[str]]:
    """The patterns of each of the spec's alternatives."""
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


def specs_for(tests: list[str], catalogue: Catalogue, own: str, is_all: bool) -> list[str]:
    """The lines of an --input-file. The user's `own` spec stays, since it may rule out a test of the same name.

    `is_all` says that the catalogue has all tests that this spec selects, so that a glob reaches no others.
    """
    wanted = set(tests)
    others: dict[str, list[DeclaredTest]] = defaultdict(list)
    for test, entry in catalogue.entries.items():
        if test not in wanted:
            others[entry.name.lower()].append(entry)
    conditions = ["".join(patterns) for patterns in alternatives(own)] or [""]
    entries = [catalogue.entries.get(test) or DeclaredTest(test, "", 0) for test in tests]
    may_shorten = is_all and len(entries) > MOST_NAMES
    lengths = distinguishing_lengths(others, (entry.name.lower() for entry in entries)) if may_shorten else {}
    specs = []
    for entry in entries:
        name = entry.name.lower()
        if lengths.get(name, len(name) + 1) <= len(name) and _PLAIN_NAME.fullmatch(entry.name):
            specs.append(f'"{_escaped(name[: lengths[name]])}*"')
        else:
            specs.append(_only(entry, others.get(name, [])) + _without_lookalikes(entry.name, others))
    lines = [spec + condition for spec in dict.fromkeys(specs) for condition in conditions]
    return lines or [f'"*"{NOTHING}']  # an empty file would select all


def _only(entry: DeclaredTest, namesakes: list[DeclaredTest]) -> str:
    """The spec for one test, which its tags tell from others of its name."""
    if not namesakes:
        return exactly(entry.name)
    foreign = {tag for other in namesakes for tag in _tags(other)} - _tags(entry)
    return exactly(entry.name, sorted(_tags(entry)), sorted(foreign))


def _without_lookalikes(name: str, others: Iterable[str]) -> str:
    """A star at either end of a name selects more than that test."""
    if not name.startswith("*") and not name.endswith("*"):
        return ""
    lookalikes = [other for other in others if name.lower() in other and other != name.lower()]
    return "".join(f"~{exactly(other)}" for other in lookalikes)


def _tags(entry: DeclaredTest) -> set[str]:
    return set(re.findall(r"\[([^\]]*)\]", entry.tags.lower()))
