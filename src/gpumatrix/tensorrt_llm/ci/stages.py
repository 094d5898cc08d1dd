"""The stages of upstream's Jenkins, and the blocks of a list that each one runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci.lists import Block, TestList, fitting

FILE = "jenkins/L0_Test.groovy"
_COMMENT = re.compile(r"(?s:^ *\/\*.*?\*/)|//.*", re.MULTILINE)
_TEXT = r"""["']([^"'\n]+)["']\s*"""
_ROW = re.compile(rf"{_TEXT}:\s*\[\s*{_TEXT},\s*{_TEXT},\s*(\d+)\s*,\s*(\d+)([^\]]*)\]")
_ROWS = re.compile(rf"buildStageConfigs\(\s*{_TEXT},\s*{_TEXT},\s*{_TEXT},\s*(\d{{1,3}})\b([^)]*)\)")
# Further values are recognised where the stage's list has them.
_BACKENDS = ("pytorch", "tensorrt", "cpp", "triton", "fmha", "autodeploy", "verl", "generic")
_TRIGGERS = ("deepseek", "gpt_oss")


@dataclass(frozen=True)
class Stage:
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
        """On several nodes, each server of a disaggregated stage gets an srun of its own, and so does its client."""
        return self.hosts > 1 and "Disagg" in self.name

    def blocks_of(self, tests: TestList) -> tuple[Block, ...]:
        """A term restricts only where both the block and the stage's name have it."""
        terms = self._terms(tests.blocks)
        blocks = [
            block
            for block in tests.blocks
            if self.gpus in block.gpus
            and all(terms[name] in values for name, values in block.terms.items() if name in terms)
        ]
        return fitting(blocks, lambda block: block.models, self.platform)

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
        """The first value of that term which is a part of the stage's name: gpt_oss for -GptOss-."""
        values = [*usual, *(value for block in blocks for value in block.terms.get(term, ()))]
        by_part = {value.replace("_", ""): value for value in values}
        return next((by_part[part] for part in self.name.lower().split("-")[1:] if part in by_part), None)


def read_stages(root: Path) -> dict[str, Stage]:
    return {stage.name: stage for stage in _stages(_COMMENT.sub("", text_of(root / FILE)))}


def _stages(groovy: str) -> Iterator[Stage]:
    for name, _, list_name, shard, shards, rest in _ROW.findall(groovy):
        if 1 <= int(shard) <= int(shards):
            yield Stage(name, list_name, int(shard), int(shards), *_size(name, rest))
    for name, _, list_name, shards, rest in _ROWS.findall(groovy):
        for shard in range(1, int(shards) + 1):
            yield Stage(f"{name}-{shard}", list_name, shard, int(shards), *_size(name, rest))


def _size(name: str, rest: str) -> tuple[int, int]:
    """GPUs and hosts. A row may end before either, and may have switches in their places."""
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
    """What Jenkins installs for its Ray stages, which the checkout's requirements leave out."""
    found = re.search(r"\bray\[default\](==[\w.]+)?", text_of(root / FILE))
    return found[0] if found else None
