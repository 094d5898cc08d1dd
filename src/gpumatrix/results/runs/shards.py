"""Marks a shard's records, and finds what is missing among those of all shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.errors import ExitCode
from gpumatrix.plan.shards import Division
from gpumatrix.results.record import LaunchResult, Record, Shard
from gpumatrix.store.paths import digest


class Gap(NamedTuple):
    """What a shard was to bring of one session, and nothing has."""

    session: str
    launches: list[str]
    why: str


def describe_shard(division: Division, code: str) -> Shard:
    identity = digest(division.count, division.shards, division.work, code)
    return Shard(division.number, division.count, identity, division.shards)


def find_gaps(records: Sequence[Record]) -> list[Gap]:
    """A later run of a whole launch fills its gap. An earlier one does not."""
    firsts: dict[str, Record] = {}  # by division
    by_session = defaultdict(list)
    for record in sorted(records, key=lambda each: each.started):
        by_session[record.session].append(record)
        if record.shard:
            firsts.setdefault(record.shard.division, record)
    is_alone = len(firsts) == 1
    return [gap for first in firsts.values() if first.shard for gap in _gaps(first, first.shard, by_session, is_alone)]


def _gaps(first: Record, shard: Shard, by_session: Mapping[str, list[Record]], is_alone: bool) -> Iterator[Gap]:
    for session, shards in shard.launches.items():
        present = {name for record in by_session.get(session, ()) for name in _brought(record, first)}
        missing = defaultdict(list)
        for launch, number in shards.items():
            if launch not in present:
                missing[number].append(launch)
        for number, launches in sorted(missing.items()):
            yield Gap(session, launches, _why(number, shard, is_alone))


def _brought(record: Record, first: Record) -> list[str]:
    """The launches that it adds to the run of which `first` is the first shard."""
    if record.shard and first.shard and record.shard.division == first.shard.division:
        return [launch.name for launch in record.launches]
    if record.started <= first.started or record.settings.filter not in (None, first.settings.filter):
        return []
    ran = [launch for launch in record.launches if launch.ran and not launch.partial]
    is_a_run = any(launch.started for launch in record.launches)
    waived = [launch for launch in record.launches if launch.status == "skipped" and not launch.started and is_a_run]
    return [launch.name for launch in ran + waived]


def _why(number: int, shard: Shard, is_alone: bool) -> str:
    missing = f"shard {number}/{shard.count} is missing"
    if is_alone:
        return f"{missing}; run it, or add the folder of its results"
    return f"{missing}, or was divided differently; give every shard the same code, options and --timings file"


def with_gaps(record: Record, gaps: Sequence[Gap]) -> Record:
    """The merged record of their session, which is then red. So is one in which --filter has selected nothing."""
    if not gaps:
        is_filtered_out = record.shard and record.settings.filter is not None and _is_without_cases(record)
        error = "--filter selects no case in any shard; correct it"
        return replace(record, verdict="failed", exit_code=ExitCode.FAILED, error=error) if is_filtered_out else record
    absent = {name: gap.why.partition(";")[0] for gap in gaps for name in gap.launches}
    launches = [launch for launch in record.launches if launch.name not in absent or launch.status == "failed"]
    shown = {launch.name for launch in launches}
    launches += [LaunchResult(name, 0, "cancelled", reason=why) for name, why in absent.items() if name not in shown]
    return replace(
        record,
        verdict="failed" if record.verdict == "failed" else "incomplete",
        exit_code=record.exit_code or ExitCode.ENVIRONMENT,
        error="\n".join(dict.fromkeys(filter(None, (*(gap.why for gap in gaps), record.error)))),
        launches=launches,
    )


def _is_without_cases(record: Record) -> bool:
    started = [launch for launch in record.launches if launch.started]
    return bool(started) and not record.exit_code and not any(launch.cases for launch in started)
