"""Runs one of CTest's tests, with its retries."""

from collections.abc import Sequence
from dataclasses import replace

from gpumatrix.ctest import outcome, parts
from gpumatrix.ctest.commands import command_of
from gpumatrix.ctest.members import Member, Members
from gpumatrix.ctest.tests import Test
from gpumatrix.results import AttemptResult, LaunchResult, attempt_folder
from gpumatrix.results.progress import Noted
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.own_reports import write_own_reports
from gpumatrix.runner.launch.rounds import Round
from gpumatrix.supervisor.events import LogMarker
from gpumatrix.supervisor.output.logs import plain_text


class Turn:
    def __init__(
        self, kit: LaunchContext, seed: int, members: Members, test: Test, case_filters: Sequence[str]
    ) -> None:
        """`kit` is the whole launch's."""
        self._kit, self._seed, self._members, self._case_filters = kit, seed, members, case_filters
        self.test, self._command = test, command_of(test)
        self._waiver = kit.launch.expects_to_fail(test.name)
        self.rounds: list[Round] = []
        self.attempts: dict[int, AttemptResult] = {}  # by their number in the whole launch
        self.seen: set[LogMarker] = set()
        self._result = parts.not_started(test, "cancelled", "the launch was interrupted")

    @property
    def result(self) -> LaunchResult:
        return parts.expected_to_fail(self._result, self._waiver) if self._waiver else self._result

    @property
    def has_failed(self) -> bool:
        """Whatever a waiver or --fail-flaky says."""
        flaky = {case.name for case in self._result.cases if case.flaky}
        return any(failure.test not in flaky for failure in self._result.failures)

    async def take(self) -> None:
        member = self._members.member(self.test, self._command, self._case_filters)
        await self._try(member)
        if self._was_unheard(member):
            kind, member = member.launch.kind, self._members.plain(self.test, self._command)
            await self._try(member)
            self._result.notes.append(
                f"its program holds {kind}, but told of no test, so it ran again as a plain program"
            )
        elif self._case_filters and self._selects_nothing():
            self._result = replace(self._result, status="skipped", cases=[], failures=[], notes=[])
        for failure in self.result.failures:
            self._kit.show(failure)
        launch = self._kit.launch
        for _ in range(0 if self._waiver or launch.waiver("xfail") else launch.retries):
            if not self.has_failed or self._is_the_machines_fault():
                return
            self._kit.context.emit(Noted(f"{self._kit.label}: retrying {self.test.name}"))
            await self._try(member, is_retry=True)

    def _is_the_machines_fault(self) -> bool:
        return bool(self.rounds[-1].blame or self.rounds[-1].error)

    def _was_unheard(self, member: Member) -> bool:
        """Its `main` may keep our options from the framework, or not start that at all."""
        if not member.launch.framework.signature or self._is_the_machines_fault() or not self.has_failed:
            return False
        histories, mark = self.rounds[-1].histories.values(), member.launch.framework.help_mark
        if any(rank.tests_started for history in histories for rank in history.ranks):
            return False
        gave_help = mark and any(mark in plain_text(self._kit.folder / log) for log in self._result.logs)
        return not gave_help and self._result.failures[0].cause != "hang"

    def _selects_nothing(self) -> bool:
        verdict = self.rounds[-1].verdict
        return verdict.cause == "nothing-ran" and not verdict.cases

    async def _try(self, member: Member, is_retry: bool = False) -> None:
        kit = self._kit.for_member(member)
        before, this = kit.attempts, Round(kit, self._seed)
        self.rounds.append(this)
        try:
            await this.run()
        finally:
            if this.histories:
                # Its attempts get their numbers in the launch only now, as other tests may have run beside it.
                result = parts.placed(self._judge(kit, this), member.folder, shift=self._kit.attempts - before)
                self._keep(result, is_retry)

    def _keep(self, result: LaunchResult, is_retry: bool) -> None:
        for attempt in result.attempts or ():
            self._kit.attempts += 1
            purpose = "retry" if is_retry and attempt.purpose == "first" else attempt.purpose
            self.attempts[self._kit.attempts] = replace(attempt, purpose=purpose, test=self.test.name, gpus=result.gpus)
        self._result = parts.after_retry(self._result, result, self._kit.launch.fail_flaky) if is_retry else result

    def _judge(self, kit: LaunchContext, this: Round) -> LaunchResult:
        number, history = next(iter(this.histories.items()))
        self.seen.update(sign for each in this.histories.values() for sign, lines in each.seen.items() if lines)
        by_rank = {log["rank"]: log for log in history.logs.values()}
        logs = sorted(by_rank.items(), key=lambda each: (each[0] is None, each[0]))
        wanted = logs if self.test.has_expressions else ()
        outputs = {rank: plain_text(kit.folder / attempt_folder(number) / log["file"]) for rank, log in wanted}
        observed = outcome.Observed(self.test, self._command, history, outputs)
        notes = [*this.notes, *this.verdict.notes]
        if self._command.why_as_is:
            notes.append(f"started as it is, and not followed by rank, because {self._command.why_as_is}")
        if this.wanted_reports:
            notes += write_own_reports(kit.workspace, kit.session, this.result, this.wanted_reports)
        result = replace(this.verdict, reason=None, notes=notes, gpus=this.devices, attempts=this.attempts)
        result = outcome.judged(observed, result)
        failures = [replace(failure, attempt=failure.attempt or number) for failure in result.failures]
        statuses = observed.statuses if kit.launch.has_launcher else {}
        return parts.named(self.test, replace(result, failures=failures), statuses)
