"""All of doctest's reporters write to one stream. This parts the XML reporter's lines from the others'."""

from __future__ import annotations

import re

from ...loop import Reader
from ...protocol import Lines
from ..xml.stream import TAG

_COLOURS = re.compile(rb"(?:\x1b\[[0-9;]*m)*")  # with which another reporter may end its last line
_TAG = re.compile(TAG.encode())
_UNFINISHED_TAG = re.compile(rb'<(TestSuite|TestCase|SubCase)( \w+="[^"<]*")* \w+="[^"<]*')  # a name has a line break
_DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>'
_WITH_TEXT = re.compile(rb"Original|Expanded|Exception|ExpectedException(String)?|Info|Text")
_OTHER_TAGS = re.compile(rb"Options|TestSuite|TestCase|SubCase|Expression|Message|OverallResults\w+")


class DoctestOutput:
    """A line is XML only if it is one of that reporter's tags, indented as it must be at that place."""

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
