"""Marks a shard's records, and finds what is missing among those of all shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.errors import ExitCode
from gpumatrix.plan.shards import Division
from gpumatrix.results.record import LaunchResult, Record, Shard
from gpumatrix.store.paths import digest


class MissingShard(NamedTuple):
    """The launches of one session that a shard was to run, and of which no record has a result."""

    launches: list[str]
    reason: str
    remedy: str

    @property
    def message(self) -> str:
        return f"{self.reason}; {self.remedy}"


def describe_shard(division: Division, code: str) -> Shard:
    identity = digest(division.count, division.shards, division.work, code)
    return Shard(division.number, division.count, identity, division.shards)


def missing_shards(records: Sequence[Record]) -> dict[str, list[MissingShard]]:
    """Finds each session's missing shards. A later run of a whole launch makes up for one; an earlier cannot."""
    firsts: dict[str, tuple[Record, Shard]] = {}  # the first record of each division
    by_session = defaultdict(list)
    for record in sorted(records, key=lambda each: each.started):
        by_session[record.session].append(record)
        if record.shard:
            firsts.setdefault(record.shard.division, (record, record.shard))
    found = defaultdict(list)
    for first, shard in firsts.values():
        for session, missing in _missing_from_division(first, shard, by_session, is_only_division=len(firsts) == 1):
            found[session].append(missing)
    return dict(found)


def _missing_from_division(
    first: Record, shard: Shard, by_session: Mapping[str, list[Record]], is_only_division: bool
) -> Iterator[tuple[str, MissingShard]]:
    for session, shards in shard.launches.items():
        present = {name for record in by_session.get(session, ()) for name in _launches_added(record, first)}
        missing = defaultdict(list)
        for launch, number in shards.items():
            if launch not in present:
                missing[number].append(launch)
        for number, launches in sorted(missing.items()):
            reason = f"shard {number}/{shard.count} is missing"
            remedy = "run it, or add the folder of its results"
            if not is_only_division:
                reason += ", or was divided differently"
                remedy = "give every shard the same code, options and --timings file"
            yield session, MissingShard(launches, reason, remedy)


def _launches_added(record: Record, first: Record) -> list[str]:
    """Names the launches that a record adds to the run of which `first` is the first shard."""
    if record.shard and first.shard and record.shard.division == first.shard.division:
        return [launch.name for launch in record.launches]
    if record.started <= first.started or record.settings.filter not in (None, first.settings.filter):
        return []
    ran = [launch for launch in record.launches if launch.ran and not launch.partial]
    is_a_run = any(launch.started for launch in record.launches)
    waived = [launch for launch in record.launches if launch.status == "skipped" and not launch.started and is_a_run]
    return [launch.name for launch in ran + waived]


def with_missing_shards(record: Record, missing: Sequence[MissingShard]) -> Record:
    """Makes a session's merged record red if shards are missing, or if --filter has selected nothing in any."""
    if not missing:
        is_filtered_out = record.shard and record.settings.filter is not None and _is_without_cases(record)
        error = "--filter selects no case in any shard; correct it"
        return replace(record, verdict="failed", exit_code=ExitCode.FAILED, error=error) if is_filtered_out else record
    absent = {name: shard.reason for shard in missing for name in shard.launches}
    launches = [launch for launch in record.launches if launch.name not in absent or launch.status == "failed"]
    shown = {launch.name for launch in launches}
    launches += [LaunchResult(name, 0, "cancelled", reason=why) for name, why in absent.items() if name not in shown]
    return replace(
        record,
        verdict="failed" if record.verdict == "failed" else "incomplete",
        exit_code=record.exit_code or ExitCode.ENVIRONMENT,
        error="\n".join(dict.fromkeys(filter(None, (*(shard.message for shard in missing), record.error)))),
        launches=launches,
    )


def _is_without_cases(record: Record) -> bool:
    started = [launch for launch in record.launches if launch.started]
    return bool(started) and not record.exit_code and not any(launch.cases for launch in started)
