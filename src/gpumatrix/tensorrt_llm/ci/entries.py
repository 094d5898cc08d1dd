"""Reads an entry: a line of a test list or of waives.txt, or a test pasted from upstream's log or report."""

import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import UsageError, suggest
from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci.sources import DEFS

UNIT = "unittest/"
_MARKERS = "ISOLATION|TIMEOUT|SKIP|XFAIL|UNSTABLE"
_FIRST_MARKER = re.compile(rf"\s+(?=(?:{_MARKERS})\b)")
_MARKER = re.compile(rf"\b({_MARKERS})\b\s*(\((?:[^()]|\([^()]*\))*\)?|(?:(?!\b(?:{_MARKERS})\b).)*)")
_WRAPPED = re.compile(r"test_unittests\.py::test_unittests_v2\[(.*)\](.*)")
_TAKE_A_VALUE = ("-k", "-m", "--ignore", "--ignore-glob", "--deselect")
MOST_MINUTES = 7 * 24 * 60
_BEFORE = re.compile(r"^(?:(?:FAILED|ERROR|-)\s+)?(?:full:[^/\s]+/)?")
# A message after the id, or the outcome that -v prints there. An id's own parameters may hold anything.
_AFTER = re.compile(r"^((?:[^\[]|\[.*?\](?=\s|$))*?)\s+(?:- .*|(?:FAILED|ERROR|PASSED|SKIPPED)\b.*|<- .*)$")
_STAGE = re.compile(r"^([A-Z][\w+\[\]-]*)[/.]")
_FOLDERS = re.compile(r"^(?:.*?/)??(?:tests/integration/defs/|tests/(?=unittest/))")


class Waive(NamedTuple):
    action: str  # skip or xfail
    reason: str


@dataclass(frozen=True)
class ListEntry:
    id: str  # a node id under tests/integration/defs, or pytest's arguments if it starts with unittest/
    place: str  # FILE:LINE
    minutes: float | None = None
    is_isolated: bool = False
    waive: Waive | None = None
    words: tuple[str, ...] = ()  # of a unittest/ entry
    advice: str | None = None  # for a test that the user has named and no list has, should there be none such

    @property
    def is_unit(self) -> bool:
        return self.id.startswith(UNIT)

    @property
    def paths(self) -> list[str]:
        """Returns the folders, files and node ids that a unittest/ entry gives pytest."""
        pairs = zip(("", *self.words), self.words, strict=False)
        return [word.rstrip("/") for before, word in pairs if word.startswith(UNIT) and before not in _TAKE_A_VALUE]


def read_entry(line: str, place: str) -> ListEntry:
    """Reads one line, or raises ValueError with what is wrong."""
    text = unwrapped(line.partition("#")[0].strip())
    test, *rest = _FIRST_MARKER.split(text, maxsplit=1)
    if not test or not test.isprintable():
        raise ValueError("it has no test id that can be printed")
    markers = {name: _in_parentheses(detail) for name, detail in _MARKER.findall("".join(rest))}
    action = next((name for name in ("SKIP", "XFAIL") if name in markers), None)
    return ListEntry(
        test,
        place,
        minutes=_minutes(markers["TIMEOUT"]) if "TIMEOUT" in markers else None,
        is_isolated="ISOLATION" in markers,
        waive=Waive(action.lower(), f"{markers[action] or 'no reason given'} ({place})") if action else None,
        words=_words(test) if test.startswith(UNIT) else (),
    )


def unwrapped(text: str) -> str:
    """Upstream's reports name a unittest/ entry as the parameter of a test."""
    wrapped = _WRAPPED.fullmatch(text)
    return wrapped[1] + wrapped[2] if wrapped else text


def _in_parentheses(detail: str) -> str:
    detail = detail.strip(" ,")
    return detail[1:].removesuffix(")").strip() if detail.startswith("(") else detail


def _minutes(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", text) or not 0 < float(text) <= MOST_MINUTES:
        raise ValueError(f"TIMEOUT has {text!r}; give it minutes, as in TIMEOUT (90)")
    return float(text)


def _words(test: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(test))
    except ValueError:
        raise ValueError("its quotes are not closed") from None


def is_within(test: str, path: str) -> bool:
    """Tells whether a folder, a file, a class or a function holds that test, or is it."""
    return test == path or test.startswith((f"{path}/", f"{path}::", f"{path}["))


def read_pasted(pasted: str, ids: Collection[str], root: Path) -> tuple[str | None, ListEntry]:
    """Returns the stage in front of a pasted test, if any, and the test. `ids` are those of all lists."""
    text = _AFTER.sub(r"\1", _BEFORE.sub("", pasted.strip()))
    stage = _STAGE.match(text)
    text = _FOLDERS.sub("", text[stage.end() :] if stage else text)
    try:
        return (stage[1] if stage else None), read_entry(_with_slashes(text, ids, root), "--test")
    except ValueError as error:
        raise UsageError(f"--test {pasted!r}: {error}") from None


def advice_on(test: ListEntry, root: Path, ids: Collection[str]) -> str | None:
    """Returns what to say if a test turns out not to exist, or None where not even its file does."""
    file, _, within = test.id.partition("[")[0].partition("::")
    files = [root / "tests" / path.partition("::")[0] for path in test.paths] or [root / DEFS / file]
    if not all(map(os.path.exists, files)):
        return None
    names = re.findall(r"(?:def|class) ([Tt]est\w*)", text_of(files[0]) if files[0].is_file() else "")
    if not within or not names or within.rpartition("::")[2] in names:
        similar = [each for each in ids if each.startswith(f"{file}::{within}[")] if "[" in test.id else []
        return f"check {test.id}, and its parameters" + (f"; {suggest(test.id, similar)}" if similar else "")
    return f"there is no {test.id}; {suggest(within.rpartition('::')[2], names)}"


def _with_slashes(text: str, ids: Collection[str], root: Path) -> str:
    """Makes a node id of JUnit's form, folder.module.Class.test[parameters], which Jenkins' pages show."""
    name, bracket, parameters = text.partition("[")
    if "::" in name or "/" in name:
        return text
    if name == "test_unittests.test_unittests_v2":
        return f"test_unittests.py::test_unittests_v2[{parameters}"
    if listed := next((each for each in ids if _dotted(each) == text), None):
        return listed
    parts = name.split(".")
    for count in range(2, len(parts) + 1):
        file = "/".join(parts[:count]) + ".py"
        if file.startswith(UNIT) and (root / "tests" / file).is_file():
            return "::".join([file, *parts[count:]]) + bracket + parameters
    return text


def _dotted(test: str) -> str:
    name, bracket, parameters = test.partition("[")
    return re.sub(r"\.py::|::|/", ".", name) + bracket + parameters
