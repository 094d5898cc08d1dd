"""Turns the output of doctest's XML reporter into events."""

from __future__ import annotations

import re
from typing import Callable

from ..loop import Reader
from ..protocol import Lines
from .xml_listener import DeclaredTest
from .xml_stream import TAG, Element, RankEventWriter, XmlStream

_TOO_FEW_RANKS = "its MPI_TEST_CASE needs more ranks than the launch has"
_COLOURS = re.compile(rb"(?:\x1b\[[0-9;]*m)*")  # with which another reporter may end its last line
_TAG = re.compile(TAG.encode())
_UNFINISHED_TAG = re.compile(rb'<(TestSuite|TestCase|SubCase)( \w+="[^"<]*")* \w+="[^"<]*')  # a name has a line break
_DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>'
_WITH_TEXT = re.compile(rb"Original|Expanded|Exception|ExpectedException(String)?|Info|Text")
_OTHER_TAGS = re.compile(rb"Options|TestSuite|TestCase|SubCase|Expression|Message|OverallResults\w+")


class DoctestOutput:
    """Parts the XML reporter's lines from the others', since all of doctest's reporters write to one stream.

    A line is XML only if it is one of that reporter's tags, indented as it must be at that place.
    """

    def __init__(self, on_xml: Reader, on_other: Reader) -> None:
        self._on_xml, self._on_other = on_xml, on_other
        self._lines = Lines()
        self._open: list[bytes] = []  # tags
        self._held = b""  # until the next line tells what it is

    def feed(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            self._take(line)

    def _take(self, line: bytes) -> None:
        held, self._held = self._held, b""
        if held == _DECLARATION:  # the JUnit reporter writes one too
            (self._on_xml if line.startswith(b"<doctest") else self._on_other)(held + b"\n")
        elif held:
            line = held + b"\n" + line
        colours = _COLOURS.match(line)
        indented = line[colours.end() :] if colours else line
        plain = indented.lstrip(b" ")
        tag = _TAG.fullmatch(plain)
        if tag and self._is_due(tag, len(indented) - len(plain)):
            self._follow(tag)
            self._on_xml(indented + b"\n")
        elif self._open and _WITH_TEXT.fullmatch(self._open[-1]):
            self._on_xml(line + b"\n")
        elif indented == _DECLARATION or (self._open and _UNFINISHED_TAG.fullmatch(plain)):
            self._held = indented
        else:
            self._on_other(line + b"\n")

    def _is_due(self, tag: re.Match[bytes], indentation: int) -> bool:
        name, depth = tag["tag"], len(self._open)
        if tag["closing"]:
            return self._open[-1:] == [name] and indentation == 2 * (depth - 1)
        is_known = (_WITH_TEXT.fullmatch(name) or _OTHER_TAGS.fullmatch(name)) if depth else name == b"doctest"
        return bool(is_known) and indentation == 2 * depth

    def _follow(self, tag: re.Match[bytes]) -> None:
        if tag["closing"]:
            self._open.pop()
        elif not tag["empty"]:
            self._open.append(tag["tag"])


class DoctestStream:
    def __init__(self, writer: RankEventWriter, is_selected: Callable[[DeclaredTest], bool]) -> None:
        """The XML calls a test skipped also where a filter has left it out. `is_selected` tells those apart."""
        self._writer, self._is_selected = writer, is_selected
        self._case = Element("TestCase", {}, None)
        self._failed_tests: int | None = None  # by its summary
        self._is_dying = False
        self.feed = XmlStream(self._start, self._end, lambda _: None, with_children=("Expression", "Message")).feed

    def _start(self, element: Element) -> None:
        if element.tag == "doctest":
            self._failed_tests, self._is_dying = None, False
        elif element.tag == "Options":
            self._writer.start_run()
        elif element.tag == "TestCase" and element.names_around("TestSuite"):  # otherwise it is only listed
            self._start_test(element)

    def _start_test(self, case: Element) -> None:
        suite = "".join(case.names_around("TestSuite"))
        entry = DeclaredTest(case.get("name"), case.get("filename"), case.number("line"), suite)
        if case.get("skipped") != "true":
            self._case = case
            self._writer.start_test(entry, may_fail="true" in (case.get("may_fail"), case.get("should_fail")))
        elif self._is_selected(entry):
            is_for_mpi = case.get("description") == "MPI_TEST_CASE"
            self._writer.report_not_run(entry, _TOO_FEW_RANKS if is_for_mpi else "skipped by doctest")

    def _end(self, element: Element) -> None:
        if self._is_dying:  # it goes on to end the test and the run, as if neither had been cut short
            return
        if element.tag == "OverallResultsTestCases" and "failures" in element.attributes:
            self._failed_tests = element.number("failures")
        elif element.tag == "doctest" and self._failed_tests is not None:
            self._writer.end_run(self._failed_tests)
        elif element.get("crash") == "true":
            self._is_dying = True
            self._writer.die(element.text)
        elif element.tag == "OverallResultsAsserts" and self._writer.test is not None:
            self._end_test(element)
        elif lines := _failure_lines(element):
            self._fail(element, lines)

    def _fail(self, element: Element, lines: list[str]) -> None:
        lines += [f"logged: {info}" for info in element.texts("Info")]
        if subcases := element.names_around("SubCase"):
            lines.append(f"in subcase: {' / '.join(subcases)}")
        place = element if element.get("filename") else self._case
        self._writer.fail("\n".join(lines), place.get("filename"), place.number("line"))

    def _end_test(self, result: Element) -> None:
        if self._has_succeeded(result):
            self._writer.end_without_failure()
        elif self._case.get("should_fail") == "true":
            self._writer.end_unexpected_pass("passed, although it is marked should_fail")
        elif expected := result.get("expected_failures"):
            self._writer.end_unexpected_pass(
                f"no assertion failed, although it is marked expected_failures({expected})"
            )
        elif limit := self._case.get("timeout"):
            self._writer.end_failed(f"took longer than its timeout of {limit} s")
        else:
            self._writer.end_failed("failed without a failed assertion")

    def _has_succeeded(self, result: Element) -> bool:
        if "test_case_success" in result.attributes:
            return result.get("test_case_success") == "true"
        # Before 2.4.7, doctest does not say. Its summary then shows what this misses, such as a timeout.
        if expected := result.number("expected_failures"):
            return result.number("failures") == expected
        if self._case.get("should_fail") == "true":
            return self._writer.has_problems
        return self._case.get("may_fail") == "true" or not self._writer.has_problems


def _failure_lines(element: Element) -> list[str]:
    """The lines that describe a failure, or none for any other element."""
    kind = element.get("type")
    if element.tag == "Exception" and "crash" in element.attributes:
        return [f"the test threw an exception: {element.text}"]
    if element.tag == "Message" and "ERROR" in kind:
        return [element.text_of("Text")]
    if element.tag != "Expression" or element.get("success") == "true" or kind.startswith("WARN"):
        return []
    assertion = f"{kind}( {element.text_of('Original')} )"
    if element.texts("Expanded"):
        return [f"{assertion} with values: {element.text_of('Expanded')}"]
    thrown = f"threw: {element.text_of('Exception')}" if element.texts("Exception") else "did not throw"
    expected = element.texts("ExpectedException", "ExpectedExceptionString")
    return [f"{assertion} {thrown}", *(f"expected: {each}" for each in expected)]
