"""Says whether a failure has kept a test from further calls, in which it might have talked to the other ranks."""

from __future__ import annotations

import ast
import linecache
import os
import traceback
from typing import Any

_LIBRARY = ("-packages/", f"{os.path.dirname(os.__file__)}/", f"{os.path.dirname(__file__)}/")
_CHECKS = ("AssertionError", "Failed", "XFailed")


def place_of_early_exit(error: BaseException) -> str | None:
    """The failure's place, unless it is a check after which the test would have called nothing more."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not _is_of_library(each.filename)]
    is_check = any(kind.__name__ in _CHECKS for kind in type(error).__mro__)
    if is_check and frames and not any(_has_later_calls(each.filename, each.lineno or 0) for each in frames):
        return None
    return " ".join(f"{each.filename}:{each.lineno}" for each in frames) or type(error).__name__


def _is_of_library(file: str) -> bool:
    return file.startswith("<frozen") or any(folder in file for folder in _LIBRARY)


def _has_later_calls(file: str, line: int) -> bool:
    """Whether the function around that line has a call after it, or in a loop around it."""
    try:
        node: Any = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return True
    later: list[ast.AST] = []
    is_in_function = False
    while found := _statement_at(node, line):
        node, rest = found
        later += rest
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            later, is_in_function = [], True
        elif isinstance(node, (ast.For, ast.AsyncFor, ast.While)):
            later += node.body
    return not is_in_function or any(isinstance(each, ast.Call) for part in later for each in ast.walk(part))


def _statement_at(node: Any, line: int) -> tuple[ast.AST, list[ast.AST]] | None:
    """The node's own statement that has the line, and those that follow it in its block."""
    for name in ("body", "orelse", "handlers", "finalbody", "cases"):
        block = getattr(node, name, [])
        for index, statement in enumerate(block):
            first = getattr(statement, "pattern", statement)  # a `case` has no lines of its own
            last = statement.body[-1] if first is not statement else statement
            if first.lineno <= line <= last.end_lineno:
                return statement, block[index + 1 :] if name not in ("handlers", "cases") else []
    return None
