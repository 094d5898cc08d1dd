"""Makes the suites for --test: a launch for each way to run the test, the most suitable first."""

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.errors import UsageError, suggest
from gpumatrix.tensorrt_llm.ci.entries import ListEntry, advice_on, is_within, read_pasted
from gpumatrix.tensorrt_llm.ci.lists import Block, TestList
from gpumatrix.tensorrt_llm.ci.stages import JenkinsStage
from gpumatrix.tensorrt_llm.launches import Table
from gpumatrix.tensorrt_llm.suites import ListSuites, PlacedEntries

Found = dict[str, list[PlacedEntries]]  # by list

UNLISTED = "test"  # the suite for a test that no list has
_GPU_COUNTS = (8, 4, 2, 1)


def suites_for_test(listed: ListSuites, pasted: str, stage_name: str | None, sms: Sequence[int]) -> Table:
    """`sms` are those that the checkout can be built for."""
    ids = dict.fromkeys(entry.id for tests in listed.lists.values() for b in tests.blocks for entry in b.entries)
    prefix, test = read_pasted(pasted, ids, listed.root)
    is_own_entry = test.id in ids and not test.is_unit  # a unit test may also lie within another entry
    test = replace(test, is_isolated=True, advice=None if is_own_entry else advice_on(test, listed.root, ids))
    # A stage that has been renamed since the report is no reason to refuse its test.
    named = stage_name or (prefix if prefix in listed.stages else None)
    stage = listed.stage_named(named) if named else None
    found = _find(listed, test, [listed.list_of(stage)], stage) if stage else {}
    if not found and stage and stage_name:
        of_stage = [entry.id for block in stage.blocks_of(listed.list_of(stage)) for entry in block.entries]
        raise UsageError(f"stage {stage.name!r} has no test {test.id!r}; {suggest(test.id, of_stage)}")
    if not found:
        stage = None
        found = _find(listed, test, list(listed.lists.values()), None)
    data: Table = {"suites": {}, "waivers": []}
    for name, placements in found.items():
        possible = [placed for placed in placements if not placed.obstacle]
        if possible and (stage or not listed.why_unavailable(listed.lists[name])):
            listed.add(data, listed.lists[name], possible, stage)
    if test.id in ids and not data["suites"]:
        name, placements = next(iter(found.items()))
        why = placements[0].obstacle or listed.why_unavailable(listed.lists[name])
        raise UsageError(f"--test {test.id!r} is only in {name}: {why}")
    if not (found or test.advice):
        problem = f"this checkout has no file for the test {test.id!r}; {suggest(test.id, ids)}"
        raise UsageError("\n".join([problem, *listed.warnings]))
    is_for_cpu = found and not any(placed.gpus for placements in found.values() for placed in placements)
    if not (test.id in ids or stage or is_for_cpu):
        _add_for_any_gpu(data, listed, test, sms)
    return data


def _find(listed: ListSuites, test: ListEntry, among: Sequence[TestList], stage: JenkinsStage | None) -> Found:
    """Finds the blocks that have a test, or else its nearest relatives.

    An entry of its own tells how few GPUs will do. For any other test, more are safer.
    """
    matches: list[tuple[float, str, PlacedEntries]] = []
    for tests in among:
        for block in stage.blocks_of(tests) if stage else tests.blocks:
            entry = max(block.entries, key=lambda each: _nearness(test, each), default=None)
            if entry and (nearness := _nearness(test, entry)):
                own = replace(entry, is_isolated=True) if entry.id == test.id else replace(test, minutes=entry.minutes)
                matches.append((nearness, tests.name, listed.place_block(tests, block, stage)._replace(entries=[own])))
    nearest = max((nearness for nearness, _, _ in matches), default=0)
    found: Found = {}
    for _, name, placed in sorted((each for each in matches if each[0] == nearest), key=lambda each: _order(each[2])):
        found.setdefault(name, []).append(placed)
    return found


def _nearness(test: ListEntry, entry: ListEntry) -> float:
    """The most for the test itself, and 0 for an entry that says nothing of what the test needs."""
    if entry.id == test.id:
        return float("inf")
    if not test.advice:
        return 0
    if test.is_unit:
        return any(is_within(test.words[0], path) for path in entry.paths)
    parts = test.id.partition("[")[0].split("::")
    return sum(is_within(entry.id, "::".join(parts[: count + 1])) for count in range(len(parts)))


def _order(placed: PlacedEntries) -> tuple[int, ...]:
    is_listed = not placed.entries[0].advice
    return placed.block.is_for_ray, placed.nodes, not placed.gpus, placed.gpus if is_listed else -placed.gpus


def _add_for_any_gpu(data: Table, listed: ListSuites, test: ListEntry, sms: Sequence[int]) -> None:
    """Adds the last resort for a test that no list has: as many of the host's GPUs as any entry gets."""
    blocks = tuple(Block((test,), {}, range(count, count + 1), 0, (), ()) for count in _GPU_COUNTS)
    listed.add(data, TestList(UNLISTED, blocks), [PlacedEntries(each, [test], each.gpus.start) for each in blocks])
    data["suites"][UNLISTED] |= {"plain-name": False, "sm": sorted(sms, reverse=True)}
