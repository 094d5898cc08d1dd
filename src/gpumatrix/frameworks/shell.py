"""Adds to a shell command what `bash -e -o pipefail` lacks, so that no failure in it goes unseen.

Bash goes on after `a && b` where `a` fails, and after `! a` where it does not, and a bare `wait` returns 0. The added
words call the functions of supervisor/shell/guards.sh. They add a line only after a here-document.
"""

import re
from collections.abc import Iterator
from itertools import dropwhile
from posixpath import basename
from typing import TYPE_CHECKING

from gpumatrix.supervisor.output.starts import STARTERS
from gpumatrix.supervisor.shell import before_its_program

if TYPE_CHECKING:
    from tree_sitter import Node

_Insertion = tuple[int, str]  # at which byte, and what

_MAY_LOSE_A_STATUS = re.compile(r"&&.*[;\n]\s*\S|(^|\s)! |\bwait\b", re.DOTALL)
_RESERVED_WORDS = {"then", "elif", "else", "fi", "do", "done", "esac", "}"}  # as a command's name, one was misread
_REFUSAL = (
    "echo 'gpumatrix: cannot parse this command, and so cannot keep the shell from dropping a failure in it."
    " Check its syntax, or move it into a script.' >&2; exit 2"
)
_BLOCKS = {"program", "subshell", "command_substitution", "compound_statement", "do_group", "case_item"}
_BRANCHES = {"if_statement", "elif_clause", "else_clause"}
_ENDS_WITH_ITS_LAST = {"program", "subshell", "command_substitution"}
# `question && b` and `a && decision` are ways to write `if`.
_QUESTIONS = {"test", "command", "type", "hash", "which", "grep", "pgrep", "cmp", "true", "false", "read"}
_DECISIONS = {"exit", "return", "break", "continue", "true", "false", ":"}
_ASSIGNMENTS = {"variable_assignment", "variable_assignments", "declaration_command"}
_BUILTIN = re.compile(
    r"[.:]|alias|break|builtin|cd|command|continue|coproc|echo|eval|exit|false|getopts|hash|jobs|kill|let|mapfile|popd"
    r"|printf|pushd|pwd|read(array)?|return|set|shift|shopt|source|test|trap|true|type|ulimit|umask|wait"
)
_WITH_EFFECTS = re.compile(r"`|[$<>]\(|\$\{[^}]*[=?]|\$\[")  # expansions that must not be made twice
_PYTHON_TESTS = re.compile(r"\b(pytest|unittest)\b")


def guarded(command: str, notes_starts: bool = False) -> str | None:
    """Returns the command with its guards, or None if it needs none.

    With `notes_starts` it also leaves a note of each program that it starts, for supervisor/output/starts.py.
    """
    if not notes_starts and not _MAY_LOSE_A_STATUS.search(command) and "PYTHONPATH=" not in command:
        return None
    import tree_sitter
    import tree_sitter_bash

    text = command.encode(errors="surrogateescape")
    root = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(text).root_node
    nodes = list(_walk(root))
    if root.has_error or any(_name(node) in _RESERVED_WORDS for node in nodes):
        return _REFUSAL if _MAY_LOSE_A_STATUS.search(command) else None
    insertions = [*_kept_statuses(nodes), *_awaited_jobs(nodes), *_kept_python_path(nodes)]
    if notes_starts:
        insertions += _noted_starts(nodes, is_one_program=before_its_program(command) is not None)
    for place, words in sorted(insertions, key=lambda insertion: insertion[0])[::-1]:
        text = text[:place] + words.encode(errors="surrogateescape") + text[place:]
    return text.decode(errors="surrogateescape") if insertions else None


# Failures before && and after !


def _kept_statuses(nodes: list["Node"]) -> Iterator[_Insertion]:
    for statement in filter(_has_unread_status, nodes):
        operands = _operands(statement)
        check = f"gpumatrix_keep_status {statement.start_point.row + 1}"
        separator = "\n" if _ends_with_document(statement) else "; "
        steps = list(dropwhile(_is_question, operands))
        if len(operands) == 1:
            if _is_negated(operands[0]):
                yield statement.end_byte, f"{separator}{check}"
        elif len(steps) < 2 or _is_decision(steps):
            continue
        elif len(steps) == len(operands):
            yield statement.end_byte, f"{separator}{check}"
        elif separator == "; ":
            yield steps[0].start_byte, "{ "
            yield statement.end_byte, f"; {check}; }}"


