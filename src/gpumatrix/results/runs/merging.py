"""Makes one record of several runs of a session.

For each launch, the last run that tested it counts. A failure stands whatever code it came from, and a pass only for
the code that it ran on.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath

from gpumatrix.errors import ExitCode
from gpumatrix.results.record import LaunchResult, Record, Verdict, overall_exit_code


@dataclass(frozen=True, eq=False)
class Entry:
    """What one run says of one launch."""

    record: Record
    launch: LaunchResult
    earlier: tuple["Entry", ...] = ()  # where it has only some of the launch's tests: the entries with the others

    @property
    def ran(self) -> bool:
        return self.launch.ran

    @property
    def is_whole(self) -> bool:
        return self.ran and not self.launch.partial and self.record.settings.filter is None

    @property
    def is_red(self) -> bool:
        if self.launch.status != "skipped":
            return self.launch.status != "passed"
        only_built = all(launch.status == "skipped" for launch in self.record.launches)
        return bool(self.record.exit_code) and not self.ran and (self.launch.left_out or only_built)

    @property
    def exit_code(self) -> int:
        """That of a red one, without what the other launches of its run added."""
        if self.launch.status == "failed":
            return ExitCode.FAILED.value
        return ExitCode.ENVIRONMENT.value if self.record.exit_code <= ExitCode.FAILED else self.record.exit_code

    def replaces(self, red: "Entry", current: Record) -> bool:
        """`current` has the code for which a verdict is wanted."""
        if self.is_red and not red.launch.failures and self.launch.status == red.launch.status:
            return True  # once more, it has come to no verdict
        if red.launch.status == "skipped":  # it was not built, or did not fit the host
            return self.ran or (not self.record.exit_code and self.launch.left_out == red.launch.left_out)
        if not self.ran:
            return False
        if self.launch.partial:
            return self.record.has_code_of(current) and self._repeats_owed_tests(red.launch)
        if self.record.settings.filter in (None, red.record.settings.filter):
            return True
        if red.record.settings.filter is not None and red.launch.cause == "nothing-ran" and not red.launch.cases:
            return True  # that filter selected nothing, so no test is owed
        is_same_code = self.record.has_code_of(current) and red.record.has_code_of(current)
        return is_same_code and self._repeats_what_failed(red.launch)

    def _repeats_owed_tests(self, red: LaunchResult) -> bool:
        owed = owed_tests(red)
        return owed is not None and set(owed) <= {case.name for case in self.launch.cases}

    def _repeats_what_failed(self, red: LaunchResult) -> bool:
        """Any failure but an assertion may have kept other tests from running."""
        repeated = {case.name for case in self.launch.cases if case.outcome in ("passed", "failed", "xfailed")}
        only_assertions = bool(red.failures) and all(failure.cause == "assertion" for failure in red.failures)
        owed = {failure.test for failure in red.failures}
        owed |= {case.name for case in red.cases if case.outcome in ("failed", "unfinished")}
        return only_assertions and owed <= repeated


def owed_tests(red: LaunchResult) -> list[str] | None:
    """Those that failed or did not run. None where only a run of the whole launch can tell whether it is mended."""
    tests = {case.name: case for case in red.cases if case.ranks or case.outcome == "unfinished"}
    failed = {failure.test for failure in red.failures} | {case.name for case in red.cases if case.outcome == "failed"}
    if red.status != "failed" or not failed <= tests.keys():
        return None
    return [name for name, case in tests.items() if name in failed or case.outcome == "unfinished"]


def standing(records: Sequence[Record], current: Record) -> dict[str, list[Entry]]:
    """By launch: the results that still count, with the one to show last. `records` are in order, the newest last."""
    entries: dict[str, list[Entry]] = defaultdict(list)
    for record in records:
        for launch in record.launches:
            if record.is_complete:
                entries[launch.name] = [entry for entry in entries[launch.name] if entry.is_red]
            is_narrowed = launch.partial or (launch.ran and record.settings.filter is not None)
            earlier = _with_other_tests(entries[launch.name], launch) if is_narrowed else ()
            entries[launch.name].append(Entry(record, launch, earlier))
    return {name: _standing(history, current) for name, history in entries.items()}


def _with_other_tests(history: list[Entry], narrowed: LaunchResult) -> tuple[Entry, ...]:
    """The last whole run, and the runs since that have the last result of some test. The oldest comes first."""
    seen = {case.name for case in narrowed.cases}
    found = []
    for entry in reversed([each for each in history if each.ran]):
        names = {case.name for case in entry.launch.cases} - seen
        if names or entry.is_whole:  # only a whole run knows which tests there are
            found.append(entry)
            seen |= names
        if entry.is_whole:
            break
    return tuple(reversed(found))


def _standing(history: list[Entry], current: Record) -> list[Entry]:
    red: list[Entry] = []
    for entry in history:
        red = [earlier for earlier in red if not entry.replaces(earlier, current)]
        if entry.is_red:
            red.append(entry)
    if red:
        return sorted(red, key=lambda entry: (entry.launch.status == "failed", entry.launch.cause != "nothing-ran"))
    ran = [entry for entry in history if entry.ran]
    return ([entry for entry in ran if entry.record.has_code_of(current)] or ran or history)[-1:]


def merge(records: Sequence[Record], current: Record) -> Record:
    """The newest record, with the launches that count for the code of `current`. Each one of an earlier run says so."""
    shown = [entries[-1] for entries in standing(records, current).values()]
    merged = _merged(records, shown) if len(records) > 1 else records[0]
    origins = {entry.launch.name: other for entry in shown if (other := _pass_of_other_code(entry, current))}
    return _without(merged, origins) if origins else merged


def _pass_of_other_code(entry: Entry, current: Record) -> Record | None:
    """The run on which a result that is not red rests, if that run had other code."""
    records = [] if entry.is_red else [each.record for each in (entry, *entry.earlier)]
    return next((record for record in records if not record.has_code_of(current)), None)


def _without(record: Record, origins: dict[str, Record]) -> Record:
    """With no verdict on these launches, whose results are from those runs."""
    reason = "its results are of other code"
    launches = [
        LaunchResult(each.name, each.ranks, "cancelled", reason=reason, kind=each.kind)
        if each.name in origins
        else each
        for each in record.launches
    ]
    (name, other), *more = origins.items()
    what = f"{name} and {len(more)} more have" if more else f"{name} has"
    error = f"{what} results of other code than the newest run's, {_origin(other)}; "
    error += "run the whole session again, or give another project its own `name`"
    return replace(
        record,
        verdict="failed" if record.verdict == "failed" else "incomplete",
        exit_code=record.exit_code or ExitCode.ENVIRONMENT.value,
        error=record.error or (None if record.verdict == "failed" else error),
        launches=launches,
    )


def _merged(records: Sequence[Record], shown: list[Entry]) -> Record:
    *earlier, newest = records
    carried = [entry for entry in shown if entry.record is not newest]
    red = [entry for entry in carried if entry.is_red]
    exit_code = overall_exit_code([newest, *(replace(entry.record, exit_code=entry.exit_code) for entry in red)])
    errors = [newest.error, *(entry.record.error for entry in red if entry.launch.status != "failed")]
    notes = [f"replaces an earlier run, whose verdict was: {record.verdict}" for record in _replaced(earlier, carried)]
    siblings = [record for record in earlier if record.is_sibling(newest)]
    origins = [
        f"{each.launch.name} is {_origin(each.record)}" for each in carried if not each.record.is_sibling(newest)
    ]
    return replace(
        newest,
        started=min(record.started for record in (newest, *siblings)),
        seconds=max(record.seconds for record in (newest, *siblings)),
        verdict=_verdict(exit_code, shown) if carried else newest.verdict,
        exit_code=exit_code,
        error=next(filter(None, errors), None),
        notes=[*newest.notes, *notes, *origins],
        launches=[_as_shown(entry, newest) for entry in shown],
    )


def _as_shown(entry: Entry, newest: Record) -> LaunchResult:
    launch, seed = entry.launch, entry.launch.seed or entry.record.settings.seed
    if entry.earlier:
        cases = {case.name: case for each in (*entry.earlier, entry) for case in each.launch.cases}
        note = f"{len(launch.cases)} of its tests ran again; the other results are {_origin(entry.earlier[0].record)}"
        launch = replace(launch, cases=list(cases.values()), notes=[*launch.notes, note])
    return launch if seed == newest.settings.seed else replace(launch, seed=seed)


def _replaced(earlier: list[Record], carried: list[Entry]) -> list[Record]:
    return [record for record in reversed(earlier) if all(entry.record is not record for entry in carried)]


def _verdict(exit_code: int, shown: list[Entry]) -> Verdict:
    if exit_code in (ExitCode.FAILED, ExitCode.BUILD):
        return "failed"
    return "passed" if not exit_code and any(entry.ran for entry in shown) else "incomplete"


def _origin(record: Record) -> str:
    started = datetime.fromtimestamp(record.started, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    commit = f" of commit {record.source.commit[:10]}" if record.source.commit else ""
    return f"from an earlier run{commit}, started {started} with seed {record.settings.seed}"


def prefix_files(launch: LaunchResult, folder: str) -> None:
    """For a record that is seen from further up: `folder` leads from there to where its names start."""

    def moved(name: str) -> str:
        return str(PurePosixPath(folder, name))

    launch.logs = list(map(moved, launch.logs))
    for group in launch.stacks:
        group.files = list(map(moved, group.files))
    for attempt in launch.attempts or ():
        attempt.logs = list(map(moved, attempt.logs))
    for failure in (*launch.failures, *(launch.retried or ())):
        failure.log = failure.log and moved(failure.log)
