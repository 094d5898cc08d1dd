"""Decides which results of one launch still count.

The last run that tested it counts. A failure stands whatever code it came from, and a pass only for the code that it
ran on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpumatrix.errors import ExitCode
from gpumatrix.results.record import Case, LaunchResult, Record, Share
from gpumatrix.results.runs.owed import debts_of, names_and_holders, unpaid
from gpumatrix.supervisor.events import TEAR_DOWN


@dataclass(frozen=True, eq=False)
class RecordedLaunch:
    """A launch's result, with the record of the run that it is from."""

    record: Record
    launch: LaunchResult
    earlier: tuple["RecordedLaunch", ...] = ()  # the results with the other tests, if this one has only some
    # Only where the shares of several shards are joined:
    joined: tuple["RecordedLaunch", ...] = ()  # the results that it is made of
    red_shares: Mapping[int, list["RecordedLaunch"]] = field(default_factory=dict)  # by shard
    dealt: Mapping[int, Share] = field(default_factory=dict)  # by shard, for those that have a result
    is_unproved: bool = False  # it has a failure that no share has by itself

    @property
    def sources(self) -> list["RecordedLaunch"]:
        """The results on which it rests, as their records have them."""
        return [source for each in (*self.earlier, self) for source in each.joined or [each]]

    @property
    def cases(self) -> list[Case]:
        """The last result of each test, also of those that only earlier runs have."""
        return list({case.name: case for each in (*self.earlier, self) for case in each.launch.cases}.values())

    @property
    def seed(self) -> int:
        return self.launch.seed or self.record.settings.seed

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
            # Once more, it has come to no verdict. Filtered shares may get one, with those in other folders.
            return not self.joined or self.record.settings.filter in (None, red.record.settings.filter)
        if red.launch.status == "skipped":  # it was not built, or did not fit the host
            return self.ran or (not self.record.exit_code and self.launch.left_out == red.launch.left_out)
        if not self.ran:  # a share may have no test to run, which is a verdict too
            return bool(self.launch.share and self.launch.started and not self.is_red and not red.ran)
        if self.launch.partial:
            return self.record.has_code_of(current) and self._has_tests_to_rerun(red.launch)
        if self.record.settings.filter is None:
            may_lack_its_debts = self.launch.by_failed and (red.joined or red.launch.share)  # as on another runner
            return not (may_lack_its_debts and self._has_only_skipped(red))
        if self.record.settings.filter == red.record.settings.filter:
            return not self._has_only_skipped(red)
        if red.record.settings.filter is not None and red.launch.cause == "nothing-ran" and not red.launch.cases:
            return True  # that filter selected nothing, so no test has to run again
        is_same_code = self.record.has_code_of(current) and red.record.has_code_of(current)
        return is_same_code and self._repeats_what_failed(red.launch) and not self._has_only_skipped(red)

    def _has_tests_to_rerun(self, red: LaunchResult) -> bool:
        to_rerun = tests_to_rerun(red)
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
        return only_assertions and tests_to_rerun(red) is not None and to_rerun <= repeated


def tests_to_rerun(red: LaunchResult) -> list[str] | None:
    """Returns the tests that failed or did not run, or None if only the whole launch can show that it is mended."""
    tests = {case.name: case for case in red.cases if case.ranks or case.outcome == "unfinished"}
    failed = {failure.test for failure in red.failures} | {case.name for case in red.cases if case.outcome == "failed"}
    has_failed_tear_down = any(failure.shared == TEAR_DOWN for failure in red.failures)
    if red.status != "failed" or red.unlisted or has_failed_tear_down or not failed <= tests.keys():
        return None
    return [name for name, case in tests.items() if name in failed or case.outcome == "unfinished"]


def still_counting(of_launch: Sequence[RecordedLaunch], current: Record) -> list[RecordedLaunch]:
    """Returns the results that still count for the code of `current`, with the one to show last."""
    results: list[RecordedLaunch] = []
    for result in of_launch:
        if result.record.is_complete:
            results = [each for each in results if each.is_red]
        is_narrowed = result.launch.partial or (result.ran and result.record.settings.filter is not None)
        results.append(replace(result, earlier=_with_other_tests(results, result.launch)) if is_narrowed else result)
    return _red_or_last(results, current)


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


def _red_or_last(of_launch: list[RecordedLaunch], current: Record) -> list[RecordedLaunch]:
    red: list[RecordedLaunch] = []
    for result in of_launch:
        red = [earlier for earlier in red if not result.replaces(earlier, current)]
        if result.is_red:
            red.append(result)
    if red:
        return sorted(red, key=lambda result: (result.launch.status == "failed", result.launch.cause != "nothing-ran"))
    ran = [result for result in of_launch if result.ran]
    return ([result for result in ran if result.record.has_code_of(current)] or ran or of_launch)[-1:]
