"""Makes suites of a checkout's test lists: of all of them, of one Jenkins stage, or of one test."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpumatrix.errors import UsageError, suggest
from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci import lists, stages
from gpumatrix.tensorrt_llm.ci.entries import ListEntry, TimeoutMarks, advice_on, is_within, read_pasted
from gpumatrix.tensorrt_llm.ci.lists import Block, TestList
from gpumatrix.tensorrt_llm.ci.stages import JenkinsStage, shard_of
from gpumatrix.tensorrt_llm.ci.waives import WAIVES_FILE, WaivesFile
from gpumatrix.tensorrt_llm.launches import DEFS, LAUNCHER, LaunchAndWaivers, LaunchMaker, Table, on_nodes

ANY_SM = "90"  # to build for, where a list asks for no GPU
_NAME = re.compile(r"(?=.{1,100}$)\w+([.-]\w+)*")
NEEDS_CLUSTER = "which needs --cluster slurm"
_SEVERAL_JOBS = "starts its servers and its client as separate MPI jobs on several nodes, and a launch is one job"
_DISAGGREGATED = re.compile(r"(?!perf/|cpp/)[^\[ ]*disagg", re.IGNORECASE)


class PlacedEntries(NamedTuple):
    """Entries of a block, and the GPUs that they get on all of their nodes together."""

    block: Block
    entries: Sequence[ListEntry]
    gpus: int
    nodes: int = 1
    obstacle: str | None = None  # why it cannot be started


class ListSuites:
    """Makes the suites of a checkout's lists, with their waivers, as tables of a manifest."""

    def __init__(self, root: Path, has_models: bool, with_waives: bool) -> None:
        self._root, self._with_waives = root, with_waives
        self.lists = lists.read_lists(root)
        self._stages = stages.read_stages(root)
        self._waives = WaivesFile(text_of(root / WAIVES_FILE) if with_waives else "")
        self.ray = stages.ray_requirement(root)
        conftest = text_of(root / DEFS / "conftest.py")
        self._maker = LaunchMaker(conftest, has_models, bool(self.ray), TimeoutMarks(root / DEFS))
        self.warnings = [*(each.problem for each in self.lists.values() if each.problem), *self._waives.problems]

    def every_list(self, taken: Collection[str]) -> Table:
        """Makes a suite of each list. `taken` are the names of the other suites."""
        data: Table = {"suites": {}, "waivers": []}
        for tests in self.lists.values():
            if tests.name.partition("-")[0] in taken or not _NAME.fullmatch(tests.name):
                self.warnings.append(f"{lists.FOLDER}/{tests.name}.yml gives no session, as none can have that name")
            elif why := self.why_unavailable(tests):
                data["suites"][tests.name] = {"unavailable": why}
            else:
                self._add(data, tests, [self.place_block(tests, block) for block in tests.blocks])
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
        if stage.hosts > 1 and not (self._root / LAUNCHER).is_file():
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
        stage = self._stage(name)
        tests = self._list_of(stage)
        blocks = stage.blocks_of(tests)
        own = shard_of([entry for block in blocks for entry in block.entries], stage.shard, stage.shards, self._root)
        placements = []
        for block in blocks:
            placements.append(
                PlacedEntries(block, [entry for entry in block.entries if entry.id in own], stage.gpus, stage.hosts)
            )
            own -= {entry.id for entry in block.entries}  # two blocks may list one test
        if not any(placed.entries for placed in placements):
            raise UsageError(f"stage {stage.name!r} has no entry in {tests.name}.yml; choose another, or run that list")
        data: Table = {"suites": {}, "waivers": []}
        self._add(data, tests, placements, stage)
        return data

    def one_test(self, pasted: str, stage_name: str | None) -> Table:
        """Makes suites for one test, with a launch for each block that has it, the most suitable first."""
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
        for name, placements in found.items():
            if possible := [placed for placed in placements if not placed.obstacle]:
                self._add(data, self.lists[name], possible, stage)
        if not data["suites"]:
            name, placements = next(iter(found.items()))
            raise UsageError(f"--test {test.id!r} is only in {name}: {placements[0].obstacle}")
        return data

    def _find(
        self, test: ListEntry, among: Sequence[TestList], stage: JenkinsStage | None
    ) -> dict[str, list[PlacedEntries]]:
        """Finds the blocks that have a test, by list.

        An entry of its own tells how few GPUs will do. For a test within an entry, more are safer.
        """
        exact: list[tuple[str, PlacedEntries]] = []
        within: list[tuple[str, PlacedEntries]] = []
        advice = advice_on(test, self._root)
        for tests in among:
            for block in stage.blocks_of(tests) if stage else tests.blocks:
                if entry := next((each for each in block.entries if each.id == test.id), None):
                    alone, matches = replace(entry, is_isolated=True), exact
                elif advice and (entry := _holder(test, block)):
                    alone, matches = replace(test, minutes=entry.minutes, advice=advice), within
                else:
                    continue
                matches.append((tests.name, self.place_block(tests, block, stage)._replace(entries=[alone])))
        exact.sort(key=lambda each: (each[1].block.is_for_ray, each[1].nodes, not each[1].gpus, each[1].gpus))
        within.sort(key=lambda each: (each[1].block.is_for_ray, each[1].nodes, -each[1].gpus))
        found: dict[str, list[PlacedEntries]] = {}
        for name, placed in exact or within:
            found.setdefault(name, []).append(placed)
        return found

    def _unknown(self, test: ListEntry, stage: JenkinsStage | None, ids: Iterable[str]) -> UsageError:
        if not stage and (name := next(iter(self._find(test, list(self.lists.values()), None)), None)):
            return UsageError(f"--test {test.id!r} is only in {name}: {self.why_unavailable(self.lists[name])}")
        if stage:
            ids = [entry.id for block in stage.blocks_of(self._list_of(stage)) for entry in block.entries]
        where = f"stage {stage.name!r} has no" if stage else "no list of this checkout has the"
        return UsageError("\n".join([f"{where} test {test.id!r}; {suggest(test.id, ids)}", *self.warnings]))

    def _stage(self, name: str) -> JenkinsStage:
        if not self._stages:
            raise UsageError(f"--stage: {self._root / stages.FILE} is missing or has no stages; name a list instead")
        by_lower = {each.lower(): stage for each, stage in self._stages.items()}
        if not (stage := by_lower.get(name.strip().lower())):
            raise UsageError(f"{stages.FILE} has no stage {name!r}; {suggest(name, self._stages)}")
        if obstacle := self._obstacle(stage):
            raise UsageError(f"{obstacle}; choose another stage")
        return stage

    def _list_of(self, stage: JenkinsStage) -> TestList:
        if not (tests := self.lists.get(stage.list_name)):
            raise UsageError(f"stage {stage.name!r} runs {lists.FOLDER}/{stage.list_name}.yml, which is missing")
        if tests.problem:
            raise UsageError(tests.problem)
        return tests

    def _stages_of(self, tests: TestList) -> list[JenkinsStage]:
        return [stage for stage in self._stages.values() if stage.list_name == tests.name]

    def _add(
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
        waives = self._waives.on(self._platforms(tests, placed, stage))
        for made in self._maker.make(placed.block, entries, placed.gpus, waives):
            if placed.obstacle:
                made.waivers.insert(0, {"action": "skip", "reason": placed.obstacle, "launch": made.launch["name"]})
            yield on_nodes(made, placed.nodes) if placed.nodes > 1 else made

    def _platforms(self, tests: TestList, placed: PlacedEntries, stage: JenkinsStage | None) -> frozenset[str]:
        """Returns the platforms whose waives hold. Without a stage, no other platform may run the block."""
        running = (
            [stage] if stage else [each for each in self._stages_of(tests) if placed.block in each.blocks_of(tests)]
        )
        named = {each.platform for each in running}
        sms = {f"sm{sm}" for sm in tests.sms} if placed.gpus else set()
        return frozenset(name for names in (named, sms) if len(names) == 1 for name in names)


def _joined(placements: Sequence[PlacedEntries]) -> list[PlacedEntries]:
    """Joins the blocks with the same condition, since their launches' names would not tell them apart."""
    joined: dict[str, PlacedEntries] = {}
    for placed in placements:
        first = joined.setdefault(placed.block.condition, placed._replace(entries=[]))
        joined[placed.block.condition] = first._replace(entries=[*first.entries, *placed.entries])
    return list(joined.values())


def _holder(test: ListEntry, block: Block) -> ListEntry | None:
    """Finds the unittest/ entry that may run a test."""
    return next((entry for entry in block.entries if any(is_within(test.words[0], p) for p in entry.paths)), None)


def add_disaggregated_entries(data: Table, listed: ListSuites) -> None:
    """Fills `disagg` with the lists' disaggregated entries, for a checkout whose C++ tests of that kind are gone."""
    suite = data["suites"]["disagg"]
    for sm in map(str, suite["sm"]):
        for tests, placed in _disaggregated_entries(listed, sm):
            (made,) = listed.launches_of(tests, placed)
            for transport, launch in _by_transport(made.launch, placed.entries[0], data["transports"]):
                # The session asks for an SM. Its entries come from the lists of several GPU models.
                when = {"sm": sm, "transport": transport}
                tags = [tag for tag in launch["tags"] if tag not in data["transports"]]  # `orchestrator: mpi`
                suite["launches"].append(launch | {"when": when, "tags": tags, "gpu-model": [], "evidence": False})
            data["waivers"] += [waiver | {"session": f"disagg-{sm}-*"} for waiver in made.waivers]


def _disaggregated_entries(listed: ListSuites, sm: str) -> list[tuple[TestList, PlacedEntries]]:
    """Returns each disaggregated entry once, on the fewest GPUs that a list gives it on one node."""
    found = [
        (tests, PlacedEntries(block, [entry], block.gpus.start))
        for tests in listed.lists.values()
        if tests.sms == {sm} and not listed.why_unavailable(tests)
        for block in tests.blocks
        if not block.is_for_ray and listed.place_block(tests, block).nodes == 1
        for entry in block.entries
        if _DISAGGREGATED.match(entry.id)
    ]
    first: dict[str, tuple[TestList, PlacedEntries]] = {}
    for tests, placed in sorted(found, key=lambda each: each[1].gpus):
        first.setdefault(placed.entries[0].id, (tests, placed))
    return list(first.values())


def _by_transport(launch: Table, entry: ListEntry, transports: Table) -> Iterator[tuple[str, Table]]:
    """Yields an entry's launch for each transport. One that names none takes the session's, from its variable."""
    named = _named_transports(entry, list(transports))
    uses_several = len(named) > 1 or "backends" in entry.id or entry.is_unit
    for transport in named or transports:
        yield transport, launch if uses_several else launch | {"forbid": transports[transport]["forbid"]}


def _named_transports(entry: ListEntry, transports: Sequence[str]) -> list[str]:
    """Returns the transports that an entry names. In `-k "not nixl"` a word does not say what runs."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\bnot \w+", "", entry.id.lower()))
    return [transport for transport in transports if transport in words]
