"""Reads CMake's language: its commands, and conditions whose answer may not be known."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

Answer = bool | None  # None: only CMake can tell

_TOKEN = re.compile(
    r"#\[(?P<comment>=*)\[.*?\](?P=comment)\]|#[^\n]*"
    r'|\[(?P<level>=*)\[(?P<bracketed>.*?)\](?P=level)\]|"(?P<quoted>(?:[^"\\]|\\.)*)"'
    r'|(?P<plain>[()]|(?:[^\s()#"\\]|\\.)+)',
    re.DOTALL,
)
_FALSE = re.compile(r"|0|OFF|NO|FALSE|N|IGNORE|(.*-)?NOTFOUND", re.IGNORECASE)
UNKNOWN = "\0"  # stands in a text for the value of a variable that is not known


class Word(NamedTuple):
    text: str
    is_quoted: bool


class Call(NamedTuple):
    name: str  # in lower case
    words: list[Word]


def calls_in(text: str) -> Iterator[Call]:
    name, depth = "", 0
    words: list[Word] = []
    for token in _TOKEN.finditer(text):
        plain, quoted = token["plain"], token["bracketed"] or token["quoted"]
        depth += (plain == "(") - (plain == ")")
        if depth == 0 and plain == ")":
            yield Call(name.lower(), words[1:])
            words = []
        elif depth <= 0:
            name, depth = plain or name, 0
        elif plain or quoted is not None:
            words.append(Word(plain or quoted, is_quoted=not plain))


def truth(value: str) -> Answer:
    return None if UNKNOWN in value else not _FALSE.fullmatch(value)


def both(first: Answer, second: Answer) -> Answer:
    return False if False in (first, second) else first and second


def opposite(answer: Answer) -> Answer:
    return None if answer is None else not answer


def holds(condition: list[str], of_word: Callable[[str], Answer]) -> Answer:
    """Only NOT, AND and OR are followed: a comparison has no known answer."""
    words = list(condition)

    def operand() -> Answer:
        word = words.pop(0) if words else UNKNOWN
        if word == "NOT":
            return opposite(operand())
        if word == "(":
            answer = expression()
            del words[:1]
            return answer
        is_alone = True
        while words and words[0] not in ("AND", "OR", ")"):
            is_alone = False
            del words[0]
        return of_word(word) if is_alone else None

    def expression() -> Answer:
        answer = operand()
        while words and words[0] in ("AND", "OR"):
            is_and, other = words.pop(0) == "AND", operand()
            answer = both(answer, other) if is_and else opposite(both(opposite(answer), opposite(other)))
        return answer

    return expression()


def blocks(calls: list[Call], start: int) -> tuple[list[tuple[Call, list[Call]]], int]:
    """The branches of the if, or the body of the loop or function, that opens at `start`; and where the rest starts."""
    opening = calls[start].name
    branches: list[tuple[Call, list[Call]]] = [(calls[start], [])]
    depth = 1
    for position in range(start + 1, len(calls)):
        call = calls[position]
        depth += (call.name == opening) - (call.name == f"end{opening}")
        if depth == 0:
            return branches, position + 1
        if depth == 1 and opening == "if" and call.name in ("elseif", "else"):
            branches.append((call, []))
        else:
            branches[-1][1].append(call)
    return branches, len(calls)
