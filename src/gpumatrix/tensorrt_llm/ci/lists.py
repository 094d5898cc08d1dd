"""The lists in test-db: blocks of entries, each with the condition under which upstream runs it."""

import platform
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from gpumatrix.manifest.tables import MAX_RANKS
from gpumatrix.store.limits import TooLarge, read_text
from gpumatrix.tensorrt_llm.ci.entries import ListEntry, read_entry
from gpumatrix.tensorrt_llm.ci.yaml_reading import Malformed, Node, Text, parse

FOLDER = "tests/integration/test_lists/test-db"
# The names by which lists ask for a GPU: those of products, and those of chips.
_MODELS = {
    "80": ("a100", "a30", "a800"),
    "86": ("a10", "a40"),
    "89": ("l4", "l20", "l40", "4090"),
    "90": ("h100", "h20", "h200", "h800"),
    "100": ("b100", "b200", "gb100", "gb200"),
    "103": ("b300", "gb110"),
    "120": ("gb202", "gb203", "5080", "5090", "6000"),
    "121": ("gb10",),
}
PROCESSORS = ("x86_64", "aarch64")
DISTRIBUTION = "ubuntu"  # of NVIDIA's images
FIRST_SM_WITH_FP8 = 89
_SM_OF = {model: sm for sm, models in _MODELS.items() for model in models}


@dataclass(frozen=True)
class Block:
    entries: tuple[ListEntry, ...]
    terms: dict[str, tuple[str, ...]]
    gpus: range  # the counts that it is for
    gpu_memory: int  # MiB
    models: tuple[str, ...]  # globs
    cpus: tuple[str, ...]

    @property
    def condition(self) -> str:
        """Returns all of the block's condition that a launch is made from."""
        return repr((sorted(self.terms.items()), self.gpus.start, self.gpu_memory, self.models))

    @property
    def sms(self) -> set[str]:
        """Returns the SMs of the GPUs that it asks for, as far as their names are known."""
        return {sm for model in self.models if (sm := _sm_of(model))}

    @property
    def is_for_ray(self) -> bool:
        return "ray" in self.terms.get("orchestrator", ())

    @property
    def tags(self) -> list[str]:
        """Returns the values of the block's terms. A term that is only true gives its name."""
        values = (name if value == "true" else value for name, values in self.terms.items() for value in values)
        return [tag for value in values if value != "false" and (tag := re.sub(r"\W+", "_", value)[:100])]


@dataclass(frozen=True)
class TestList:
    name: str
    blocks: tuple[Block, ...] = ()
    problem: str | None = None  # why it cannot be read

    @property
    def sms(self) -> set[str]:
        return {sm for block in self.blocks for sm in block.sms}


@cache
def _sm_of(pattern: str) -> str | None:
    """Finds the SM of a GPU's glob. The longest name counts, as `gb100` holds `gb10`."""
    names = [name for name in _SM_OF if re.search(rf"{name}(?!\d)", pattern)]
    return _SM_OF[max(names, key=len)] if names else None


def fitting(blocks: Sequence[Block], patterns: Callable[[Block], Sequence[str]], name: str) -> tuple[Block, ...]:
    """Drops the blocks that are meant for something else than `name`, unless all of them are."""
    kept = tuple(
        block
        for block in blocks
        if not patterns(block) or any(fnmatchcase(name.lower(), each) for each in patterns(block))
    )
    return kept or tuple(blocks)


def read_lists(root: Path) -> dict[str, TestList]:
    return {path.stem: _read_list(path) for path in sorted((root / FOLDER).glob("*.yml"))}


def _read_list(path: Path) -> TestList:
    try:
        blocks = list(_blocks(parse(read_text(path)), path))
    except OSError as error:
        return TestList(path.stem, problem=f"{FOLDER}/{path.name} cannot be read: {error.strerror}")
    except TooLarge as error:
        return TestList(path.stem, problem=str(error))
    except Malformed as error:
        return TestList(path.stem, problem=f"{FOLDER}/{path.name}:{error.line} cannot be read: {error}")
    return TestList(path.stem, fitting(blocks, lambda block: block.cpus, platform.machine()))


def _blocks(document: Node, path: Path) -> Iterator[Block]:
    contexts = {name: node for name, node in _table(document, 1).items() if name != "version"}
    for name, node in contexts.items():
        if name == path.stem or path.stem not in contexts:
            for block in _items(node, name.line):
                yield _block(_table(block, name.line), path.name)


