"""Reads the part of YAML that test lists use, since `nox -l` has only the standard library.

That is: mappings and sequences, by indentation or in brackets, and plain or quoted texts of one line. Every value stays
text. Anything else is refused with its line, and never guessed at.
"""

import json
import re
from typing import NamedTuple, Self

MOST_DEPTH = 50
_QUOTED = r"""(?:'(?:[^']|'')*'|"(?:[^"\\]|\\.)*")"""
# A quote starts a text only where a value starts. Elsewhere it is a character, and hides no comment.
_CONTENT = re.compile(rf"(?:(?:^|(?<=[-:,] )|(?<=[\[{{,])) *{_QUOTED}|(?<=\S)#|[^#])*")
_KEY = re.compile(rf"""({_QUOTED}|[^\s'"\[{{].*?) *:(?:\s+|$)""")
_FLOW_TOKEN = re.compile(rf"""\s*([\[\]{{}},]|:(?=\s)|{_QUOTED}:?|(?:[^\[\]{{}},:]|:(?!\s))+)""")


class Malformed(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Text(str):
    """It knows its line."""

    line: int

    @classmethod
    def at(cls, line: int, value: str) -> Self:
        text = cls(value)
        text.line = line
        return text


Node = Text | list["Node"] | dict[Text, "Node"] | None


class _Line(NamedTuple):
    number: int
    indent: int
    text: str

    @property
    def is_item(self) -> bool:
        return self.text == "-" or self.text.startswith("- ")


def parse(document: str) -> Node:
    lines = _lines(document)[::-1]  # the next is the last
    node = _block(lines, 0) if lines else None
    if lines:
        raise Malformed(lines[-1].number, "its indentation fits no line above it")
    return node


def _lines(document: str) -> list[_Line]:
    lines = []
    for number, raw in enumerate(document.split("\n"), 1):
        text = raw.lstrip(" ")
        found = _CONTENT.match(text) if "#" in text else None
        content = (found[0] if found else text).rstrip()
        if content.startswith("\t"):
            raise Malformed(number, "it is indented with a tab; use spaces")
        if content and content not in ("---", "..."):
            lines.append(_Line(number, len(raw) - len(text), content))
    return lines


def _block(lines: list[_Line], depth: int) -> Node:
    first = lines[-1]
    if depth > MOST_DEPTH:
        raise Malformed(first.number, "it is nested too deeply")
    if first.is_item:
        return _sequence(lines, depth)
    if _KEY.match(first.text):
        return _mapping(lines, depth)
    return _inline(lines.pop(), lines)


def _sequence(lines: list[_Line], depth: int) -> list[Node]:
    items, indent = [], lines[-1].indent
    while lines and lines[-1].indent == indent and lines[-1].is_item:
        line = lines.pop()
        if rest := line.text[1:].lstrip():
            lines.append(_Line(line.number, indent + len(line.text) - len(rest), rest))
        items.append(_block(lines, depth + 1) if lines and lines[-1].indent > indent else None)
    return items


def _mapping(lines: list[_Line], depth: int) -> dict[Text, Node]:
    mapping: dict[Text, Node] = {}
    indent = lines[-1].indent
    while lines and lines[-1].indent == indent and not lines[-1].is_item:
        line = lines.pop()
        if not (found := _KEY.match(line.text)):
            raise Malformed(line.number, "it is neither `key: value` nor an item that starts with `- `")
        key, rest = _scalar(line.number, found[1]), line.text[found.end() :]
        if isinstance(mapping.get(key), list | dict):
            raise Malformed(line.number, f"`{key}` comes twice, so that the first would be lost")
        if rest:
            mapping[key] = _inline(line._replace(text=rest), lines)
        elif lines and (lines[-1].indent > indent or (lines[-1].indent == indent and lines[-1].is_item)):
            mapping[key] = _block(lines, depth + 1)
        else:
            mapping[key] = None
    return mapping


def _inline(line: _Line, lines: list[_Line]) -> Node:
    """What stands in brackets may go on in the next lines."""
    if not line.text.startswith(("[", "{")):
        return _scalar(line.number, line.text)
    tokens = _tokens(line)
    while sum((token in ("[", "{")) - (token in ("]", "}")) for token in tokens) > 0:
        if not lines:
            raise Malformed(line.number, "a bracket is never closed")
        tokens += _tokens(lines.pop())
    tokens.reverse()
    node = _flow(tokens, line.number, 0)
    if tokens:
        raise Malformed(line.number, "text follows its closing bracket; put the value in quotes")
    return node


def _tokens(line: _Line) -> list[Text]:
    words = [word.strip() for word in _FLOW_TOKEN.findall(line.text + " ")]
    return [Text.at(line.number, word) for word in words if word]


def _flow(tokens: list[Text], start: int, depth: int) -> Node:
    token = tokens.pop()
    if token in ("]", "}", ",", ":") or depth > MOST_DEPTH:
        raise Malformed(start, "a value is missing in its brackets")
    if token not in ("[", "{"):
        return _scalar(token.line, token)
    items: list[Node] = []
    mapping: dict[Text, Node] = {}
    end = "]" if token == "[" else "}"
    while tokens[-1] != end:
        if token == "[":
            items.append(_flow(tokens, start, depth + 1))
        else:
            key = _flow_key(tokens, start)
            mapping[key] = _flow(tokens, start, depth + 1)
        if tokens[-1] != end and tokens.pop() != ",":
            raise Malformed(start, "a comma or a closing bracket is missing")
    tokens.pop()
    return items if token == "[" else mapping


def _flow_key(tokens: list[Text], start: int) -> Text:
    key = tokens.pop()
    if key.endswith(("':", '":')):
        return _scalar(key.line, key[:-1])
    if key in ("[", "]", "{", ",") or tokens.pop() != ":":
        raise Malformed(start, "its braces must hold `key: value`")
    return _scalar(key.line, key)


def _scalar(line: int, text: str) -> Text:
    if text.startswith(("'", '"')):
        if not re.fullmatch(_QUOTED, text):
            raise Malformed(line, "its quotes do not end with the value")
        try:
            return Text.at(line, text[1:-1].replace("''", "'") if text[0] == "'" else json.loads(text))
        except ValueError:
            raise Malformed(line, "its text has an escape that gpumatrix does not read; use single quotes") from None
    if text.startswith(tuple("*&!|>%@`")):
        raise Malformed(line, f"gpumatrix reads no value that starts with {text[0]}; write it out, or put it in quotes")
    return Text.at(line, text)