def _has_unread_status(node: "Node") -> bool:
    """Says whether the node is a statement whose status neither its block, nor `if`, nor `wait` looks at."""
    block = node.parent
    if not block or not node.is_named or _is_in_background(node) or _is_arithmetic(block):
        return False
    if block.type in _BRANCHES:
        return block.type == "else_clause" or any(each.type == "then" for each in _before(node))
    is_last = not any(each.is_named and each.type != "comment" for each in _after(node))
    return block.type in _BLOCKS and not (is_last and block.type in _ENDS_WITH_ITS_LAST)


def _operands(node: "Node") -> list["Node"]:
    """Splits a statement at each &&. One that ends with `|| b` is one operand."""
    if node.type == "redirected_statement" and (body := node.child_by_field_name("body")):
        for redirect in node.children_by_field_name("redirect"):
            if right := redirect.child_by_field_name("right"):  # as in `cat <<END && b`
                return [*_operands(body), *_operands(right)] if _has_child(redirect, "&&") else [node]
        return _operands(body)
    if node.type != "list" or not _has_child(node, "&&"):
        return [node]
    return [operand for side in _statements(node) for operand in _operands(side)]


def _is_question(node: "Node") -> bool:
    if node.type == "pipeline":
        return _is_negated(node) or _is_question(_statements(node)[-1])
    if node.type == "redirected_statement":
        return _is_question(node.named_children[0])
    if node.type in ("test_command", "negated_command") or _is_arithmetic(node):
        return True
    if node.type in ("list", "compound_statement", "subshell"):
        return all(map(_is_question, _statements(node)))
    return _name(node) in _QUESTIONS


def _is_decision(steps: list["Node"]) -> bool:
    last = steps[-1]
    if last.type == "compound_statement" and not _is_arithmetic(last):
        last = _statements(last)[-1]
    return _name(last) in _DECISIONS or (len(steps) == 2 and last.type in _ASSIGNMENTS)


def _is_negated(node: "Node") -> bool:
    return node.type == "negated_command" or (node.type == "pipeline" and _text(node).startswith("!"))


def _is_arithmetic(node: "Node") -> bool:
    return _has_child(node, "((")


def _ends_with_document(node: "Node") -> bool:
    return node.type == "heredoc_end" or (bool(node.children) and _ends_with_document(node.children[-1]))


# Jobs in the background


def _awaited_jobs(nodes: list["Node"]) -> Iterator[_Insertion]:
    calls = [node for node in nodes if _name(node) in ("wait", "kill")]
    if not any(_words(call) == ["wait"] for call in calls):
        return
    for call in calls:
        yield _word_nodes(call)[0].start_byte, "gpumatrix_"
    for node in nodes:
        if node.type == "&" and node.parent and node.parent.type in _BLOCKS | _BRANCHES:
            yield node.end_byte, " gpumatrix_add_job" + ("" if _is_followed_by_semicolons(node) else ";")


def _is_followed_by_semicolons(node: "Node") -> bool:
    return node.next_sibling is not None and node.next_sibling.type.startswith(";")


def _is_in_background(node: "Node") -> bool:
    return node.next_sibling is not None and node.next_sibling.type == "&"


# The programs that it starts


def _kept_python_path(nodes: list["Node"]) -> Iterator[_Insertion]:
    """Python finds there the module through which its processes are followed."""
    for node in nodes:
        is_whole_word = node.parent and node.parent.type != "concatenation"
        is_assignment = node.type in ("variable_assignment", "word", "concatenation") and is_whole_word
        if is_assignment and re.match(r"PYTHONPATH=.", _text(node)):
            yield node.end_byte, '"${GPUMATRIX_SITE:+:$GPUMATRIX_SITE}"'


