"""Makes suites of a checkout's test lists: of all of them, or of one Jenkins stage."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import UsageError, suggest
from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci import lists, stages
from gpumatrix.tensorrt_llm.ci.entries import ListEntry
from gpumatrix.tensorrt_llm.ci.lists import Block, TestList
from gpumatrix.tensorrt_llm.ci.sources import TestSources
from gpumatrix.tensorrt_llm.ci.stages import JenkinsStage, shard_of
from gpumatrix.tensorrt_llm.ci.waives import WAIVES_FILE, WaivesFile
from gpumatrix.tensorrt_llm.launches import LAUNCHER, LaunchAndWaivers, LaunchMaker, Table, on_nodes

ANY_SM = "90"  # to build for, where a list asks for no GPU
_NAME = re.compile(r"(?=.{1,100}$)\w+([.-]\w+)*")
NEEDS_CLUSTER = "which needs --cluster slurm"
_SEVERAL_JOBS = "starts its servers and its client as separate MPI jobs on several nodes, and a launch is one job"


class PlacedEntries(NamedTuple):
    """Entries of a block, and the GPUs that they get on all of their nodes together."""

    block: Block
    entries: Sequence[ListEntry]
    gpus: int
    nodes: int = 1
    obstacle: str | None = None  # why it cannot be started
    is_optional: bool = False


class ListSuites:
    """Makes the suites of a checkout's lists, with their waivers, as tables of a manifest."""

    def __init__(self, root: Path, models: Path | None, with_waives: bool) -> None:
        self.root, self._with_waives = root, with_waives
        self.lists = lists.read_lists(root)
        self.stages = stages.read_stages(root)
        self._waives = WaivesFile(text_of(root / WAIVES_FILE) if with_waives else "")
        self.ray = stages.ray_requirement(root)
        self.sources = TestSources(root)
        self.lost: dict[str, str] = {}  # why a list gives no session although it should, by its name
        self.warnings = [*(each.problem for each in self.lists.values() if each.problem), *self._waives.problems]
        self._durations, self._damage = stages.read_durations(root)
        self.warnings += [self._damage] if self._damage else []
        self._maker = LaunchMaker(root, models, self.sources, bool(self.ray), self._durations)

    def every_list(self, taken: Collection[str]) -> Table:
        """Makes a suite of each list. `taken` are the names of the other suites."""
        data: Table = {"suites": {}, "waivers": []}
        for tests in self.lists.values():
            if tests.problem:
                self.lost[tests.name] = tests.problem
            if tests.name.partition("-")[0] in taken or not _NAME.fullmatch(tests.name):
                self.lost[tests.name] = f"{lists.FOLDER}/{tests.name}.yml gives no session, as none can have that name"
                self.warnings.append(self.lost[tests.name])
            elif why := self.why_unavailable(tests):
                data["suites"][tests.name] = {"unavailable": why}
            else:
                self.add(data, tests, [self.place_block(tests, block) for block in tests.blocks])
        return data

    def why_unavailable(self, tests: TestList) -> str | None:
        if tests.problem:
            return tests.problem
        running = self._stages_of(tests)
        if not running and re.search(r"multi_?node", tests.name):
            return f"it runs on several nodes, {NEEDS_CLUSTER}, but no stage in {stages.FILE} says on how many"
        if running and all(self._obstacle(stage) for stage in running):
            return self._obstacle(running[0])
        return None if any(block.entries for block in tests.blocks) else "its list has no entries"

    def _obstacle(self, stage: JenkinsStage) -> str | None:
        if stage.has_several_jobs:
            return f"stage {stage.name!r} {_SEVERAL_JOBS}"
        if stage.hosts > 1 and not (self.root / LAUNCHER).is_file():
            return f"stage {stage.name!r} runs on {stage.hosts} nodes through {LAUNCHER}, which this checkout lacks"
        return None

    def place_block(self, tests: TestList, block: Block, stage: JenkinsStage | None = None) -> PlacedEntries:
        """Places all entries of a block. A list counts only GPUs, so the nodes come from the stages."""
        if stage:
            return PlacedEntries(block, block.entries, stage.gpus, stage.hosts)
        gpus = block.gpus.start
        of_list = sorted(self._stages_of(tests), key=lambda each: (bool(self._obstacle(each)), each.hosts, each.gpus))
        running = [each for each in of_list if block in each.blocks_of(tests)]
        model = next(iter(running or of_list), None)
        if model is None or model.hosts == 1:
            return PlacedEntries(block, block.entries, gpus)
        if running:
            return PlacedEntries(block, block.entries, model.gpus, model.hosts, self._obstacle(model))
        nodes = math.ceil(gpus * model.hosts / model.gpus)  # of the size that the list's other blocks get
        return PlacedEntries(block, block.entries, gpus, max(nodes, 1), self._obstacle(model))

    def one_stage(self, name: str) -> Table:
        stage = self.stage_named(name)
        tests = self.list_of(stage)
        if self._damage and stage.shards > 1:  # other times would give other shards
            raise UsageError(self._damage)
        blocks = stage.blocks_of(tests)
        # Upstream asks the GPU for its name, which may fit a block that the stage's name does not.
        others = [block for block in stage.blocks_on_any_gpu(tests) if block not in blocks]
        placements = list(self._shard(stage, blocks, without=()))
        placements += [placed._replace(is_optional=True) for placed in self._shard(stage, others, without=blocks)]
        if not any(placed.entries for placed in placements):
            raise UsageError(f"stage {stage.name!r} has no entry in {tests.name}.yml; choose another, or run that list")
        data: Table = {"suites": {}, "waivers": []}
        self.add(data, tests, placements, stage)
        return data

    def _shard(self, stage: JenkinsStage, blocks: Sequence[Block], without: Sequence[Block]) -> Iterator[PlacedEntries]:
        taken = {entry.id for block in without for entry in block.entries}
        entries = [entry for block in blocks for entry in block.entries if entry.id not in taken]
        own = shard_of(entries, stage.shard, stage.shards, self._durations)
        for block in blocks:
            yield PlacedEntries(block, [entry for entry in block.entries if entry.id in own], stage.gpus, stage.hosts)
            own -= {entry.id for entry in block.entries}  # two blocks may list one test

    def stage_named(self, name: str) -> JenkinsStage:
        if not self.stages:
            raise UsageError(f"--stage: {self.root / stages.FILE} is missing or has no stages; name a list instead")
        by_lower = {each.lower(): stage for each, stage in self.stages.items()}
        if not (stage := by_lower.get(name.strip().lower())):
            raise UsageError(f"{stages.FILE} has no stage {name!r}; {suggest(name, self.stages)}")
        if obstacle := self._obstacle(stage):
            raise UsageError(f"{obstacle}; choose another stage")
        return stage

    def list_of(self, stage: JenkinsStage) -> TestList:
        if not (tests := self.lists.get(stage.list_name)):
            raise UsageError(f"stage {stage.name!r} runs {lists.FOLDER}/{stage.list_name}.yml, which is missing")
        if tests.problem:
            raise UsageError(tests.problem)
        return tests

    def _stages_of(self, tests: TestList) -> list[JenkinsStage]:
        return [stage for stage in self.stages.values() if stage.list_name == tests.name]

    def add(
        self, data: Table, tests: TestList, placements: Sequence[PlacedEntries], stage: JenkinsStage | None = None
    ) -> None:
        made = [each for placed in _joined(placements) for each in self.launches_of(tests, placed, stage)]
        suite: Table = {"plain-name": True, "launches": [each.launch for each in made]}
        if len(tests.sms) == 1:
            suite["sm"] = list(tests.sms)
        elif not any(block.gpus.start for block in tests.blocks):
            suite["sm"] = [ANY_SM]
        data["suites"][tests.name] = suite
        data["waivers"] += [waiver | {"session": tests.name} for each in made for waiver in each.waivers]

    def launches_of(
        self, tests: TestList, placed: PlacedEntries, stage: JenkinsStage | None = None
    ) -> Iterator[LaunchAndWaivers]:
        entries = placed.entries if self._with_waives else [replace(entry, waive=None) for entry in placed.entries]
        platforms = self._platforms(tests, placed, stage)
        by_sm = {sm: self._waives.on(platforms | {f"sm{sm}"}) for sm in self._waives.sms if placed.gpus}
        waives = self._waives.on(platforms)
        if placed.nodes > 1 and len(tests.sms) == 1:  # such a launch is told of its waives before it is placed
            waives, by_sm = by_sm.get(min(tests.sms), waives), {}
        for made in self._maker.make(placed.block, entries, placed.gpus, waives, by_sm):
            made.launch["optional"] = placed.is_optional
            if placed.obstacle:
                made.waivers.insert(0, {"action": "skip", "reason": placed.obstacle, "launch": made.launch["name"]})
            yield on_nodes(made, placed.nodes) if placed.nodes > 1 else made

    def _platforms(self, tests: TestList, placed: PlacedEntries, stage: JenkinsStage | None) -> frozenset[str]:
        """Returns the platforms whose waives hold. Without a stage, no other platform may run the block."""
        running = (
            [stage] if stage else [each for each in self._stages_of(tests) if placed.block in each.blocks_of(tests)]
        )
        named = {each.platform for each in running}
        return frozenset(named if len(named) == 1 else ())


def _joined(placements: Sequence[PlacedEntries]) -> list[PlacedEntries]:
    """Joins the blocks with the same condition, since their launches' names would not tell them apart."""
    joined: dict[str, PlacedEntries] = {}
    for placed in placements:
        first = joined.setdefault(placed.block.condition, placed._replace(entries=[]))
        joined[placed.block.condition] = first._replace(entries=[*first.entries, *placed.entries])
    return list(joined.values())
