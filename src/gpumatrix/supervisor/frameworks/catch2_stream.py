"""Turns the output of Catch2's XML reporter into events.

Catch2 2 takes only one reporter, which must be ours. So the gist of its console's output is written from the XML.
"""

from __future__ import annotations

import re
import textwrap
from typing import Callable

from ..events import Skipping
from .xml_listener import DeclaredTest
from .xml_stream import Element, RankEventWriter, XmlStream

_ROOTS = ("Catch", "Catch2TestRun")
_MAY_FAIL = re.compile(r"\[!(mayfail|shouldfail)\]", re.IGNORECASE)
_NO_FAILURES = ("CHECK_NOFAIL", "CHECKED_IF", "CHECKED_ELSE")  # --success shows these too
_UNKNOWN_EXPRESSION = "{Unknown expression"
_WIDTH = 79
_COLUMNS = {"successes": "passed", "failures": "failed", "expectedFailures": "failed as expected"}


class Catch2Stream:
    def __init__(self, writer: RankEventWriter, show: Callable[[str], None], is_only_reporter: bool) -> None:
        """Passes what other reporters have written to `show`; or, where there is none, what one would have."""
        self._writer, self._show, self._is_only_reporter = writer, show, is_only_reporter
        self._case: Element | None = None
        self._infos: list[str] = []  # of the next assertion
        self._why_skipped = ""
        self._assertions: Element | None = None  # the counts of the whole run
        self._failed_tests = 0
        self._is_dying = False
        self.feed = XmlStream(self._start, self._end, show, with_children=("Expression",)).feed

    def _start(self, element: Element) -> None:
        if element.tag in _ROOTS:
            self._assertions, self._is_dying = None, False
            self._writer.start_run()
        elif element.tag == "TestCase" and element.get("name"):
            self._case, self._infos, self._why_skipped = element, [], ""
            entry = DeclaredTest(element.get("name"), element.get("filename"), element.number("line"))
            self._writer.start_test(entry, may_fail=bool(_MAY_FAIL.search(element.get("tags"))))
        elif element.tag == "FatalErrorCondition":
            self._is_dying = True  # it goes on to end the test and the run, as if neither had been cut short

    def _end(self, element: Element) -> None:
        within = element.parent.tag if element.parent else None
        if element.tag == "FatalErrorCondition":
            self._print(_console_failure(self._writer.test, element, f"due to {element.text}"))
            self._writer.die(element.text)
        elif self._is_dying or within == "Expression":
            pass
        elif within in _ROOTS:
            self._take_totals(element)
        elif element.tag in _ROOTS and self._assertions:
            self._writer.end_run(self._failed_tests, self._assertions.number("failures"))
        elif self._writer.test is not None:
            self._follow_test(element, self._writer.test)

    def _take_totals(self, element: Element) -> None:
        if element.tag == "OverallResults":
            self._assertions = element
        elif element.tag == "OverallResultsCases" and self._assertions:
            self._failed_tests = element.number("failures")
            self._print(_console_summary(element, self._assertions))

    def _follow_test(self, element: Element, test: str) -> None:
        if element.tag == "Info":
            self._infos.append(element.text)
        elif element.tag in ("Expression", "Exception", "Failure"):
            self._take_assertion(element)
        elif element.tag == "Skip":
            self._why_skipped = self._why_skipped or element.text
            self._writer.send(Skipping(event="skipping", test=test, message=element.text))
        elif element.tag in ("StdOut", "StdErr", "Warning"):
            self._print(f"{element.text}\n")
        elif element.tag == "OverallResult":
            self._end_test(element)

    def _take_assertion(self, element: Element) -> None:
        infos, self._infos = self._infos, []
        if element.get("success") == "true" or element.get("type").endswith(_NO_FAILURES):
            return
        lines = [*_failure_lines(element), *(f"with message: {info}" for info in infos)]
        if sections := element.names_around("Section"):
            lines.append(f"in section: {' / '.join(sections)}")
        self._writer.fail("\n".join(lines), element.get("filename"), element.number("line"))
        self._print(_console_failure(self._writer.test, element, textwrap.indent("\n".join(lines), "  ")))

    def _end_test(self, result: Element) -> None:
        if result.get("success") == "true":
            self._writer.end_without_failure(self._why_skipped if result.number("skips") else None)
        elif self._case and "[!shouldfail]" in self._case.get("tags").lower():
            self._writer.end_unexpected_pass("passed, although it is tagged [!shouldfail]")
        else:
            self._writer.end_failed("failed without a failed assertion, as with --warn NoAssertions")

    def _print(self, text: str) -> None:
        if self._is_only_reporter:
            self._show(text)


def _failure_lines(element: Element) -> list[str]:
    if element.tag == "Failure":
        return [f"failed explicitly: {element.text}"]
    if element.tag == "Exception":
        return [f"unexpected exception: {element.text}"]
    code, values = element.text_of("Original"), element.text_of("Expanded")
    thrown = [f"unexpected exception: {text}" for text in element.texts("Exception")]
    if code.startswith(_UNKNOWN_EXPRESSION):
        return [f"{line} (at or after this line)" for line in thrown]
    assertion = f"{element.get('type')}( {code} )"
    return [assertion if values == code else f"{assertion} with expansion: {values}", *thrown]


def _console_failure(test: str | None, assertion: Element, complaint: str) -> str:
    rule = "-" * _WIDTH
    return f"{rule}\n{test}\n{rule}\n{assertion.get('filename')}:{assertion.get('line')}: FAILED:\n{complaint}\n\n"


def _console_summary(cases: Element, assertions: Element) -> str:
    if not _total(cases):
        text = "No tests ran"
    elif _total(assertions) and cases.number("successes") == _total(cases):
        text = f"All tests passed ({_plural(assertions, 'assertion')} in {_plural(cases, 'test case')})"
    else:
        text = f"{_row('test cases', cases)}\n{_row('assertions', assertions)}"
    return f"{'=' * _WIDTH}\n{text}\n\n"


def _total(counts: Element) -> int:
    return sum(map(counts.number, _COLUMNS))


def _plural(counts: Element, noun: str) -> str:
    passed = counts.number("successes")
    return f"{passed} {noun}" if passed == 1 else f"{passed} {noun}s"


def _row(label: str, counts: Element) -> str:
    cells = [f"{counts.number(attribute)} {word}" for attribute, word in _COLUMNS.items() if counts.number(attribute)]
    return " | ".join([f"{label}: {_total(counts) or '- none -'}", *cells])
