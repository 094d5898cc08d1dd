"""The verdict on a `ctest` launch, from those on its tests."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from gpumatrix.errors import plural
from gpumatrix.matrix import Launch
from gpumatrix.results import Case, Failure, LaunchResult
from gpumatrix.supervisor.events import LogMarker
from gpumatrix.verdict import proof
from gpumatrix.verdict.blame import explanation
from gpumatrix.verdict.waivers import as_expected

MOST_NOTES = 40
MOST_NAMES = 3


def total(
    launch: Launch, parts: Sequence[LaunchResult], seen: Collection[LogMarker], is_cut_short: bool
) -> LaunchResult:
    """`seen` is what any rank of any test has printed."""
    cases = explanation.with_brief_messages([case for part in parts for case in part.cases])
    retried, _ = explanation.within_bounds([failure for part in parts for failure in part.retried or ()])
    result = LaunchResult(
        launch.name,
        max((part.ranks for part in parts), default=0) or launch.ranks,
        "cancelled" if is_cut_short else "passed",
        kind=launch.kind,
        cases=cases,
        stacks=sorted((group for part in parts for group in part.stacks), key=lambda group: group.attempt or 0),
        notes=_notes(parts),
        logs=[log for part in parts for log in part.logs],
        retried=retried or None,
    )
    failures = [failure for part in parts for failure in part.failures]
    if not failures and is_cut_short:
        return result
    if not failures and proof.is_waived_whole(launch, cases):
        return replace(result, status="skipped", reason="; ".join(dict.fromkeys(case.message for case in cases)))
    if failures and not any(case.outcome == "unfinished" for case in cases):
        failures += proof.unmet_patterns(launch, cases)
    if not failures and (unproved := _unproved(launch, cases, seen)):
        failures = [unproved]
    return judged(launch, result, failures, sum(part.more_failures or 0 for part in parts))


def judged(launch: Launch, result: LaunchResult, failures: list[Failure], left_out: int = 0) -> LaunchResult:
    waiver = launch.waiver("xfail")
    if not failures:
        surprise = [f"passed, but a waiver expects it to fail: {waiver.reason}"] if waiver else []
        return replace(result, notes=result.notes + surprise)
    kept, more = explanation.within_bounds(failures)
    first = kept[0]
    result = replace(result, failures=kept, more_failures=left_out + more or None)
    if waiver:
        reason = f"failed ({first.cause}), as a waiver expects: {waiver.reason}"
        return replace(
            result, status="skipped", reason=reason, cases=[as_expected(each, waiver) for each in result.cases]
        )
    return replace(result, status="failed", cause=first.cause, rank=first.rank, test=first.test)


def _unproved(launch: Launch, cases: list[Case], seen: Collection[LogMarker]) -> Failure | None:
    if not cases:
        return Failure("nothing-ran", f"no case passed: {_why_no_test(launch)}")
    if failure := proof.unproved_by_cases(launch, cases, "expect" in seen):
        return failure
    return proof.missing_evidence(launch, "evidence" in seen)


def _why_no_test(launch: Launch) -> str:
    if launch.filter:
        return f"filter {' and '.join(map(repr, launch.filter.splitlines()))} selects no test"
    remedy = "check `args`" if launch.args else "the project must call enable_testing(), and [build] turn its tests on"
    return f"CTest lists no test in that folder; {launch.hint or remedy}"


def _notes(parts: Sequence[LaunchResult]) -> list[str]:
    """Each once, after the tests that it concerns."""
    by_note: dict[str, list[str]] = defaultdict(list)
    for part in parts:
        for note in part.notes:
            by_note[note].append(part.name)
    notes = []
    for note, names in list(by_note.items())[:MOST_NOTES]:
        more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
        notes.append(f"{', '.join(names[:MOST_NAMES])}{more}: {note}")
    if len(by_note) > MOST_NOTES:
        notes.append(f"and {plural(len(by_note) - MOST_NOTES, 'more note')}")
    return notes
