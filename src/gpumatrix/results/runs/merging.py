"""Decides which results of a session's runs still count, to merge them into one record or to rerun what failed.

For each launch, the last run that tested it counts. A failure stands whatever code it came from, and a pass only for
the code that it ran on.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from gpumatrix.errors import ExitCode
from gpumatrix.frameworks import globs
from gpumatrix.matrix import Launch, Session
from gpumatrix.plan.options import LAST_SEED
from gpumatrix.results.record import LaunchResult, Record, Verdict, overall_exit_code
from gpumatrix.results.runs.owed import debts_of, names_and_holders, unpaid
from gpumatrix.supervisor.events import TEAR_DOWN


@dataclass(frozen=True, eq=False)
class RecordedLaunch:
    """A launch's result, with the record of the run that it is from."""

    record: Record
    launch: LaunchResult
    earlier: tuple["RecordedLaunch", ...] = ()  # the results with the other tests, if this one has only some

    @property
    def ran(self) -> bool:
        return self.launch.ran

    @property
    def is_whole(self) -> bool:
        return self.ran and not self.launch.partial and self.record.settings.filter is None

    @property
    def passed_tests(self) -> list[str]:
        return [case.name for case in self.launch.cases if case.outcome in ("passed", "xfailed")]

    @property
    def is_red(self) -> bool:
        if self.launch.status != "skipped":
            return self.launch.status != "passed"
        only_built = all(launch.status == "skipped" for launch in self.record.launches)
        return bool(self.record.exit_code) and not self.ran and (self.launch.left_out or only_built)

    @property
    def exit_code(self) -> int:
        """Returns the exit code of a red result, without what the other launches of its run added."""
        if self.launch.status == "failed":
            return ExitCode.FAILED.value
        return ExitCode.ENVIRONMENT.value if self.record.exit_code <= ExitCode.FAILED else self.record.exit_code

    def replaces(self, red: "RecordedLaunch", current: Record) -> bool:
        """Decides whether this result overrides an earlier red one, in a verdict on the code of `current`."""
        if self.is_red and not red.launch.failures and self.launch.status == red.launch.status:
            return True  # once more, it has come to no verdict
        if red.launch.status == "skipped":  # it was not built, or did not fit the host
            return self.ran or (not self.record.exit_code and self.launch.left_out == red.launch.left_out)
        if not self.ran:
            return False
        if self.launch.partial:
            return self.record.has_code_of(current) and self._has_tests_to_rerun(red.launch)
        if self.record.settings.filter is None:
            return True
        if self.record.settings.filter == red.record.settings.filter:
            return not self._has_only_skipped(red)
        if red.record.settings.filter is not None and red.launch.cause == "nothing-ran" and not red.launch.cases:
            return True  # that filter selected nothing, so no test has to run again
        is_same_code = self.record.has_code_of(current) and red.record.has_code_of(current)
        return is_same_code and self._repeats_what_failed(red.launch) and not self._has_only_skipped(red)

    def _has_tests_to_rerun(self, red: LaunchResult) -> bool:
        to_rerun = _tests_to_rerun(red)
        return to_rerun is not None and set(to_rerun) <= names_and_holders(self.launch.cases)

    def _has_only_skipped(self, red: "RecordedLaunch") -> bool:
        is_same_code = self.record.has_code_of(red.record)
        return bool(unpaid(debts_of(red.launch), self.launch.cases, is_same_code))

    def _repeats_what_failed(self, red: LaunchResult) -> bool:
        """Checks that all failed tests ran again. Any failure but an assertion may have kept others from running."""
        repeated = {case.name for case in self.launch.cases if case.outcome in ("passed", "failed", "xfailed")}
        only_assertions = bool(red.failures) and all(failure.cause == "assertion" for failure in red.failures)
        to_rerun = {failure.test for failure in red.failures}
        to_rerun |= {case.name for case in red.cases if case.outcome in ("failed", "unfinished")}
        if red.unconfirmed:
            to_rerun |= {case.name for case in red.cases if case.outcome == "passed"}
        return only_assertions and _tests_to_rerun(red) is not None and to_rerun <= repeated


