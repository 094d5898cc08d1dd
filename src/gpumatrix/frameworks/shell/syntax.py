"""Parses a shell command with tree-sitter, and keeps from it the forms that its grammar misreads."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

Insertion = tuple[int, str]  # at which byte, and what

BLOCKS = {"program", "subshell", "command_substitution", "compound_statement", "do_group", "case_item"}
BRANCHES = {"if_statement", "elif_clause", "else_clause"}
_RESERVED_WORDS = {"then", "elif", "else", "fi", "do", "done", "esac", "}"}  # as a command's name, one was misread
_DOCUMENT = re.compile(rb"""(?<!<)<<(?!<)-?[ \t]*["'\\]?([^\s"'\\;&|<>()]+)""")
# Each form, and the start of a plain one that takes its place. The last byte of that fills the rest.
_MASKS = {
    rb"""\$\{(?:[^{}()`"'\n]*)\}|\$\(\([^()`"'\n]*\)\)""": b"$x",
    rb"(?<= )\\[()](?= )": b" ",
    rb"<<<|<>": b"< ",
    rb"\btime(?: -p)? +(?=[{(]|(?:for|while|until|if) )": b" ",
}


@dataclass(frozen=True)
class Script:
    source: bytes
    nodes: list["Node"]  # of the masked source, in which every byte has the same place

    @property
    def command(self) -> str:
        return self.source.decode(errors="surrogateescape")

    @property
    def functions(self) -> dict[str, "Node"]:
        """Their bodies, by name."""
        found = (node for node in self.nodes if node.type == "function_definition")
        return {text(node.child_by_field_name("name")): node.child_by_field_name("body") or node for node in found}

    def as_written(self, node: "Node") -> str:
        return self.source[node.start_byte : node.end_byte].decode(errors="surrogateescape")

    def with_insertions(self, insertions: Iterable[Insertion]) -> str:
        """Those for one place stay in their order."""
        source = self.source
        for place, words in sorted(insertions, key=lambda insertion: insertion[0])[::-1]:
            source = source[:place] + words.encode(errors="surrogateescape") + source[place:]
        return source.decode(errors="surrogateescape")


def parse(command: str) -> Script | None:
    import tree_sitter
    import tree_sitter_bash

    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    source = command.encode(errors="surrogateescape")
    while True:
        masked = _masked(source)
        root = parser.parse(masked).root_node
        nodes = list(_walk(root))
        place = min(_missed_line_ends(nodes, masked), default=None)
        if place is None or source[place : place + 1] == b";":
            break
        source = source[:place] + b";" + source[place:]
    is_misread = place is not None or root.has_error or any(name(node) in _RESERVED_WORDS for node in nodes)
    return None if is_misread else Script(source, nodes)


def _masked(source: bytes) -> bytes:
    """A here-document becomes a redirection from a file, and blank lines."""
    masked = bytearray(source)
    for start in _DOCUMENT.finditer(source):
        tabs = rb"\t*" if start[0].startswith(b"<<-") else b""
        body = re.compile(rb"\n(?:.*\n)*?" + tabs + re.escape(start[1]) + rb"$", re.M).search(source, start.end())
        if body and masked[start.start()] == source[start.start()]:  # otherwise it is within another's text
            masked[start.start() + 1] = ord(" ")
            masked[body.start() : body.end()] = re.sub(rb"[^\n]", b" ", body[0])
    for pattern, plain in _MASKS.items():
        for found in list(re.finditer(pattern, bytes(masked))):
            masked[found.start() : found.end()] = plain.ljust(len(found[0]), plain[-1:])
    return bytes(masked)


def _missed_line_ends(nodes: list["Node"], source: bytes) -> Iterator[int]:
    """After a long pipeline the grammar may take the next line for more arguments."""
    for node in nodes:
        if node.type in ("command", "redirected_statement", "file_redirect"):
            for one, other in pairwise(each for each in node.children if each.type != "comment"):
                between = source[one.end_byte : other.start_byte + 1]
                if re.search(rb"(?<!\\)\n", between):
                    yield one.end_byte


def _walk(root: "Node") -> Iterator["Node"]:
    """Leaves out backticks, whose text bash reads anew."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        if node.type != "heredoc_body" and not has_child(node, "`"):
            waiting += reversed(node.children)


def flattened(node: "Node") -> list["Node"]:
    """Returns a statement's commands and operators in their order. The grammar does not nest them as bash does."""
    if node.type in ("list", "pipeline"):
        return [part for child in node.children if child.type != "comment" for part in flattened(child)]
    body = node.child_by_field_name("body") if node.type == "redirected_statement" else None
    return flattened(body) if body else [node]


def statements(node: "Node") -> list["Node"]:
    return [child for child in node.named_children if child.type != "comment"]


def before(node: "Node") -> Iterator["Node"]:
    while sibling := node.prev_sibling:
        yield (node := sibling)


def after(node: "Node") -> Iterator["Node"]:
    while sibling := node.next_sibling:
        yield (node := sibling)


def next_statement(node: "Node") -> "Node | None":
    return next((each for each in after(node) if each.is_named and each.type != "comment"), None)


def has_child(node: "Node", kind: str) -> bool:
    return any(child.type == kind for child in node.children)


def is_in_background(node: "Node") -> bool:
    return node.next_sibling is not None and node.next_sibling.type == "&"


def word_nodes(node: "Node") -> list["Node"]:
    """Returns a simple command's name and arguments, and nothing for any other node."""
    first = node.child_by_field_name("name") if node.type == "command" else None
    return [first, *node.children_by_field_name("argument")] if first else []


def words(node: "Node") -> list[str]:
    return list(map(text, word_nodes(node)))


def name(node: "Node") -> str:
    return "".join(map(text, word_nodes(node)[:1]))


def text(node: "Node | None") -> str:
    return (node.text or b"").decode(errors="surrogateescape") if node else ""
