"""Reads the XML of Catch2 and doctest as it is written, and tells a rank's events: both run their tests alike.

An XML parser would wait for more input, and give up at a test's stray byte or at a second document.
"""

from __future__ import annotations

import codecs
import html
import re
import signal
import time
from typing import Callable, Collection

from ..events import (
    TEAR_DOWN,
    Dying,
    Problem,
    ProblemWithdrawn,
    RankEvent,
    TestEnded,
    TestOutcome,
    TestsEnded,
    TestsListed,
    TestsStarted,
    TestStarted,
)
from ..protocol import shorten
from .xml_listener import Catalogue, DeclaredTest, PartSelection

TAG = r'<(?P<closing>/?)(?P<tag>\w+)(?P<attributes>(?: [\w-]+="[^"<]*")*)(?P<empty>/?)>'
_MARKUP = re.compile(rf"{TAG}|<\?xml[^<>]*>|<!--[^<>]*>")
_ATTRIBUTE = re.compile(r'([\w-]+)="([^"]*)"')
MOST_PROBLEMS = 20  # of one test; a check in a loop may fail a million times
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL")


class Element:
    def __init__(self, tag: str, attributes: dict[str, str], parent: Element | None) -> None:
        self.tag, self.attributes, self.parent = tag, attributes, parent
        self.children: list[Element] = []
        self.text = ""  # once it has ended

    def get(self, attribute: str) -> str:
        return self.attributes.get(attribute, "")

    def number(self, attribute: str) -> int:
        """The attribute as a number, or 0 where there is none."""
        return int(self.get(attribute)) if self.get(attribute).isdecimal() else 0

    def texts(self, *tags: str) -> list[str]:
        return [child.text for child in self.children if child.tag in tags]

    def text_of(self, tag: str) -> str:
        return "".join(self.texts(tag))

    def names_around(self, tag: str) -> list[str]:
        """The names of the enclosing elements with that tag, the outermost first."""
        if self.parent is None:
            return []
        return self.parent.names_around(tag) + ([self.parent.get("name")] if self.parent.tag == tag else [])


class XmlStream:
    def __init__(
        self,
        on_start: Callable[[Element], None],
        on_end: Callable[[Element], None],
        on_stray: Callable[[str], None],
        with_children: Collection[str],
    ) -> None:
        """Passes text outside any element to `on_stray`. Only the tags `with_children` keep their children."""
        self._on_start, self._on_end, self._on_stray, self._with_children = on_start, on_end, on_stray, with_children
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""  # the start of a tag
        self._text: list[str] = []  # since the last tag
        self._open: Element | None = None

    def feed(self, data: bytes) -> None:
        text = self._unfinished + self._decoder.decode(data)
        place = 0
        for markup in _MARKUP.finditer(text):
            self._take_text(text[place : markup.start()])
            place = markup.end()
            if markup["tag"]:
                self._take_tag(markup)
        cut = text.rfind("<", place)
        if cut < 0:
            cut = len(text)
        self._take_text(text[place:cut])
        self._unfinished = text[cut:]

    def _take_text(self, text: str) -> None:
        if self._open:
            self._text.append(text)
        elif text.strip():
            self._on_stray(text)

    def _take_tag(self, markup: re.Match[str]) -> None:
        if not markup["closing"]:
            attributes = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(markup["attributes"])}
            self._open = Element(markup["tag"], attributes, self._open)
            self._text = []
            self._on_start(self._open)
        if (markup["closing"] or markup["empty"]) and self._open and self._open.tag == markup["tag"]:
            self._close(self._open)

    def _close(self, element: Element) -> None:
        element.text = html.unescape("".join(self._text)).strip()
        self._open, self._text = element.parent, []
        if element.parent and element.parent.tag in self._with_children:
            element.parent.children.append(element)
        self._on_end(element)


def elements_of(document: bytes, tag: str, with_children: Collection[str] = ()) -> list[Element]:
    """The elements with that tag in a whole document."""
    ended: list[Element] = []
    XmlStream(lambda _: None, ended.append, lambda _: None, with_children).feed(document)
    return [element for element in ended if element.tag == tag]


