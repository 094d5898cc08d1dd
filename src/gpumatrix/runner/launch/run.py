"""Runs one launch, once or with --repeat several times, and gives its session the result."""

from dataclasses import replace
from typing import NamedTuple

from gpumatrix.cluster.losses import NodeLost
from gpumatrix.errors import listed
from gpumatrix.matrix import Launch
from gpumatrix.progress import Noted
from gpumatrix.runner.launch.context import AttemptCounter, LaunchAgents, LaunchContext
from gpumatrix.runner.launch.ctest import CtestRound
from gpumatrix.runner.launch.junit_files import write_junit_files
from gpumatrix.runner.launch.own_cov import merge_own_cov
from gpumatrix.runner.launch.rounds import Round
from gpumatrix.runner.launch.sharing import first_shortage
from gpumatrix.runner.launch.splits import SplitRound
from gpumatrix.runner.session import SessionRun
from gpumatrix.store.paths import remove
from gpumatrix.verdict.repeats import Repeats
from gpumatrix.workspace.folders import Workspace


class _SecondRun(NamedTuple):
    launch: Launch
    why: str


class LaunchRun:
    def __init__(self, workspace: Workspace, agents: LaunchAgents, session: SessionRun, launch: Launch) -> None:
        self._workspace, self._agents, self._session, self._launch = workspace, agents, session, launch
        self._run = workspace.context
        if self._run.options.coverage:  # a process is measured from its start
            self._launch = replace(launch, warm=False)
        self._seeds = self._run.options.seeds(launch.narrowing.seeds)
        self._repeats: Repeats | None = None
        self._new_round = CtestRound if launch.framework.has_own_parts else SplitRound

    async def run(self) -> None:
        """Runs one round after another: a launch may not be fit to run beside itself."""
        context = await LaunchContext.create(self._workspace, self._agents, self._session, self._launch)
        try:
            for seed in self._seeds:
                last = self._new_round(context, seed)
                try:
                    await last.run()
                    for second_run in (_alone, self._with_all_tests):
                        if again := second_run(context, last):
                            context = _starting_over(context, again)
                            last = self._new_round(context, seed, [again.why])
                            await last.run()
                    await merge_own_cov(context, last)
                finally:
                    self._take(context, last)
                if not self._goes_on(context, last):
                    break
        finally:
            if self._repeats:
                self._session.results[self._launch.name] = self._repeats.result()
        self._conclude(context, last)

    def _with_all_tests(self, context: LaunchContext, last: Round) -> _SecondRun | None:
        """The tests of --failed need not be those that print the evidence, or meet `expect` or `must-pass`."""
        if self._repeats or last.machine_blame or last.error or not self._run.options.failed:
            return None
        if not last.result.partial or last.result.cause not in ("transport", "nothing-ran"):
            return None
        why = f"the tests that had failed were not enough ({last.result.failures[0].message}), so all of them ran"
        return _SecondRun(context.launch.with_all_tests(), why)

    def _take(self, context: LaunchContext, last: Round) -> None:
        if not last.has_started and not self._repeats:
            return
        result = last.result
        if not last.machine_blame:
            context.past.keep(result)
        if sharing := context.reserver.sharing:
            sharing.remember(result, self._run.options.filter is None and result.has_all_tests)
        if len(self._seeds) == 1:
            self._session.results[result.name] = result
        elif self._repeats is None:
            self._repeats = Repeats(last.seed, result)
        elif last.machine_blame and self._repeats.has_failed:  # a fault of the machine hides no earlier failure
            last.blame_becomes_error()
        else:
            self._repeats.add(last.seed, result)

    def _goes_on(self, context: LaunchContext, last: Round) -> bool:
        if last.machine_blame or last.error or last.result.status == "cancelled":
            return False
        if last.result.status != "failed" or len(self._seeds) == 1:
            return True
        self._run.emit(Noted(f"{context.label}: failed with seed {last.seed}"))
        ran_nothing = last.result.cause == "nothing-ran" and not last.result.cases
        return not (self._run.options.fail_fast or ran_nothing)

    def _conclude(self, context: LaunchContext, last: Round) -> None:
        if last.machine_blame:
            self._session.lose_to_gpu(self._launch, last.machine_blame)
            return
        if isinstance(last.error, NodeLost):
            self._session.lose_to_cluster(last.error)
        elif last.error:
            self._session.fail(last.error)
        result = self._session.results.get(self._launch.name)
        if result and not (last.error and result.status == "cancelled"):  # failures before the error still count
            paths = {path for run in last.runs if not run.ledger.part.name for path in run.wanted_reports}
            write_junit_files(context, paths, result)
            self._session.finish_launch(result)


def _alone(context: LaunchContext, last: Round) -> _SecondRun | None:
    """Gives the launch its GPUs to itself, if it has run short beside another."""
    sharing = context.reserver.sharing
    if not (sharing and sharing.neighbours and (shortage := first_shortage(last.result))):
        return None
    why = f'it ran again with its GPUs to itself, after "{shortage}" beside {listed(sharing.neighbours)}'
    if flaky := [case.name for case in last.result.cases if case.flaky]:
        why += f"; {listed(flaky)} had passed only on a retry there"
    sharing.start_over_alone()
    return _SecondRun(context.launch, why)


def _starting_over(context: LaunchContext, again: _SecondRun) -> LaunchContext:
    """Forgets the attempts so far."""
    context.run_context.emit(Noted(f"{context.label}: {again.why}"))
    remove(context.folder)
    return replace(context, launch=again.launch, counter=AttemptCounter(), shown=set())
