"""Runs a launch of one program: on one set of ranks, or with its tests dealt out to several that run side by side."""

import asyncio
import time
from collections.abc import Sequence

from gpumatrix.errors import plural
from gpumatrix.plan.shards import WorkQueue
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.gpus import Reservation, TooFewHealthy
from gpumatrix.runner.launch.part import PartRun
from gpumatrix.runner.launch.rounds import Round
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.ledger.part import Part
from gpumatrix.verdict.part_result import PartResult, judge_unstarted


class SplitRound(Round):
    def __init__(self, context: LaunchContext, seed: int, notes: Sequence[str] = ()) -> None:
        super().__init__(context, seed, notes)
        self._listing_seconds = 0.0
        self._queue: WorkQueue | None = None
        self._waiting: set[asyncio.Task[None]] = set()  # for GPUs
        self._in_use: set[str] = set()

    async def _run_parts(self) -> None:
        most = self._context.reserver.most_parts()
        async with self._context.reserver.reserve() as reservation:
            self._started = time.time()
            tests = await self._choose_tests(reservation) if most > 1 or self._launch.narrowing.tests else []
            if most == 1 or len(tests) < 2:
                await self._run_part(self._new_run(tests if self._launch.narrowing.tests else [], reservation))
                return
        await self._deal(tests, min(most, len(tests)))

    def _new_run(self, tests: Sequence[str], reservation: Reservation) -> PartRun:
        ledger = Ledger(Part(self._launch, tests), self._listing_seconds)
        return PartRun(self._context, ledger, reservation, self.seed, self._listed, self.runs)

    async def _choose_tests(self, reservation: Reservation) -> list[str]:
        """Returns the tests to run. Without a list it returns none: only a whole run shows why there is no list."""
        self._listed = await self._new_run((), reservation).list_tests()
        self._listing_seconds = time.time() - self._started
        if not self._listed:
            self._run_all_tests("it gave no list of its tests, so all of them ran, on one set of ranks")
        if self._launch.narrowing.tests is None:
            return self._listed
        wanted = set(self._launch.narrowing.tests)
        chosen = [test for test in self._listed if test in wanted]
        if len(chosen) == len(wanted) or (chosen and self._context.run_context.options.filter is not None):
            return chosen
        self._run_all_tests(f"{min(wanted.difference(chosen))} is not among its tests now, so all of them ran")
        return self._listed

    async def _deal(self, tests: list[str], parts: int) -> None:
        """Starts so many parts. Each waits for GPUs like a launch of its own, and takes its tests when it has them."""
        past, self._has_several_parts = self._context.past, True
        self._queue = WorkQueue(tests, past.test_times, past.seconds or self._launch.timeout, parts)
        try:
            async with asyncio.TaskGroup() as tasks:
                self._waiting = {tasks.create_task(self._take_and_run(self._queue, parts)) for _ in range(parts)}
        finally:
            if len(self.runs) > 1:
                self._notes.append(f"split over {plural(len(self.runs), 'set')} of ranks")

    async def _take_and_run(self, queue: WorkQueue, parts: int) -> None:
        reserver, run = self._context.reserver, self._context.run_context
        try:
            async with reserver.reserve(parts) as reservation:
                self._waiting.discard(asyncio.current_task())
                self._in_use.update(reservation.devices)
                waits = run.launch_machine.scheduler.waits(reserver.request(), self._in_use)
                tests = queue.take([0] * parts if waits is None else waits)
                if not queue.left:
                    self._call_off_waiting()
                await self._run_part(self._new_run(tests, reservation), number=len(self.runs) + 1)
                self._in_use.difference_update(reservation.devices)
        except TooFewHealthy as error:
            self.machine_blame = self.machine_blame or str(error)
        if self.machine_blame or self.error or (run.options.fail_fast and self._has_a_failed_test()):
            self._call_off_waiting()

    def _call_off_waiting(self) -> None:
        for task in self._waiting - {asyncio.current_task()}:
            task.cancel()

    def _part_results(self) -> list[PartResult]:
        results = [self._result_of(run) for run in self.runs] if self._queue else [self.runs[0].result]
        if self._queue and self._queue.left:
            results.append(judge_unstarted(Part(self._launch, list(self._queue.left))))
        return results
