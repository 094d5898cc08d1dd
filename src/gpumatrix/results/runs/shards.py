"""Marks a shard's records, and finds what is missing among those of all shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpumatrix.errors import ExitCode
from gpumatrix.plan.shards import Division
from gpumatrix.results.record import CHECKED_BY, LaunchResult, Record, Shard, share_name
from gpumatrix.results.runs.evidence import with_evidence_required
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
    launches = {
        session: {
            share_name(launch, number) if len(numbers) > 1 else launch: number
            for launch, numbers in shards.items()
            for number in numbers
        }
        for session, shards in division.shards.items()
    }
    return Shard(division.number, division.count, identity, launches)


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
        present = _present(by_session.get(session, []), first, shard)
        missing = defaultdict(list)
        for name, number in shards.items():
            launch = name.removesuffix(share_name("", number))
            if present.isdisjoint([name, launch]):
                missing[number].append(launch)
        for number, launches in sorted(missing.items()):
            reason = f"shard {number}/{shard.count} is missing"
            remedy = "run it, or add the folder of its results"
            if not is_only_division:
                reason += ", or was divided differently"
                remedy = "give every shard the same code, options and --timings file"
            yield session, MissingShard(launches, reason, remedy)


def _present(records: Sequence[Record], first: Record, shard: Shard) -> set[str]:
    """Names the launches and shares that a session's records add to the run of which `first` is the first shard."""
    present = set()
    later_shares = defaultdict(set)  # the shards, by launch and division
    for record in records:
        division = record.shard and record.shard.division
        if division == shard.division:
            present |= {share_name(each.name, each.shard) if each.share else each.name for each in record.launches}
        elif record.started > first.started and record.settings.filter in (None, first.settings.filter):
            present |= _whole_launches(record)
            for launch in record.launches:
                if launch.share and launch.started:
                    later_shares[launch.name, division].add(launch.shard)
                    if later_shares[launch.name, division].issuperset(launch.share.shards):
                        present.add(launch.name)
    return present


def _whole_launches(record: Record) -> set[str]:
    whole = [launch for launch in record.launches if launch.has_all_tests]
    is_a_run = any(launch.started for launch in record.launches)
    waived = [launch for launch in whole if launch.status == "skipped" and not launch.started and is_a_run]
    return {launch.name for launch in waived} | {launch.name for launch in whole if launch.ran}


def with_missing_shards(record: Record, missing: Sequence[MissingShard]) -> Record:
    """Makes a session's merged record red if shards are missing, or if none has shown what the session must show."""
    if not missing and _is_unchecked(record):
        error = "the sanitizer has checked nothing in any shard, because no launch under it used a GPU"
        return replace(record, verdict="incomplete", exit_code=ExitCode.ENVIRONMENT, error=error)
    if not missing and (judged := with_evidence_required(record.launches, record.transport)) != record.launches:
        return replace(record, verdict="failed", exit_code=ExitCode.FAILED, launches=judged)
    if not missing:
        is_filtered_out = record.shard and record.settings.filter is not None and _is_without_cases(record)
        error = "--filter selects no case in any shard; correct it"
        return replace(record, verdict="failed", exit_code=ExitCode.FAILED, error=error) if is_filtered_out else record
    absent = {name: shard.reason for shard in missing for name in shard.launches}
    launches = [launch for launch in record.launches if launch.name not in absent or _is_red_with_results(launch)]
    shown = {launch.name for launch in launches}
    launches += [LaunchResult(name, 0, "cancelled", reason=why) for name, why in absent.items() if name not in shown]
    return replace(
        record,
        verdict="failed" if record.verdict == "failed" else "incomplete",
        exit_code=record.exit_code or ExitCode.ENVIRONMENT,
        error="\n".join(dict.fromkeys(filter(None, (*(shard.message for shard in missing), record.error)))),
        launches=launches,
    )


def _is_red_with_results(launch: LaunchResult) -> bool:
    return launch.status == "failed" or (launch.status == "cancelled" and launch.share is not None)


def _is_unchecked(record: Record) -> bool:
    was_checked = any(note.startswith(CHECKED_BY) for launch in record.launches for note in launch.notes)
    return any(launch.unchecked for launch in record.launches) and not (record.exit_code or was_checked)


def _is_without_cases(record: Record) -> bool:
    started = [launch for launch in record.launches if launch.started]
    return bool(started) and not record.exit_code and not any(launch.cases for launch in started)
