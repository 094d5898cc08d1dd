"""Keeps the statuses that bash drops: of `a` in `a && b` and in `! a`, and of the jobs that `wait` waits for."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import TYPE_CHECKING

from gpumatrix.frameworks.shell import syntax
from gpumatrix.frameworks.shell.syntax import BLOCKS, BRANCHES, Insertion, Script

if TYPE_CHECKING:
    from tree_sitter import Node

_Step = list["Node"]  # the commands and operators between two &&

_ENDS_WITH_ITS_LAST = {"program", "subshell", "command_substitution"}
_COMPOUNDS = re.compile(r"subshell|(compound|for|c_style_for|while|if|case)_statement")
# `question && b` and `a && decision` are ways to write `if`.
_QUESTION = re.compile(r"(test|command -[vV]|kill -0|type|hash|which|ls|p?grep|cmp|true|false|read)( |$)")
_DECISIONS = {"exit", "return", "break", "continue", "true", "false", ":"}
_ASSIGNMENTS = {"variable_assignment", "variable_assignments", "declaration_command"}
_READS_THE_STATUS = re.compile(r"[^;\n]*\$\{?(\?|PIPESTATUS)")


def kept_statuses(script: Script) -> Iterator[Insertion]:
    functions = script.functions
    for statement in filter(_is_plain_statement, script.nodes):
        following = syntax.next_statement(statement)
        if following and _READS_THE_STATUS.match(script.as_written(following)):
            continue
        operands = _operands(statement)
        steps = list(dropwhile(lambda step: _asks(step, functions), operands))
        is_chain = len(steps) > 1 and not _is_decision(steps)
        if is_chain:
            yield from _checks_within(statement, steps, functions)
        if not following and statement.parent and statement.parent.type in _ENDS_WITH_ITS_LAST:
            continue
        check = f"; gpumatrix_keep_status {statement.start_point.row + 1}"
        if is_chain and len(steps) < len(operands):
            yield steps[0][0].start_byte, "{ "
            yield statement.end_byte, f"{check}; }}"
        elif is_chain or (len(operands) == 1 and _is_assertion(operands[0])):
            yield statement.end_byte, check


def _is_plain_statement(node: "Node") -> bool:
    """Says whether the node is a statement whose status neither `if` nor `wait` looks at."""
    block = node.parent
    if not block or not node.is_named or node.type == "comment":
        return False
    if syntax.is_in_background(node) or _is_arithmetic(block):
        return False
    if block.type in BRANCHES:
        return block.type == "else_clause" or any(each.type == "then" for each in syntax.before(node))
    return block.type in BLOCKS


def _operands(statement: "Node") -> list[_Step]:
    """Splits a statement at each && after its last ||."""
    parts = syntax.flattened(statement)
    last_or = max((index for index, part in enumerate(parts) if part.type == "||"), default=-1)
    steps: list[_Step] = [[]]
    for index, part in enumerate(parts):
        if part.type == "&&" and index > last_or:
            steps.append([])
        else:
            steps[-1].append(part)
    return steps


def _checks_within(statement: "Node", steps: list[_Step], functions: dict[str, "Node"]) -> Iterator[Insertion]:
    """Before an &&, bash turns `-e` off for all of a loop, a group or a function. So each ends a list of its own."""
    operators = [part for part in syntax.flattened(statement) if part.type == "&&"]
    for step, operator in zip(steps[:-1], operators[1 - len(steps) :], strict=True):
        is_compound = _COMPOUNDS.fullmatch(step[0].type) or syntax.name(step[0]) in functions
        if is_compound and not _has_or(step) and not _asks(step, functions):
            yield operator.start_byte, "; (exit $?) "


def _asks(step: _Step, functions: dict[str, "Node"]) -> bool:
    if _has_or(step):
        return all(_is_question(part, functions) for part in step if part.is_named)
    return _is_assertion(step) or _is_question(step[-1], functions)


def _is_question(node: "Node", functions: dict[str, "Node"]) -> bool:
    if node.type in ("test_command", "negated_command") or _is_arithmetic(node):
        return True
    if body := functions.get(syntax.name(node)):
        return _is_question(body, {})
    if node.type in ("compound_statement", "subshell"):
        return all(_asks(step, functions) for each in syntax.statements(node) for step in _operands(each))
    return bool(_QUESTION.match(" ".join(syntax.words(node))))


def _is_decision(steps: list[_Step]) -> bool:
    last = steps[-1][-1]
    if last.type == "compound_statement" and not _is_arithmetic(last):
        last = syntax.statements(last)[-1]
    return syntax.name(last) in _DECISIONS or (len(steps) == 2 and last.type in _ASSIGNMENTS)


def _is_assertion(step: _Step) -> bool:
    return step[0].type == "negated_command" and not _has_or(step)


def _has_or(step: _Step) -> bool:
    return any(part.type == "||" for part in step)


def _is_arithmetic(node: "Node") -> bool:
    return syntax.has_child(node, "((")


def awaited_jobs(script: Script) -> Iterator[Insertion]:
    calls = [node for node in script.nodes if syntax.name(node) in ("wait", "kill")]
    if all(syntax.name(call) == "kill" for call in calls):
        return
    kills = any(syntax.name(call) == "kill" and "-0" not in syntax.words(call) for call in calls)
    for node in script.nodes:
        job = node.prev_sibling
        if node.type != "&" or not job or not node.parent or node.parent.type not in BLOCKS | BRANCHES:
            continue
        # Once a pipeline has ended, `wait` knows only its last status. A group keeps that of any part, but has a pid.
        may_be_killed = kills and "$!" in syntax.text(syntax.next_statement(node))
        if not may_be_killed and any(part.type in ("|", "|&") for part in syntax.flattened(job)):
            yield job.start_byte, "{ "
            yield node.start_byte, "; } "
        ends_a_case = node.next_sibling is not None and node.next_sibling.type.startswith(";")
        yield node.end_byte, " gpumatrix_add_job" + ("" if ends_a_case else ";")
    yield from ((syntax.word_nodes(call)[0].start_byte, "gpumatrix_") for call in calls)
