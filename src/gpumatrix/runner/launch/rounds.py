"""Runs a launch's tests once, with one seed: on one set of ranks, or dealt out to several that run side by side."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from gpumatrix.errors import GpumatrixError, Unavailable, plural
from gpumatrix.plan.dealing import Deck
from gpumatrix.results import AttemptResult, LaunchResult
from gpumatrix.runner.launch.attempts import Attempts
from gpumatrix.runner.launch.claims import Reservation, TooFewHealthy
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.finish import Circumstances
from gpumatrix.runner.launch.gpu_use import blame_on_environment, blame_on_gpus, gpu_notes
from gpumatrix.runner.launch.wrappers import tool_notes
from gpumatrix.runtime.agent import in_thread
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict import AttemptState, Ledger, judge_launch


class BaseRound(ABC):
    def __init__(self, kit: LaunchContext, seed: int, notes: Sequence[str] = ()) -> None:
        self._kit, self._launch, self.seed = kit, kit.launch, seed
        self.blame: str | None = None  # why it is the machine's fault that there is no verdict
        self.error: GpumatrixError | None = None
        self._started: float | None = None  # Unix time
        self._notes = list(notes)

    @abstractmethod
    async def run(self) -> None: ...

    @property
    @abstractmethod
    def has_started(self) -> bool: ...

    @property
    @abstractmethod
    def machine_fault(self) -> str | None: ...

    @cached_property
    @abstractmethod
    def result(self) -> LaunchResult:
        """Once it has ended, however it did."""

    @property
    def wanted_reports(self) -> list[str]:
        return []

    def blame_becomes_error(self) -> None:
        self.error, self.blame = Unavailable(self.blame), None

    def _run_whole(self, note: str) -> None:
        self._notes.append(note)
        self._launch = replace(self._launch, tests=None, met_before=())

    def _described(
        self, result: LaunchResult, job: Job, devices: list[str], notes: list[str], attempts: list[AttemptResult]
    ) -> LaunchResult:
        kit = self._kit
        result = replace(
            result,
            partial=self._launch.tests is not None or None,
            gpu_pool=kit.context.packer.pool(kit.claims.demand()) or None,
        )
        session, started = kit.session.record.session, self._started or 0
        return Circumstances(kit.workspace, session, job, started, devices, notes, self.seed).describe(result, attempts)


class Round(BaseRound):
    def __init__(self, kit: LaunchContext, seed: int, notes: Sequence[str] = ()) -> None:
        super().__init__(kit, seed, notes)
        self._sets: list[Attempts] = []
        self._verdicts: dict[Attempts, LaunchResult] = {}  # of each set that has ended, by itself
        self._blamed: list[Attempts] = []  # the sets that the machine has failed
        self._listed: list[str] = []  # all that the launch selects, where it was asked
        self._listing_seconds = 0.0
        self._deck: Deck | None = None
        self._waiting: set[asyncio.Task[None]] = set()  # for GPUs
        self._in_use: set[str] = set()

    @property
    def has_started(self) -> bool:
        return bool(self._sets)

    @property
    def machine_fault(self) -> str | None:
        return next((each.ledger.machine_fault for each in self._sets if each.ledger.machine_fault), None)

    @property
    def wanted_reports(self) -> list[str]:
        return list(dict.fromkeys(path for each in self._sets for path in each.wanted_reports))

    async def run(self) -> None:
        sets = self._kit.claims.most_sets()
        try:
            async with self._kit.claims.hold() as holding:
                self._started = time.time()
                tests = await self._choose_tests(holding) if sets > 1 or self._launch.tests else []
                if sets == 1 or len(tests) < 2:
                    await self._run_set(holding, tests if self._launch.tests else [])
                    return
            await self._deal(tests, min(sets, len(tests)))
        except TooFewHealthy as error:
            self.blame = str(error)
        except GpumatrixError as error:
            self.error = error

    async def _choose_tests(self, holding: Reservation) -> list[str]:
        """Empty: the launch is to run whole, as only that shows why it cannot list its tests."""
        lister = Attempts(self._kit, self._kit.job(holding, self.seed), holding.devices, Ledger(self._launch))
        with self._kit.context.activity(self._kit.label, announce=False) as activity:
            self._listed = await lister.list_tests(activity)
        self._listing_seconds = time.time() - (self._started or 0)
        if not self._listed:
            self._run_whole("it gave no list of its tests, so all of them ran, on one set of ranks")
        if self._launch.tests is None:
            return self._listed
        wanted, context = set(self._launch.tests), self._kit.context
        chosen = [test for test in self._listed if test in wanted]
        if len(chosen) == len(wanted) or (chosen and context.options.filter is not None):
            return chosen
        gone = min(wanted.difference(chosen))
        self._run_whole(f"{gone} is not among its tests now, so all of them ran")
        return self._listed

    async def _deal(self, tests: list[str], sets: int) -> None:
        """Each set waits for GPUs like a launch of its own."""
        memory = self._kit.memory
        self._deck = Deck(tests, memory.test_times, memory.seconds or self._launch.timeout, sets)
        async with asyncio.TaskGroup() as tasks:
            self._waiting = {tasks.create_task(self._draw_and_run(self._deck, sets)) for _ in range(sets)}
        if self.blame and self._has_a_failed_test():  # a fault of one GPU hides no failure on the others
            self.blame_becomes_error()

    async def _draw_and_run(self, deck: Deck, sets: int) -> None:
        claims = self._kit.claims
        try:
            async with claims.hold(sets) as holding:
                self._waiting.discard(asyncio.current_task())
                self._in_use.update(holding.devices)
                waits = self._kit.context.packer.waits(claims.demand(), self._in_use)
                tests = deck.draw([0] * sets if waits is None else waits)
                if not deck.left:
                    self._call_off_waiting()
                await self._run_set(holding, tests, sets)
                self._in_use.difference_update(holding.devices)
        except TooFewHealthy as error:
            self.blame = self.blame or str(error)
        if self.blame or self.error or (self._kit.context.options.fail_fast and self._has_a_failed_test()):
            self._call_off_waiting()

    def _has_a_failed_test(self) -> bool:
        sound = (verdict for attempts, verdict in self._verdicts.items() if attempts not in self._blamed)
        return any(verdict.status == "failed" and verdict.test for verdict in sound)

    def _call_off_waiting(self) -> None:
        for task in self._waiting - {asyncio.current_task()}:
            task.cancel()

    async def _run_set(self, holding: Reservation, tests: Sequence[str], sets: int = 1) -> None:
        kit, launch = self._kit, self._launch
        job, ledger = kit.job(holding, self.seed), Ledger(launch, tests, self._listing_seconds)
        attempts = Attempts(kit, job, holding.devices, ledger, self._listed, self._sets)
        self._sets.append(attempts)
        self._notes += [*gpu_notes(launch, holding.gpus, job), *tool_notes(launch, kit.context.options, job)]
        label = f"{kit.label}, part {len(self._sets)}" if sets > 1 else kit.label
        try:
            with kit.context.activity(label, announce=False) as activity:
                await attempts.make_all(activity)
        except GpumatrixError as lost:
            self.error = self.error or lost
        if ledger.machine_fault:
            self.error = Unavailable(f"{kit.label}: {ledger.machine_fault}")
        self._verdicts[attempts] = verdict = judge_launch(ledger)
        if verdict.failures and (blame := await self._blame(verdict, holding, attempts)):
            self.blame = blame
            self._blamed.append(attempts)

    async def _blame(self, result: LaunchResult, holding: Reservation, attempts: Attempts) -> str | None:
        """Why the failure is the machine's, if it is."""
        tree, agent = self._kit.workspace.tree, self._kit.agent
        if not (tree / "busy").exists():
            return f"the cache was deleted during the run ({tree}); run again"
        if not holding.gpus or agent.lost:
            return None
        on_gpus = await in_thread(lambda: blame_on_gpus(result, holding.gpus, self._kit.context.health))
        return on_gpus or await blame_on_environment(result, agent, attempts.job)

    @cached_property
    def result(self) -> LaunchResult:
        if not self._sets:
            return LaunchResult(self._launch.name, self._launch.ranks, "cancelled", kind=self._launch.kind)
        return self._described(self.verdict, self._sets[0].job, self.devices, self.notes, self.attempts)

    @cached_property
    def verdict(self) -> LaunchResult:
        """Only what its events tell."""
        if self._deck:
            return self._verdict_of_all(self._deck, self._started or 0)
        return self._verdicts.get(self._sets[0]) or judge_launch(self._sets[0].ledger)

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(device for each in self._sets for device in each.devices))

    @property
    def notes(self) -> list[str]:
        split = [f"split over {plural(len(self._sets), 'set')} of ranks"] if len(self._sets) > 1 else []
        return list(dict.fromkeys([*self._kit.claims.notes, *self._notes, *split]))

    @property
    def histories(self) -> dict[int, AttemptState]:
        """Of the attempts that ran tests, by number."""
        return {number: account.history for each in self._sets for number, account in each.ledger.accounts.items()}

    def _verdict_of_all(self, deck: Deck, started: float) -> LaunchResult:
        void = [] if self.blame else self._blamed  # otherwise the whole launch is, and its failures explain why
        ledgers = [each.ledger for each in self._sets if each not in void]
        if unjudged := [*deck.left, *(test for each in void for test in each.ledger.tests)]:
            ledgers.append(Ledger(self._launch, unjudged))
            ledgers[-1].interrupt()
        result = judge_launch(*ledgers)
        order = {test: number for number, test in enumerate(self._listed)}
        cases = sorted(result.cases, key=lambda case: order.get(case.name, len(order)))
        return replace(result, cases=cases, seconds=round(time.time() - started, 3))

    @property
    def attempts(self) -> list[AttemptResult]:
        by_number = {}
        for part, attempts in enumerate(self._sets, 1):
            for number, attempt in attempts.results.items():
                by_number[number] = replace(attempt, part=part, gpus=attempts.devices) if self._deck else attempt
        return [by_number[number] for number in sorted(by_number)]
