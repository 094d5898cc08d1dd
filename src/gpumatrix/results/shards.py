"""Marks a shard's records, and finds what is missing among those of all shards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.errors import ExitCode
from gpumatrix.plan.shards import Division
from gpumatrix.results.merging import Entry
from gpumatrix.results.record import LaunchResult, Record, Shard
from gpumatrix.store.paths import digest


class Gap(NamedTuple):
    """What a shard was to bring of one session, and nothing has."""

    session: str
    launches: list[str]  # empty: it is not even known which
    why: str


def describe_shards(division: Division, commit: str | None) -> dict[str, Shard]:
    """By session."""
    identity = digest(division.count, division.shards, commit)
    sessions = {session: sorted(set(shards.values())) for session, shards in division.shards.items()}
    return {
        session: Shard(division.number, division.count, identity, launches, sessions)
        for session, launches in division.shards.items()
    }


def find_gaps(records: Sequence[Record]) -> list[Gap]:
    """A later run of a launch fills its gap. An earlier one does not."""
    divisions, by_session = defaultdict(list), defaultdict(list)
    for record in records:
        by_session[record.session].append(record)
        if record.shard:
            divisions[record.shard.division].append((record.started, record.shard))
    gaps: list[Gap] = []
    for shards in divisions.values():
        began, shard = min(shards, key=lambda each: each[0])
        for session in shard.sessions:
            gaps += _gaps_of(session, shard, began, by_session[session], is_alone=len(divisions) == 1)
    return gaps


def _gaps_of(session: str, any_shard: Shard, began: float, records: list[Record], is_alone: bool) -> Iterator[Gap]:
    own = [record for record in records if record.shard and record.shard.division == any_shard.division]
    later = [record for record in records if record.started > began]
    if not own:
        if not any(Entry(record, launch).ran for record in later for launch in record.launches):
            yield from (Gap(session, [], _why(number, any_shard, is_alone)) for number in any_shard.sessions[session])
        return
    present = {launch.name for record in own for launch in record.launches}
    for record in later:
        if record.settings.filter in (None, own[0].settings.filter):
            present.update(launch.name for launch in record.launches if Entry(record, launch).ran)
    missing = defaultdict(list)
    for launch, number in (own[0].shard or any_shard).launches.items():
        if launch not in present:
            missing[number].append(launch)
    yield from (
        Gap(session, launches, _why(number, any_shard, is_alone)) for number, launches in sorted(missing.items())
    )


def _why(number: int, shard: Shard, is_alone: bool) -> str:
    missing = f"shard {number}/{shard.count} is missing"
    if is_alone:
        return f"{missing}; run it, or add the folder of its results"
    return f"{missing}, or was divided differently; give every shard the same commit, options and --timings file"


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
