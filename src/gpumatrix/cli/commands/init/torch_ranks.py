"""Finds how many ranks a file of torch tests starts or asks for. A `world_size` that is only data does not count."""

import ast
import re
from collections.abc import Iterator

MOST_RANKS = 8  # a larger number is seldom one of real processes
_OPTION = re.compile(r"--nproc.per.node\W{1,4}(\d+)\b")
_STARTER = re.compile(r"spawn|launch|(^|_)run(_|$)|init_process_group", re.IGNORECASE)
_TEST_CLASS = re.compile(r"MultiProc|DistributedTest|DTensorTestBase|FSDPTest")


def rank_counts(module: ast.Module) -> list[int]:
    numbers = list(map(int, _OPTION.findall(ast.unparse(module))))
    constants = [node for node in module.body if isinstance(node, ast.Assign)]
    for scope in _scopes(module.body):
        for count in (each for node in ast.walk(scope) for each in _counts_in(node)):
            values = _values_of(count.id, [*ast.walk(scope), *constants]) if isinstance(count, ast.Name) else [count]
            numbers += [number for value in values for number in _literals(value)]
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef) and any(_TEST_CLASS.search(ast.unparse(base)) for base in node.bases):
            numbers += [number for value in _world_sizes_of(node) for number in _literals(value)]
    return [number for number in numbers if number <= MOST_RANKS]


def _scopes(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields each function, method and other statement."""
    for node in body:
        yield from _scopes(node.body) if isinstance(node, ast.ClassDef) else [node]


def _counts_in(node: ast.AST) -> list[ast.expr]:
    """Returns the expressions by which this node starts a number of ranks, or skips a test for want of them."""
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        is_starter = _STARTER.search(name) and "'fake'" not in ast.unparse(node)
        keywords = ("nprocs", "nproc_per_node", *(["world_size"] if is_starter else []))
        counts = [keyword.value for keyword in node.keywords if keyword.arg in keywords]
        conditions = (each for each in node.args if isinstance(each, ast.Compare) and name.startswith("skip"))
        return counts + [each.comparators[0] for each in conditions if "world_size" in ast.unparse(each.left).lower()]
    if isinstance(node, (ast.For, ast.ListComp)):
        loop = node.iter if isinstance(node, ast.For) else node.generators[0].iter
        if isinstance(loop, ast.Call) and ast.unparse(loop.func) == "range":
            return loop.args[-1:] if re.search(r"\b(Process|Popen)\(", ast.unparse(node)) else []
    return []


def _values_of(name: str, nodes: list[ast.AST]) -> list[ast.expr]:
    """Returns what a variable gets by assignment, as a default, or by `parametrize`."""
    values: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
            values.append(node.value)
        elif isinstance(node, ast.arguments):
            defaults = zip(reversed(node.args), reversed(node.defaults), strict=False)
            values += [value for argument, value in defaults if argument.arg == name]
        elif isinstance(node, ast.Call) and node.args and ast.unparse(node.args[0]) == repr(name):
            values += node.args[1:2] if ast.unparse(node.func).endswith("parametrize") else []
    return values


def _world_sizes_of(test_class: ast.ClassDef) -> list[ast.expr]:
    """Returns the values of its attribute or property `world_size`."""
    properties = (node for node in test_class.body if isinstance(node, ast.FunctionDef) and node.name == "world_size")
    returns = (node for each in properties for node in ast.walk(each) if isinstance(node, ast.Return))
    return _values_of("world_size", [*test_class.body]) + [node.value for node in returns if node.value]


def _literals(value: ast.expr) -> list[int]:
    items = value.elts if isinstance(value, (ast.List, ast.Tuple)) else [value]
    return [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, int)]
