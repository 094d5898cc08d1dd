"""The stages of upstream's Jenkins, and the blocks and the shard of a list that each one runs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci.entries import ListEntry, unwrapped
from gpumatrix.tensorrt_llm.ci.lists import Block, TestList, fitting

FILE = "jenkins/L0_Test.groovy"
_COMMENT = re.compile(r"(?s:^ *\/\*.*?\*/)|//.*", re.MULTILINE)
_TEXT = r"""["']([^"'\n]+)["']\s*"""
_ROW = re.compile(rf"{_TEXT}:\s*\[\s*{_TEXT},\s*{_TEXT},\s*(\d+)\s*,\s*(\d+)([^\]]*)\]")
_ROWS = re.compile(rf"buildStageConfigs\(\s*{_TEXT},\s*{_TEXT},\s*{_TEXT},\s*(\d{{1,3}})\b([^)]*)\)")
# Further values are recognised where the stage's list has them.
_BACKENDS = ("pytorch", "tensorrt", "cpp", "triton", "fmha", "autodeploy", "verl", "generic")
_TRIGGERS = ("deepseek", "gpt_oss")
DURATIONS_FILE = "tests/integration/defs/.test_durations"


@dataclass(frozen=True)
class JenkinsStage:
    name: str
    list_name: str
    shard: int  # from 1
    shards: int
    gpus: int
    hosts: int

    @property
    def platform(self) -> str:
        return self.name.partition("-")[0]

    @property
    def has_several_jobs(self) -> bool:
        """Tells whether each server and the client get an srun of their own, as in a disaggregated stage."""
        return self.hosts > 1 and "Disagg" in self.name

    def blocks_of(self, tests: TestList) -> tuple[Block, ...]:
        """Returns the blocks that it runs, by the GPU in its name."""
        return fitting(self.blocks_on_any_gpu(tests), lambda block: block.models, self.platform)

    def blocks_on_any_gpu(self, tests: TestList) -> list[Block]:
        """A term restricts only where both the block and the stage's name have it."""
        terms = self._terms(tests.blocks)
        return [
            block
            for block in tests.blocks
            if self.gpus in block.gpus
            and all(terms[name] in values for name, values in block.terms.items() if name in terms)
        ]

    def _terms(self, blocks: Sequence[Block]) -> dict[str, str]:
        terms = {
            "stage": "post_merge" if "Post-Merge" in self.name else "pre_merge",
            "auto_trigger": self._named("auto_trigger", _TRIGGERS, blocks) or "others",
            "orchestrator": "ray" if "-Ray-" in self.name else "mpi",
        }
        if backend := self._named("backend", _BACKENDS, blocks):
            terms["backend"] = backend
        return terms

    def _named(self, term: str, usual: Sequence[str], blocks: Sequence[Block]) -> str | None:
        """Finds the first value of a term that is a part of the stage's name: gpt_oss for -GptOss-."""
        values = [*usual, *(value for block in blocks for value in block.terms.get(term, ()))]
        by_part = {value.replace("_", ""): value for value in values}
        return next((by_part[part] for part in self.name.lower().split("-")[1:] if part in by_part), None)


def read_stages(root: Path) -> dict[str, JenkinsStage]:
    return {stage.name: stage for stage in _stages(_COMMENT.sub("", text_of(root / FILE)))}


def _stages(groovy: str) -> Iterator[JenkinsStage]:
    for name, _, list_name, shard, shards, rest in _ROW.findall(groovy):
        if 1 <= int(shard) <= int(shards):
            yield JenkinsStage(name, list_name, int(shard), int(shards), *_size(name, rest))
    for name, _, list_name, shards, rest in _ROWS.findall(groovy):
        for shard in range(1, int(shards) + 1):
            yield JenkinsStage(f"{name}-{shard}", list_name, shard, int(shards), *_size(name, rest))


def _size(name: str, rest: str) -> tuple[int, int]:
    """Returns a row's GPUs and hosts. It may end before either, and may have switches in their places."""
    gpus, hosts, *_ = [value.strip() for value in rest.split(",")[1:]] + ["", ""]
    if name.startswith("CPU-"):
        return 0, 1
    count = _number(gpus, name, "GPUs")
    return count, max(min(_number(hosts, name, "Nodes"), count), 1)  # each host needs a rank, and so a GPU


def _number(value: str, name: str, unit: str) -> int:
    if value.isdecimal():
        return int(value)
    in_name = re.search(rf"-(\d+)_{unit}", name)
    return int(in_name[1]) if in_name else 1


def ray_requirement(root: Path) -> str | None:
    """Returns what Jenkins installs for its Ray stages, which the checkout's requirements leave out."""
    found = re.search(r"\bray\[default\](==[\w.]+)?", text_of(root / FILE))
    return found[0] if found else None


def shard_of(entries: Sequence[ListEntry], shard: int, shards: int, durations: Mapping[str, float]) -> set[str]:
    """Returns the ids in a shard, counted from 1. They are dealt as by pytest-split's `least_duration`."""
    nodes = {_node_id(entry): entry.id for entry in entries}
    known = {node: durations[test] for node, test in nodes.items() if test in durations}
    usual = sum(known.values()) / len(known) if known else 1
    totals = [0.0] * shards
    own = set()
    for node in sorted(nodes, key=lambda node: (-known.get(node, usual), _as_printed(node))):
        lightest = totals.index(min(totals))
        totals[lightest] += known.get(node, usual)
        if lightest == shard - 1:
            own.add(nodes[node])
    return own


def _node_id(entry: ListEntry) -> str:
    return f"test_unittests.py::test_unittests_v2[{entry.id}]" if entry.is_unit else entry.id


def _as_printed(node: str) -> str:
    """Returns the text by which pytest-split breaks a tie, which has neither the file nor the class."""
    name, bracket, parameters = node.partition("[")
    return f"{name.rpartition('::')[2]}{bracket}{parameters}>"


def read_durations(root: Path) -> tuple[dict[str, float], str | None]:
    """Returns the seconds by entry, or else what is wrong. A key may also be the test that wraps a unittest/ entry."""
    try:
        recorded: dict[str, Any] = dict(json.loads(text_of(root / DURATIONS_FILE) or "{}"))
        return {unwrapped(node): float(seconds) for node, seconds in recorded.items()}, None
    except (ValueError, TypeError) as error:
        return {}, f"{root / DURATIONS_FILE} is damaged ({error}); restore it"
