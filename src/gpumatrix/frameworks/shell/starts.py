"""Has a command note the programs that it starts, and lets its Python processes be followed."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from posixpath import basename
from typing import TYPE_CHECKING

from gpumatrix.frameworks.shell import syntax
from gpumatrix.frameworks.shell.syntax import BLOCKS, Insertion, Script
from gpumatrix.supervisor.output.starts import STARTERS
from gpumatrix.supervisor.shell import before_its_program

if TYPE_CHECKING:
    from tree_sitter import Node

_BUILTIN = re.compile(
    r"[.:]|alias|break|builtin|cd|command|continue|coproc|echo|eval|exit|false|getopts|hash|jobs|kill|let|mapfile|popd"
    r"|printf|pushd|pwd|read(array)?|return|set|shift|shopt|source|test|trap|true|type|ulimit|umask|wait"
)
_WITH_EFFECTS = re.compile(r"`|[$<>]\(|\$\{[^}]*[=?]|\$\[")  # expansions that must not be made twice
_USES_PYTHON_PATH = re.compile(r"""(?<!\S)(?!["']?PYTHONPATH=)\S*\$\{?PYTHONPATH""")


def kept_python_path(script: Script) -> Iterator[Insertion]:
    """Python finds there the module through which its processes are followed."""
    if _USES_PYTHON_PATH.search(script.command):  # perhaps as one folder
        return
    for node in script.nodes:
        is_argument = node.parent and STARTERS.fullmatch(basename(syntax.name(node.parent)))
        if (node.type == "variable_assignment" or is_argument) and re.match(r"PYTHONPATH=.", syntax.text(node)):
            yield node.end_byte, '"${GPUMATRIX_SITE:+:$GPUMATRIX_SITE}"'


def noted_starts(script: Script) -> Iterator[Insertion]:
    functions, is_one_program = script.functions, before_its_program(script.command) is not None
    moves_its_output = any(syntax.words(node) == ["exec"] for node in script.nodes)
    for node in script.nodes:
        program = list(dropwhile(lambda word: syntax.text(word) in ("time", "exec", "-p"), syntax.word_nodes(node)))
        name = syntax.text(program[0]) if program else ""
        if not re.match(r"""[\w./~$"']""", name) or "=" in name or _BUILTIN.fullmatch(name) or name in functions:
            continue
        first = program[0] if syntax.name(node) == "time" else syntax.word_nodes(node)[0]
        words = list(map(script.as_written, program))
        if moves_its_output or _has_hidden_output(node) or _may_fail(node) or _WITH_EFFECTS.search(words[0]):
            may_exec = is_one_program or _has_a_shell_of_its_own(node)
            how = "last" if syntax.text(first) == "exec" else "exec" if may_exec else "call"
            yield first.start_byte, f"gpumatrix_capture {how} "
        elif "GTEST_OUTPUT=" not in syntax.text(node):
            harmless = " ".join(word for word in words if not _WITH_EFFECTS.search(word) and "\n" not in word)
            becomes_it = "exec " if is_one_program else ""
            yield first.start_byte, f"GTEST_OUTPUT=$(gpumatrix_note {harmless}) {becomes_it}"


def _may_fail(node: "Node") -> bool:
    """Says whether the script looks at the command's status itself."""
    while (parent := node.parent) and parent.type not in BLOCKS:
        is_condition = parent.type in ("if_statement", "elif_clause", "while_statement") and not _is_body(node)
        has_or = any(part.type == "||" and part.start_byte >= node.end_byte for part in syntax.flattened(parent))
        if has_or or is_condition or parent.type == "negated_command":
            return True
        node = parent
    return False


def _is_body(node: "Node") -> bool:
    return node.type == "do_group" or any(each.type == "then" for each in syntax.before(node))


def _has_hidden_output(command: "Node") -> bool:
    """Says whether what the command prints may not reach the log."""
    node: Node | None = command
    while node:
        if node.type in ("command_substitution", "process_substitution", "function_definition"):
            return True
        if any(re.match(r"[12&]?>(?!&[12])", syntax.text(each)) for each in node.children_by_field_name("redirect")):
            return True
        is_piped = node.parent is not None and node.parent.type == "pipeline"
        if is_piped and any(each.is_named and basename(syntax.name(each)) != "tee" for each in syntax.after(node)):
            return True
        node = node.parent
    return False


def _has_a_shell_of_its_own(command: "Node") -> bool:
    """If so, the program must take that shell's place, or a signal for it would miss it."""
    node = command.parent if command.parent and command.parent.type == "redirected_statement" else command
    is_alone = node.parent is not None and node.parent.type == "subshell" and len(syntax.statements(node.parent)) == 1
    return is_alone or (node.next_sibling is not None and node.next_sibling.type in ("&", "|", "|&"))
