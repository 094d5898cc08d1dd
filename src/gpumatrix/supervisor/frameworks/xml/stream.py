"""Reads the XML of Catch2 and doctest as it is written.

An XML parser would wait for more input, and give up at a test's stray byte or at a second document.
"""

from __future__ import annotations

import codecs
import html
import re
from typing import Callable, Collection

TAG = r'<(?P<closing>/?)(?P<tag>\w+)(?P<attributes>(?: [\w-]+="[^"<]*")*)(?P<empty>/?)>'
_MARKUP = re.compile(rf"{TAG}|<\?xml[^<>]*>|<!--[^<>]*>")
_ATTRIBUTE = re.compile(r'([\w-]+)="([^"]*)"')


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