def _noted_starts(nodes: list["Node"], is_one_program: bool) -> Iterator[_Insertion]:
    functions = {_text(node.child_by_field_name("name")) for node in nodes if node.type == "function_definition"}
    moves_its_output = any(_words(node) == ["exec"] for node in nodes)
    for node in nodes:
        if not _name(node) or _BUILTIN.fullmatch(_name(node)) or _name(node) in functions or _may_fail(node):
            continue
        first, *_ = _word_nodes(node)
        program = list(dropwhile(lambda word: _text(word) in ("time", "exec", "-p"), _word_nodes(node)))
        if not program or not re.match(r"""[\w./~$"']""", _text(program[0])) or "=" in _text(program[0]):
            continue
        words = list(map(_text, program))
        is_hidden = moves_its_output or _has_hidden_output(node)
        if is_hidden and _may_start_tests(words) and _text(first) != "exec":
            may_exec = is_one_program or _is_in_background(_statement_of(node))
            yield program[0].start_byte, f"gpumatrix_capture {'exec' if may_exec else 'call'} "
        elif "GTEST_OUTPUT=" not in _text(node):
            harmless = " ".join(word for word in words if not _WITH_EFFECTS.search(word) and "\n" not in word)
            place = program[0] if _text(first) == "time" else first
            becomes_it = "exec " if is_one_program else ""
            yield place.start_byte, f"GTEST_OUTPUT=$(gpumatrix_note {harmless}) {becomes_it}"


def _may_start_tests(words: list[str]) -> bool:
    name = words[0]
    return "/" in name or "$" in name or bool(STARTERS.fullmatch(name) or _PYTHON_TESTS.search(" ".join(words[:4])))


def _may_fail(node: "Node") -> bool:
    """Says whether the script looks at the command's status itself."""
    while (parent := node.parent) and parent.type not in _BLOCKS:
        is_before_or = parent.type == "list" and any(each.type == "||" for each in _after(node))
        is_condition = parent.type in ("if_statement", "elif_clause", "while_statement") and not _is_body(node)
        if is_before_or or is_condition or _is_negated(parent):
            return True
        node = parent
    return False


def _is_body(node: "Node") -> bool:
    return node.type == "do_group" or any(each.type == "then" for each in _before(node))


def _has_hidden_output(node: "Node") -> bool:
    """Says whether what the command prints may not reach the log."""
    while parent := node.parent:
        if parent.type in ("command_substitution", "process_substitution", "function_definition"):
            return True
        if any(re.match(r"[12&]?>(?!&[12])", _text(each)) for each in parent.children_by_field_name("redirect")):
            return True
        readers = [each for each in _after(node) if each.is_named] if parent.type == "pipeline" else []
        if any(basename(_name(each)) != "tee" for each in readers):
            return True
        node = parent
    return False


def _statement_of(node: "Node") -> "Node":
    return node.parent if node.parent and node.parent.type == "redirected_statement" else node


# The syntax tree


def _walk(root: "Node") -> Iterator["Node"]:
    """Leaves out here-documents, and backticks, whose text bash reads anew."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        if node.type != "heredoc_body" and not _has_child(node, "`"):
            waiting += reversed(node.children)


def _statements(node: "Node") -> list["Node"]:
    return [child for child in node.named_children if child.type != "comment"]


def _before(node: "Node") -> Iterator["Node"]:
    while sibling := node.prev_sibling:
        yield (node := sibling)


def _after(node: "Node") -> Iterator["Node"]:
    while sibling := node.next_sibling:
        yield (node := sibling)


def _has_child(node: "Node", kind: str) -> bool:
    return any(child.type == kind for child in node.children)


def _word_nodes(node: "Node") -> list["Node"]:
    """Returns a simple command's name and arguments, and nothing for any other node."""
    name = node.child_by_field_name("name") if node.type == "command" else None
    return [name, *node.children_by_field_name("argument")] if name else []


def _words(node: "Node") -> list[str]:
    return list(map(_text, _word_nodes(node)))


def _name(node: "Node") -> str:
    return "".join(map(_text, _word_nodes(node)[:1]))


def _text(node: "Node | None") -> str:
    return (node.text or b"").decode(errors="surrogateescape") if node else ""
