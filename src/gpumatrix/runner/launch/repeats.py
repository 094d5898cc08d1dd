"""Runs one launch, once or with --repeat several times, and gives its session the result."""

from dataclasses import replace

from gpumatrix.matrix import Launch
from gpumatrix.results import LaunchResult
from gpumatrix.results.progress import Noted
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.ctest.round import CtestRound
from gpumatrix.runner.launch.own_reports import write_own_reports
from gpumatrix.runner.launch.rounds import BaseRound, Round
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.agent import Runner
from gpumatrix.verdict.repeats import Repeats
from gpumatrix.workspace.folders import Workspace


class LaunchRun:
    def __init__(self, workspace: Workspace, agent: Runner, session: SessionRun, launch: Launch) -> None:
        self.workspace, self.context, self.agent, self.session = workspace, workspace.context, agent, session
        self.plan, self.launch = session.plan, launch
        self._kit = LaunchContext(workspace, agent, session, launch)
        self._seeds = self.context.options.seeds(launch.seeds)
        self._repeats: Repeats | None = None
        self._round: type[BaseRound] = CtestRound if launch.framework.has_members else Round

    async def run(self) -> None:
        """Repeats follow each other: a launch may not be fit to run beside itself."""
        await self._kit.find_tools()
        try:
            for seed in self._seeds:
                last = self._round(self._kit, seed)
                try:
                    await last.run()
                    if self._needs_other_tests(last):
                        last = self._whole_instead(last)
                        await last.run()
                finally:
                    self._take(last)
                if not self._goes_on(last):
                    break
        finally:
            if self._repeats:
                self.session.results[self.launch.name] = self._repeats.result()
        if last.blame:
            self.session.lose_to_gpu(self.launch, last.blame)
        else:
            self._conclude(last)

    def _needs_other_tests(self, last: BaseRound) -> bool:
        """The tests of --failed need not be those that print the evidence, or meet `expect` or `must-pass`."""
        if self._repeats or last.blame or last.error or not self.context.options.failed:
            return False
        return bool(last.result.partial) and last.result.cause in ("transport", "nothing-ran")

    def _whole_instead(self, partial: BaseRound) -> BaseRound:
        note = f"the tests that had failed were not enough ({partial.result.failures[0].message}), so all of them ran"
        self.context.emit(Noted(f"{self._kit.label}: {note}"))
        self._kit.start_over(replace(self._kit.launch, tests=None, met_before=()))
        return self._round(self._kit, partial.seed, [note])

    def _take(self, last: BaseRound) -> None:
        if not last.has_started and not self._repeats:
            return
        result = self._kit.memory.with_history(last.result)
        if not last.blame:
            self._kit.memory.keep(result)
        if len(self._seeds) == 1:
            self.session.results[result.name] = result
        elif self._repeats is None:
            self._repeats = Repeats(last.seed, result)
        elif last.blame and self._repeats.has_failed:  # a fault of the machine hides no earlier failure
            last.blame_becomes_error()
        else:
            self._repeats.add(last.seed, result)

    def _goes_on(self, last: BaseRound) -> bool:
        if last.blame or last.error or last.result.status == "cancelled":
            return False
        if last.result.status != "failed" or len(self._seeds) == 1:
            return True
        self.context.emit(Noted(f"{self._kit.label}: failed with seed {last.seed}"))
        ran_nothing = last.result.cause == "nothing-ran" and not last.result.cases
        return not (self.context.options.fail_fast or ran_nothing)

    def _conclude(self, last: BaseRound) -> None:
        """Failures that came before a fault of the machine still count."""
        if last.error:
            self.session.fail(last.error)
        result: LaunchResult | None = self.session.results.get(self.launch.name)
        if result is None:
            return
        if last.error and result.status == "cancelled":
            self.session.results[result.name] = replace(result, cases=[] if last.machine_fault else result.cases)
            return
        result.notes += write_own_reports(self.workspace, self.session, result, last.wanted_reports)
        self.session.finish_launch(result)