def _block(table: dict[Text, Node], file: str) -> Block:
    _only(table, "condition", "tests")
    condition = _part(table, "condition")
    _only(condition, "ranges", "wildcards", "terms")
    ranges, wildcards, terms = (_part(condition, name) for name in ("ranges", "wildcards", "terms"))
    _only(ranges, "system_gpu_count", "gpu_memory")
    _only(wildcards, "gpu", "cpu", "linux_distribution_name")
    wanted = {str(name): _texts(node, name.line) for name, node in (terms | wildcards).items()}
    for name in terms | wildcards:
        if problem := _why_not_followed(name, wanted):
            raise Malformed(name.line, problem)
    tests = [each for name, node in table.items() if name == "tests" for each in _items(node, name.line)]
    line = next(iter(table)).line if table else 1
    return Block(
        entries=tuple(_entry(node, file, line) for node in tests if node is not None),
        terms={str(name): wanted[name] for name in terms},
        gpus=_range(_part(ranges, "system_gpu_count"), 1, MAX_RANKS),
        gpu_memory=_range(_part(ranges, "gpu_memory"), 0, 1 << 30).start,
        models=wanted.get("gpu", ()),
        cpus=wanted.get("cpu", ()),
    )


def _why_not_followed(name: str, wanted: dict[str, tuple[str, ...]]) -> str | None:
    """Refuses a condition that no host meets, and one of which gpumatrix cannot tell whether a host does."""
    values = wanted[name]
    if name == "cpu" and not all(any(fnmatchcase(cpu, each) for cpu in PROCESSORS) for each in values):
        return f"`cpu` must be {' or '.join(PROCESSORS)}; check its spelling"
    if name == "linux_distribution_name" and not any(fnmatchcase(DISTRIBUTION, each) for each in values):
        return f"`{name}` must allow {DISTRIBUTION}, which NVIDIA's images are"
    if name == "supports_fp8":
        have_it = {str(int(sm) >= FIRST_SM_WITH_FP8).lower() for sm in map(_sm_of, wanted.get("gpu", ())) if sm}
        return None if have_it and have_it <= set(values) else f"`{name}` needs a `gpu` that settles it"
    return None


def _entry(node: Node, file: str, line: int) -> ListEntry:
    if not isinstance(node, Text):
        raise Malformed(_line(node, line), "an entry must be one text; put it in quotes if it holds `: `")
    try:
        return read_entry(node, f"{file}:{node.line}")
    except ValueError as error:
        raise Malformed(node.line, str(error)) from None


def _range(bounds: dict[Text, Node], least: int, most: int) -> range:
    _only(bounds, "gte", "gt", "lte", "lt", "eq")
    numbers = {}
    for name, node in bounds.items():
        if not isinstance(node, Text) or not re.fullmatch(r"\d{1,9}(\.\d+)?", node) or float(node) >= most:
            raise Malformed(name.line, f"`{name}` must be a number below {most}")
        numbers[str(name)] = int(float(node))
    stop = min(numbers.get("lt", most), numbers.get("lte", numbers.get("eq", most)) + 1)
    start = numbers["gt"] + 1 if "gt" in numbers else numbers.get("gte", numbers.get("eq", min(least, stop - 1)))
    if not 0 <= start < stop:
        raise Malformed(next(iter(bounds)).line, "no number lies in this range")
    return range(start, stop)


def _only(table: dict[Text, Node], *known: str) -> None:
    """Refuses any other key, since one that is out of place may have taken tests along."""
    for name in table:
        if name not in known:
            raise Malformed(name.line, f"`{name}` is none of {', '.join(known)}; check its spelling and indentation")


def _part(table: dict[Text, Node], wanted: str) -> dict[Text, Node]:
    return next((_table(node, name.line) for name, node in table.items() if name == wanted), {})


def _table(node: Node, line: int) -> dict[Text, Node]:
    if node is not None and not isinstance(node, dict):
        raise Malformed(_line(node, line), "`key: value` was expected here")
    return node or {}


def _items(node: Node, line: int) -> list[Node]:
    if node is not None and not isinstance(node, list):
        raise Malformed(_line(node, line), "items that start with `- ` were expected here")
    return node or []


def _texts(node: Node, line: int) -> tuple[str, ...]:
    values = node if isinstance(node, list) else [node]
    if not all(isinstance(value, Text) and value.strip() and value.isprintable() for value in values):
        raise Malformed(line, "a text, or a list of texts, was expected here")
    return tuple(str(value).lower() for value in values)


def _line(node: Node, otherwise: int) -> int:
    if isinstance(node, Text):
        return node.line
    return _line(next(iter(node)), otherwise) if node else otherwise