def _tests_to_rerun(red: LaunchResult) -> list[str] | None:
    """Returns the tests that failed or did not run, or None if only the whole launch can show that it is mended."""
    tests = {case.name: case for case in red.cases if case.ranks or case.outcome == "unfinished"}
    failed = {failure.test for failure in red.failures} | {case.name for case in red.cases if case.outcome == "failed"}
    has_failed_tear_down = any(failure.shared == TEAR_DOWN for failure in red.failures)
    if red.status != "failed" or red.unlisted or has_failed_tear_down or not failed <= tests.keys():
        return None
    return [name for name, case in tests.items() if name in failed or case.outcome == "unfinished"]


def results_that_count(records: Sequence[Record], current: Record) -> dict[str, list[RecordedLaunch]]:
    """Returns each launch's results that still count, with the one to show last. The newest record comes last."""
    results: dict[str, list[RecordedLaunch]] = defaultdict(list)
    for record in records:
        for launch in record.launches:
            if record.is_complete:
                results[launch.name] = [result for result in results[launch.name] if result.is_red]
            is_narrowed = launch.partial or (launch.ran and record.settings.filter is not None)
            earlier = _with_other_tests(results[launch.name], launch) if is_narrowed else ()
            results[launch.name].append(RecordedLaunch(record, launch, earlier))
    return {name: _still_counting(of_launch, current) for name, of_launch in results.items()}


def _with_other_tests(of_launch: list[RecordedLaunch], narrowed: LaunchResult) -> tuple[RecordedLaunch, ...]:
    """Returns the last whole run, and the later runs that have the last result of some test, oldest first."""
    seen = {case.name for case in narrowed.cases}
    found = []
    for result in reversed([each for each in of_launch if each.ran]):
        names = {case.name for case in result.launch.cases} - seen
        if names or result.is_whole:  # only a whole run knows which tests there are
            found.append(result)
            seen |= names
        if result.is_whole:
            break
    return tuple(reversed(found))


def _still_counting(of_launch: list[RecordedLaunch], current: Record) -> list[RecordedLaunch]:
    red: list[RecordedLaunch] = []
    for result in of_launch:
        red = [earlier for earlier in red if not result.replaces(earlier, current)]
        if result.is_red:
            red.append(result)
    if red:
        return sorted(red, key=lambda result: (result.launch.status == "failed", result.launch.cause != "nothing-ran"))
    ran = [result for result in of_launch if result.ran]
    return ([result for result in ran if result.record.has_code_of(current)] or ran or of_launch)[-1:]


def merge(records: Sequence[Record], current: Record) -> Record:
    """Returns the newest record with the launches that count for the code of `current`. Notes name the older ones."""
    shown = [results[-1] for results in results_that_count(records, current).values()]
    merged = _merged(records, shown) if len(records) > 1 else records[0]
    origins = {result.launch.name: other for result in shown if (other := _pass_of_other_code(result, current))}
    return _without_verdicts(merged, origins) if origins else merged


def _pass_of_other_code(result: RecordedLaunch, current: Record) -> Record | None:
    """Returns the run on which a result that is not red rests, if that run had other code."""
    records = [] if result.is_red else [each.record for each in (result, *result.earlier)]
    return next((record for record in records if not record.has_code_of(current)), None)


def _without_verdicts(record: Record, origins: dict[str, Record]) -> Record:
    """Takes the verdict from the launches in `origins`, which gives the run of other code that each is from."""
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


def _merged(records: Sequence[Record], shown: list[RecordedLaunch]) -> Record:
    *earlier, newest = records
    carried = [result for result in shown if result.record is not newest]
    red = [result for result in carried if result.is_red]
    exit_code = overall_exit_code([newest, *(replace(result.record, exit_code=result.exit_code) for result in red)])
    errors = [newest.error, *(result.record.error for result in red if result.launch.status != "failed")]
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
        launches=[_as_shown(result, newest) for result in shown],
    )


def _as_shown(result: RecordedLaunch, newest: Record) -> LaunchResult:
    launch, seed = result.launch, result.launch.seed or result.record.settings.seed
    if result.earlier:
        cases = {case.name: case for each in (*result.earlier, result) for case in each.launch.cases}
        note = f"{len(launch.cases)} of its tests ran again; the other results are {_origin(result.earlier[0].record)}"
        launch = replace(launch, cases=list(cases.values()), notes=[*launch.notes, note])
    return launch if seed == newest.settings.seed else replace(launch, seed=seed)