class RankEventWriter:
    def __init__(
        self, send: Callable[[RankEvent], None], catalogue: Catalogue, selection: PartSelection | None
    ) -> None:
        self.send, self._catalogue, self._selection = send, catalogue, selection
        self._wanted = set(selection.to_run) if selection else None
        self.test: str | None = None  # that is running
        self._entry = DeclaredTest("", "", 0)
        self._since = 0.0
        self._may_fail = False
        self._problems: list[Problem] = []
        self._withdrawn: Problem | None = None
        self._any_failed = self._last_failed = False

    def start_run(self) -> None:
        self.send(TestsStarted(event="tests-started"))
        for test, reason in self._selection.waived.items() if self._selection else ():
            self.send(TestEnded(event="test-ended", test=test, outcome="skipped", seconds=0, message=reason))

    def end_run(self, failed_tests: int, failed_assertions: int = 0) -> None:
        """The framework's own counts are a second witness."""
        if failed_assertions and self._withdrawn:  # Catch2 passes the test before a shared fixture's destructor
            self.send({**self._withdrawn, "test": f"{self._withdrawn['test']} (tear-down)", "shared": TEAR_DOWN})
        elif failed_tests and not self._any_failed:
            message = f"its summary counts failed tests ({failed_tests}), but it has named none"
            self.send(Problem(event="problem", cause="assertion", test=None, message=message))
        if self._selection and self._last_failed:  # it may have stopped for that, and owe the rest
            self.send(TestsListed(event="tests-listed", tests=self._selection.to_run))
        self.send(TestsEnded(event="tests-ended"))

    def report_not_run(self, entry: DeclaredTest, reason: str) -> None:
        """Reports a test that the framework has not run, unless we have left it out ourselves."""
        test = self._catalogue.name_of(entry)
        if self._wanted is None or test in self._wanted:
            self.send(TestEnded(event="test-ended", test=test, outcome="skipped", seconds=0, message=reason))

    def start_test(self, entry: DeclaredTest, may_fail: bool) -> None:
        self.test, self._entry, self._may_fail = self._catalogue.name_of(entry), entry, may_fail
        self._since, self._problems = time.monotonic(), []
        self.send(TestStarted(event="test-started", test=self.test))

    def fail(self, message: str, file: str, line: int) -> None:
        """Reports a failed assertion at once, because the test may never end; but not where the test may expect it."""
        if len(self._problems) == MOST_PROBLEMS:
            return
        problem = Problem(event="problem", cause="assertion", test=self.test, message=shorten(message))
        problem["file"], problem["line"] = file or None, line or None
        self._problems.append(problem)
        if not self._may_fail:
            self.send(problem)

    def die(self, message: str) -> None:
        """Reports a fault that the signal handler of the framework names. It also catches harmless signals."""
        name = message.partition(" ")[0]
        if name in _FAULTS:
            self.send(Dying(event="dying", signal=int(getattr(signal, name))))

    def end_failed(self, otherwise: str) -> None:
        """Ends the test as failed. `otherwise` says why, where no assertion has."""
        if not self._problems:
            self.fail(otherwise, self._entry.file, self._entry.line)
        for problem in self._problems if self._may_fail else ():
            self.send(problem)
        self._any_failed = True
        self._end("failed")

    def end_unexpected_pass(self, message: str) -> None:
        """Ends a test that declares that it fails, and has not. It may have failed on another rank."""
        if self._problems:
            self.end_failed(message)
            return
        problem = Problem(event="problem", cause="assertion", test=self.test, message=message, unexpected_pass=True)
        problem["file"], problem["line"] = self._entry.file or None, self._entry.line or None
        self.send(problem)
        self._any_failed = True
        self._end("passed")
        self._last_failed = True

    @property
    def has_problems(self) -> bool:
        return bool(self._problems)

    def end_without_failure(self, why_skipped: str | None = None) -> None:
        if self._problems and not self._may_fail:
            self.send(ProblemWithdrawn(event="problem-withdrawn", test=self.test))
            self._withdrawn = self._problems[0]
        if self._problems:
            self._end("xfailed", f"expected to fail: {self._problems[0]['message']}")
        elif why_skipped is None:
            self._end("passed")
        else:
            self._end("skipped", why_skipped)

    def _end(self, outcome: TestOutcome, message: str = "") -> None:
        if self.test is not None:
            seconds = time.monotonic() - self._since
            self.send(TestEnded(event="test-ended", test=self.test, outcome=outcome, seconds=seconds, message=message))
        self.test, self._may_fail = None, False
        self._last_failed = outcome in ("failed", "xfailed")
