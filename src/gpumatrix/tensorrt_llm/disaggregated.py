"""Fills `disagg` with the lists' disaggregated entries, for a checkout whose C++ tests of that kind are gone."""

import re
from collections.abc import Iterator, Sequence

from gpumatrix.tensorrt_llm.ci.entries import Entry
from gpumatrix.tensorrt_llm.ci.lists import TestList
from gpumatrix.tensorrt_llm.launches import Table
from gpumatrix.tensorrt_llm.listed import Listed, Part

_DISAGGREGATED = re.compile(r"(?!perf/|cpp/)[^\[ ]*disagg", re.IGNORECASE)


def add_entries(data: Table, listed: Listed) -> None:
    suite = data["suites"]["disagg"]
    for sm in map(str, suite["sm"]):
        for tests, part in _parts(listed, sm):
            (made,) = listed.made(tests, part)
            for transport, launch in _by_transport(made.launch, part.entries[0], data["transports"]):
                # The session asks for an SM. Its entries come from the lists of several GPU models.
                when = {"sm": sm, "transport": transport}
                tags = [tag for tag in launch["tags"] if tag not in data["transports"]]  # `orchestrator: mpi`
                suite["launches"].append(launch | {"when": when, "tags": tags, "gpu-model": [], "evidence": False})
            data["waivers"] += [waiver | {"session": f"disagg-{sm}-*"} for waiver in made.waivers]


def _parts(listed: Listed, sm: str) -> list[tuple[TestList, Part]]:
    """Each entry once, on the fewest GPUs that a list gives it on one node."""
    found = [
        (tests, Part(block, [entry], block.gpus.start))
        for tests in listed.lists.values()
        if tests.sms == {sm} and not listed.why_unavailable(tests)
        for block in tests.blocks
        if not block.is_for_ray and listed.part_of(tests, block).nodes == 1
        for entry in block.entries
        if _DISAGGREGATED.match(entry.id)
    ]
    first: dict[str, tuple[TestList, Part]] = {}
    for tests, part in sorted(found, key=lambda each: each[1].gpus):
        first.setdefault(part.entries[0].id, (tests, part))
    return list(first.values())


def _by_transport(launch: Table, entry: Entry, transports: Table) -> Iterator[tuple[str, Table]]:
    """An entry that names no transport takes the session's, from its variable."""
    named = _named(entry, list(transports))
    uses_several = len(named) > 1 or "backends" in entry.id or entry.is_unit
    for transport in named or transports:
        yield transport, launch if uses_several else launch | {"forbid": transports[transport]["forbid"]}


def _named(entry: Entry, transports: Sequence[str]) -> list[str]:
    """In `-k "not nixl"` a word does not say what runs."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\bnot \w+", "", entry.id.lower()))
    return [transport for transport in transports if transport in words]