def _replaced(earlier: list[Record], carried: list[RecordedLaunch]) -> list[Record]:
    return [record for record in reversed(earlier) if all(result.record is not record for result in carried)]


def _verdict(exit_code: int, shown: list[RecordedLaunch]) -> Verdict:
    if exit_code in (ExitCode.FAILED, ExitCode.BUILD):
        return "failed"
    return "passed" if not exit_code and any(result.ran for result in shown) else "incomplete"


def _origin(record: Record) -> str:
    started = datetime.fromtimestamp(record.started, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    commit = f" of commit {record.source.commit[:10]}" if record.source.commit else ""
    return f"from an earlier run{commit}, started {started} with seed {record.settings.seed}"


def narrow_to_failed(session: Session, records: Sequence[Record], current: Record, keeps_seeds: bool) -> Session:
    """Narrows a session to what its results leave red, for --failed. It may be left without launches.

    `records` are its runs, the newest last, and `current` has the code that is to run.
    """
    last_complete = max((number for number, record in enumerate(records) if record.is_complete), default=0)
    results = results_that_count(records[last_complete:], current)
    red = {name: [result for result in each if result.is_red] for name, each in results.items()}
    launches = [launch for launch in session.launches if red.get(launch.name)]
    return replace(session, launches=tuple(_narrowed(each, red[each.name], current, keeps_seeds) for each in launches))


def _narrowed(launch: Launch, red: list[RecordedLaunch], current: Record, keeps_seeds: bool) -> Launch:
    last = max(red, key=lambda result: result.record.started)
    if keeps_seeds:
        launch = launch.narrowed(seeds=tuple(dict.fromkeys(seed for result in red for seed in _failed_seeds(result))))
    debts = {test: debt for result in red for test, debt in debts_of(result.launch).items()}
    launch = launch.narrowed(debts=debts, is_same_code=last.record.has_code_of(current))
    to_rerun = [_tests_to_rerun(result.launch) for result in red]
    if None in to_rerun or not launch.framework.streams:
        return launch
    tests = tuple(dict.fromkeys(test for each in to_rerun for test in each or ()))
    if not launch.narrowing.is_same_code:
        return launch.narrowed(tests=(*tests, *_tests_for_must_pass(launch, tests, red)))
    met = tuple(pattern for pattern in launch.must_pass if _is_met_without(pattern, tests, last))
    return launch.narrowed(tests=tests, met_before=met, confirms_others=any(each.launch.unconfirmed for each in red))


def _tests_for_must_pass(launch: Launch, tests: Sequence[str], red: list[RecordedLaunch]) -> list[str]:
    """Picks a test to run again for each `must-pass` pattern, since a pass on other code meets none."""
    passed = [test for result in red for test in result.passed_tests]
    matches = ([test for test in (*tests, *passed) if globs.matches_case(each, test)] for each in launch.must_pass)
    return list(dict.fromkeys(found[0] for found in matches if found and found[0] not in tests))


def _failed_seeds(result: RecordedLaunch) -> list[int]:
    """Returns the seeds to run again. After --repeat, they include the first with which each test failed."""
    of_tests = [case.failed_seeds[0] for case in result.launch.cases if case.failed_seeds and case.outcome == "failed"]
    of_failures = [failure.seed for failure in result.launch.failures if failure.seed]
    seeds = (result.launch.seed or result.record.settings.seed, *of_failures, *of_tests)
    return [seed for seed in seeds if 0 < seed <= LAST_SEED]


def _is_met_without(pattern: str, tests: Sequence[str], last: RecordedLaunch) -> bool:
    """Decides whether a `must-pass` pattern needs none of these tests.

    A failed test hides a pattern that is not met, so the run of these tests has to show that.
    """
    if any(globs.matches_case(pattern, test) for test in last.passed_tests):
        return True
    saw_all = not last.launch.partial and last.record.settings.filter is None
    return not saw_all and not any(globs.matches_case(pattern, test) for test in tests)
