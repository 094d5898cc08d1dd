"""Reads a test list's YAML into lists, dicts and texts that know their line. Every value stays text."""

from typing import Self

import yaml

MOST_DEPTH = 50
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_QUOTE_IT = "write the value out, or put it in quotes"
# What to advise, by a part of what PyYAML says that it was reading.
_REMEDIES = {
    "flow": "check its brackets and commas",
    "simple key": "it is neither `key: value` nor an item that starts with `- `",
    "next token": "indent with spaces and never a tab, and put a value that starts with a symbol in quotes",
    "alias": _QUOTE_IT,
    "anchor": _QUOTE_IT,
    "quoted": "check its quotes",
}


class Malformed(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Text(str):
    """A scalar, with the number of its line."""

    line: int

    @classmethod
    def at(cls, line: int, value: str) -> Self:
        text = cls(value)
        text.line = line
        return text


Node = Text | list["Node"] | dict[Text, "Node"] | None


def parse(document: str) -> Node:
    try:
        _check_events(document)
        root = yaml.compose(document, _LOADER)
    except yaml.MarkedYAMLError as error:
        raise _malformed(error, last_line=document.rstrip("\n").count("\n") + 1) from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character)
        line = document.partition(character)[0].count("\n") + 1
        raise Malformed(line, f"YAML does not allow the character {character!r}; remove it") from None
    return _plain(root) if root else None


def _check_events(document: str) -> None:
    """Refuses what must not reach `compose`: aliases can expand without bound, and its C code recurses without one."""
    depth = 0
    for event in yaml.parse(document, _LOADER):
        line = event.start_mark.line + 1 if event.start_mark else 1
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MOST_DEPTH:
            raise Malformed(line, "it is nested too deeply")
        if getattr(event, "anchor", None) or getattr(event, "tag", None):
            raise Malformed(line, f"gpumatrix reads no value that starts with *, & or !; {_QUOTE_IT}")
        if not isinstance(event, yaml.ScalarEvent):
            continue
        if event.style in ("|", ">"):
            raise Malformed(line, f"gpumatrix reads no value that starts with {event.style}; {_QUOTE_IT}")
        # YAML would join an entry that is indented too far to the one above it, and neither would run.
        if event.end_mark and event.end_mark.line + 1 > line:
            raise Malformed(line + 1, "it continues the text above it; check its indentation, and the quotes")


def _malformed(error: yaml.MarkedYAMLError, last_line: int) -> Malformed:
    remedy = next((text for part, text in _REMEDIES.items() if part in (error.context or "")), None)
    mark = error.context_mark if remedy else error.problem_mark
    line = min(mark.line + 1, last_line) if mark else 1
    return Malformed(line, f"it is no valid YAML ({error.problem}); {remedy or 'check its indentation and quotes'}")


def _plain(node: yaml.Node) -> Node:
    if isinstance(node, yaml.ScalarNode):
        return Text.at(node.start_mark.line + 1, node.value) if node.value or node.style else None
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    mapping: dict[Text, Node] = {}
    for key_node, value in node.value:
        key = _plain(key_node)
        if not isinstance(key, Text):
            raise Malformed(key_node.start_mark.line + 1, "a key must be a text")
        if isinstance(mapping.get(key), list | dict):
            raise Malformed(key.line, f"`{key}` comes twice, so that the first would be lost")
        mapping[key] = _plain(value)
    return mapping
