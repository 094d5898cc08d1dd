"""One line of a test list or of waives.txt, with its markers, and the timeouts in its test's source."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpumatrix.tensorrt_llm.checkout import text_of

UNIT = "unittest/"
_MARKERS = "ISOLATION|TIMEOUT|SKIP|XFAIL|UNSTABLE"
_FIRST_MARKER = re.compile(rf"\s+(?=(?:{_MARKERS})\b)")
_MARKER = re.compile(rf"\b({_MARKERS})\b\s*(\((?:[^()]|\([^()]*\))*\)?|(?:(?!\b(?:{_MARKERS})\b).)*)")
_WRAPPED = re.compile(r"test_unittests\.py::test_unittests_v2\[(.*)\](.*)")
_TAKE_A_VALUE = ("-k", "-m", "--ignore", "--ignore-glob", "--deselect")
MOST_MINUTES = 7 * 24 * 60
# Lines, not a syntax tree: some of these files are long enough to slow every command down.
_MARK_OR_DEFINITION = re.compile(
    r"^(?:[ \t]*@pytest\.mark\.timeout\((?:timeout=)?(\d{1,6})\b|( {4})?(?:class|def|async def) (\w+))", re.MULTILINE
)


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
    advice: str | None = None  # for a test that the user has named within an entry, should there be none such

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
    text = line.partition("#")[0].strip()
    if wrapped := _WRAPPED.fullmatch(text):  # as upstream's reports name a unittest/ entry
        text = wrapped[1] + wrapped[2]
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


class TimeoutMarks:
    """The `pytest.mark.timeout` decorators of upstream's integration tests, which go before its CI's default."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_file: dict[str, dict[str, int]] = {}

    def seconds(self, test: str) -> int | None:
        """Returns the timeout of a test's function, or else of its class."""
        file, _, name = test.partition("[")[0].partition("::")
        if file not in self._by_file:
            self._by_file[file] = _read_marks(text_of(self._folder / file) if file.endswith(".py") else "")
        marks = self._by_file[file]
        return marks.get(name) or marks.get(name.partition("::")[0])


def _read_marks(source: str) -> dict[str, int]:
    marks = {}
    outer, pending = "", ""
    for seconds, indent, name in _MARK_OR_DEFINITION.findall(source):
        if name and not indent:
            outer = name
        if name and pending:
            marks[f"{outer}::{name}" if indent else name] = int(pending)
        pending = seconds
    return marks
