"""Makes suites of a checkout's test lists: of all of them, of one Jenkins stage, or of one test."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import UsageError, suggest
from gpumatrix.projects.tensorrt_llm.checkout import text_of
from gpumatrix.projects.tensorrt_llm.ci import lists, stages
from gpumatrix.projects.tensorrt_llm.ci.entries import Entry, is_within
from gpumatrix.projects.tensorrt_llm.ci.lists import Block, TestList
from gpumatrix.projects.tensorrt_llm.ci.marks import TimeoutMarks
from gpumatrix.projects.tensorrt_llm.ci.pasted import advice_on, read_pasted
from gpumatrix.projects.tensorrt_llm.ci.sharding import shard_of
from gpumatrix.projects.tensorrt_llm.ci.stages import Stage
from gpumatrix.projects.tensorrt_llm.ci.waives import WaivesFile, read_waives
from gpumatrix.projects.tensorrt_llm.launches import DEFS, Launcher, Made, Table

ANY_SM = "90"  # to build for, where a list asks for no GPU
_NAME = re.compile(r"(?=.{1,100}$)\w+([.-]\w+)*")
NEEDS_CLUSTER = "which needs --cluster; this release of gpumatrix runs on one host"


class Part(NamedTuple):
    """Entries of a block, and the GPUs that they get."""

    block: Block
    entries: Sequence[Entry]
    gpus: int


class Listed:
    """Its methods give a part of a manifest: suites, and their waivers."""

    def __init__(self, root: Path, has_models: bool, with_waives: bool) -> None:
        self._root, self._with_waives = root, with_waives
        self.lists = lists.read_lists(root)
        self._stages = stages.read_stages(root)
        self._waives = read_waives(root) if with_waives else WaivesFile()
        self.ray = stages.ray_requirement(root)
        conftest = text_of(root / DEFS / "conftest.py")
        self._launcher = Launcher(conftest, has_models, bool(self.ray), TimeoutMarks(root / DEFS))
        self.warnings = [*(each.problem for each in self.lists.values() if each.problem), *self._waives.problems]

    def every_list(self, taken: Collection[str]) -> Table:
        """`taken` are the names of the other suites."""
        data: Table = {"suites": {}, "waivers": []}
        for tests in self.lists.values():
            if tests.name.partition("-")[0] in taken or not _NAME.fullmatch(tests.name):
                self.warnings.append(f"{lists.FOLDER}/{tests.name}.yml gives no session, as none can have that name")
            elif why := self.why_unavailable(tests):
                data["suites"][tests.name] = {"unavailable": why}
            else:
                self._add(data, tests, [Part(block, block.entries, block.gpus.start) for block in tests.blocks])
        return data

    def why_unavailable(self, tests: TestList) -> str | None:
        hosts = [stage.hosts for stage in self._stages_of(tests)]
        if tests.problem:
            return tests.problem
        if min(hosts) > 1 if hosts else re.search(r"multi_?node", tests.name):
            return f"it runs on several hosts, {NEEDS_CLUSTER}"
        return None if any(block.entries for block in tests.blocks) else "its list has no entries"

    def one_stage(self, name: str) -> Table:
        stage = self._stage(name)
        tests = self._list_of(stage)
        blocks = stage.blocks_of(tests)
        own = shard_of([entry for block in blocks for entry in block.entries], stage.shard, stage.shards, self._root)
        parts = []
        for block in blocks:
            parts.append(Part(block, [entry for entry in block.entries if entry.id in own], stage.gpus))
            own -= {entry.id for entry in block.entries}  # two blocks may list one test
        if not any(part.entries for part in parts):
            raise UsageError(f"stage {stage.name!r} has no entry in {tests.name}.yml; choose another, or run that list")
        data: Table = {"suites": {}, "waivers": []}
        self._add(data, tests, parts, stage)
        return data

    def one_test(self, pasted: str, stage_name: str | None) -> Table:
        """With a launch for each block that has it, the most suitable first."""
        ids = dict.fromkeys(entry.id for tests in self.lists.values() for b in tests.blocks for entry in b.entries)
        prefix, test = read_pasted(pasted, ids, self._root)
        # A stage that has been renamed since the report is no reason to refuse its test.
        named = stage_name or (prefix if prefix in self._stages else None)
        stage = self._stage(named) if named else None
        found = self._find(test, [self._list_of(stage)], stage) if stage else {}
        if not found and not stage_name:
            stage = None
            found = self._find(test, [tests for tests in self.lists.values() if not self.why_unavailable(tests)], None)
        if not found:
            raise self._unknown(test, stage, ids)
        data: Table = {"suites": {}, "waivers": []}
        for name, parts in found.items():
            self._add(data, self.lists[name], parts, stage)
        return data

    def _find(self, test: Entry, among: Sequence[TestList], stage: Stage | None) -> dict[str, list[Part]]:
        """By list. An entry of its own tells how few GPUs will do. For a test within an entry, more are safer."""
        exact: list[tuple[str, Part]] = []
        within: list[tuple[str, Part]] = []
        advice = advice_on(test, self._root)
        for tests in among:
            for block in stage.blocks_of(tests) if stage else tests.blocks:
                gpus = stage.gpus if stage else block.gpus.start
                if entry := next((each for each in block.entries if each.id == test.id), None):
                    exact.append((tests.name, Part(block, [replace(entry, is_isolated=True)], gpus)))
                elif advice and (entry := _holder(test, block)):
                    within.append(
                        (tests.name, Part(block, [replace(test, minutes=entry.minutes, advice=advice)], gpus))
                    )
        exact.sort(key=lambda each: (each[1].block.is_for_ray, not each[1].gpus, each[1].gpus))
        within.sort(key=lambda each: (each[1].block.is_for_ray, -each[1].gpus))
        found: dict[str, list[Part]] = {}
        for name, part in exact or within:
            found.setdefault(name, []).append(part)
        return found

    def _unknown(self, test: Entry, stage: Stage | None, ids: Iterable[str]) -> UsageError:
        if not stage and (name := next(iter(self._find(test, list(self.lists.values()), None)), None)):
            return UsageError(f"--test {test.id!r} is only in {name}: {self.why_unavailable(self.lists[name])}")
        if stage:
            ids = [entry.id for block in stage.blocks_of(self._list_of(stage)) for entry in block.entries]
        where = f"stage {stage.name!r} has no" if stage else "no list of this checkout has the"
        return UsageError("\n".join([f"{where} test {test.id!r}; {suggest(test.id, ids)}", *self.warnings]))

    def _stage(self, name: str) -> Stage:
        if not self._stages:
            raise UsageError(f"--stage: {self._root / stages.FILE} is missing or has no stages; name a list instead")
        by_lower = {each.lower(): stage for each, stage in self._stages.items()}
        if not (stage := by_lower.get(name.strip().lower())):
            raise UsageError(f"{stages.FILE} has no stage {name!r}; {suggest(name, self._stages)}")
        if stage.hosts > 1:
            raise UsageError(f"stage {stage.name!r} runs on {stage.hosts} hosts, {NEEDS_CLUSTER}")
        return stage

    def _list_of(self, stage: Stage) -> TestList:
        if not (tests := self.lists.get(stage.list_name)):
            raise UsageError(f"stage {stage.name!r} runs {lists.FOLDER}/{stage.list_name}.yml, which is missing")
        if tests.problem:
            raise UsageError(tests.problem)
        return tests

    def _stages_of(self, tests: TestList) -> list[Stage]:
        return [stage for stage in self._stages.values() if stage.list_name == tests.name]

    def _add(self, data: Table, tests: TestList, parts: Sequence[Part], stage: Stage | None = None) -> None:
        made = [each for part in _joined(parts) for each in self.made(tests, part, stage)]
        suite: Table = {"plain-name": True, "launches": [each.launch for each in made]}
        if len(tests.sms) == 1:
            suite["sm"] = list(tests.sms)
        elif not any(block.gpus.start for block in tests.blocks):
            suite["sm"] = [ANY_SM]
        data["suites"][tests.name] = suite
        data["waivers"] += [waiver | {"session": tests.name} for each in made for waiver in each.waivers]

    def made(self, tests: TestList, part: Part, stage: Stage | None = None) -> Iterator[Made]:
        entries = part.entries if self._with_waives else [replace(entry, waive=None) for entry in part.entries]
        waives = self._waives.on(self._platforms(tests, part, stage))
        return self._launcher.make(part.block, entries, part.gpus, waives)

    def _platforms(self, tests: TestList, part: Part, stage: Stage | None) -> frozenset[str]:
        """Without a stage, a platform's waives hold only if no other platform runs the block."""
        running = [stage] if stage else [each for each in self._stages_of(tests) if part.block in each.blocks_of(tests)]
        named = {each.platform for each in running}
        sms = {f"sm{sm}" for sm in tests.sms} if part.gpus else set()
        return frozenset(name for names in (named, sms) if len(names) == 1 for name in names)


def _joined(parts: Sequence[Part]) -> list[Part]:
    """Blocks with the same condition become one, since their launches' names would not tell them apart."""
    joined: dict[str, Part] = {}
    for part in parts:
        first = joined.setdefault(part.block.condition, part._replace(entries=[]))
        joined[part.block.condition] = first._replace(entries=[*first.entries, *part.entries])
    return list(joined.values())


def _holder(test: Entry, block: Block) -> Entry | None:
    """The unittest/ entry that may run that test."""
    return next((entry for entry in block.entries if any(is_within(test.words[0], p) for p in entry.paths)), None)
