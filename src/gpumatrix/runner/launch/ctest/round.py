"""Runs the tests of a `ctest` launch once, with one seed."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property

from gpumatrix.ctest import arguments, choosing, names, order, parts, total
from gpumatrix.ctest.commands import command_of
from gpumatrix.ctest.members import Members
from gpumatrix.ctest.tests import Test
from gpumatrix.errors import GpumatrixError
from gpumatrix.frameworks import globs
from gpumatrix.manifest.placeholders import fill
from gpumatrix.results import Failure, LaunchResult
from gpumatrix.runner.launch.claims import TooFewHealthy
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.ctest.listing import NotListed, list_tests
from gpumatrix.runner.launch.ctest.turn import Turn
from gpumatrix.runner.launch.rounds import BaseRound
from gpumatrix.store.locks import Lock
from gpumatrix.store.paths import remove
from gpumatrix.supervisor.protocol import Job


class CtestRound(BaseRound):
    def __init__(self, kit: LaunchContext, seed: int, notes: Sequence[str] = ()) -> None:
        super().__init__(kit, seed, [*notes, *arguments.notes_on(kit.launch.args)])
        self._job: Job | None = None
        self._not_listed: str | None = None
        self._chosen: choosing.Chosen = {}
        self._latest: dict[str, Test] = {}  # by name, as CTest last listed them
        self._turns_at_listing = 0
        self._turns: dict[str, Turn] = {}
        self._not_started: dict[str, LaunchResult] = {}
        self._broken: dict[str, str] = {}  # the test that has failed to set it up, by fixture
        self._is_red = self._is_finished = False
        self._temporary = kit.workspace.tree / "ctest-tmp"

    @property
    def has_started(self) -> bool:
        return self._job is not None

    @property
    def machine_fault(self) -> str | None:
        faults = (each.machine_fault for turn in self._turns.values() for each in turn.rounds)
        return next(filter(None, faults), None)

    async def run(self) -> None:
        try:
            async with self.alone_in_the_tree():
                tests = await self.list_tests()
                await self.run_tests(choosing.with_fixtures(tests, self.choose(tests)))
            self._is_finished = True
        except NotListed as error:
            self._not_listed = str(error)
        except TooFewHealthy as error:
            self.blame = str(error)
        except GpumatrixError as error:
            self.error = error
        if self.blame and any(turn.has_failed and not turn.rounds[-1].blame for turn in self._turns.values()):
            self.blame_becomes_error()  # a fault of one GPU hides no earlier failure

    @asynccontextmanager
    async def alone_in_the_tree(self) -> AsyncIterator[None]:
        """Tests are written for one CTest at a time, and write their files where they like."""
        with Lock(self._kit.workspace.tree / "ctest.lock") as lock:
            while not lock.take():
                await asyncio.sleep(0.05)
            self._temporary.mkdir(exist_ok=True)
            try:
                yield
            finally:
                remove(self._temporary)

    async def list_tests(self) -> list[Test]:
        async with self._kit.claims.hold() as holding:
            self._started = self._started or time.time()
            self._job = self._kit.job(holding, self.seed)
            self._turns_at_listing = len(self._turns)
            tests = await list_tests(self._kit, self._job)
        self._latest = {test.name: test for test in tests}
        return tests

    def choose(self, tests: Sequence[Test]) -> choosing.Chosen:
        launch = self._launch
        chosen = choosing.choose(tests, launch.filter and fill(launch.filter, self._kit.wrapping.values))
        if launch.tests is None:
            return chosen
        owners = {case: names.owner(case, self._latest) for case in launch.tests}
        if gone := [case for case, test in owners.items() if test is None]:
            self._run_whole(f"{gone[0]} is not among its tests now, so all of them ran")
            return chosen
        wanted = set(owners.values())
        return {test: cases for test, cases in chosen.items() if test in wanted}

    @cached_property
    def members(self) -> Members:
        scale = self._kit.context.options.timeout_scale
        return Members(self._launch, list(self._latest.values()), scale, str(self._temporary))

    async def run_tests(self, chosen: choosing.Chosen) -> None:
        waiting = order.in_order(chosen)
        self._chosen |= {test: chosen[test] for test in waiting}
        split, site = self._launch.split, self._kit.context.site
        most = split if isinstance(split, int) else site.cores * (len(site.nodes) or 1)
        running: dict[asyncio.Task[None], Test] = {}
        async with asyncio.TaskGroup() as tasks:
            while waiting:
                if len(running) < most and (test := order.next_to_start(waiting, running.values())):
                    waiting.remove(test)
                    running[tasks.create_task(self._give_turn(test))] = test
                else:
                    ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running = {task: test for task, test in running.items() if task not in ended}

    async def _give_turn(self, chosen: Test) -> None:
        if passed_over := self._passed_over(chosen):
            self._not_started[chosen.name] = passed_over
            return
        test = await self.as_it_is_now(chosen)
        if test.obstacle:
            self._not_started[test.name] = self._with_waiver(parts.not_started(test, "failed", test.obstacle))
            self._note_failure(test, self._not_started[test.name])
            return
        self._turns[test.name] = turn = Turn(self._kit, self.seed, self.members, test, self._chosen[chosen])
        await turn.take()
        self.blame, self.error = self.blame or turn.rounds[-1].blame, self.error or turn.rounds[-1].error
        if turn.has_failed:
            self._note_failure(test, turn.result)

    def _with_waiver(self, result: LaunchResult) -> LaunchResult:
        waiver = self._launch.expects_to_fail(result.name)
        return parts.expected_to_fail(result, waiver) if waiver else result

    def _note_failure(self, test: Test, result: LaunchResult) -> None:
        """The result has no failure where a waiver expects it."""
        for failure in result.failures:
            self._is_red = True
            self._kit.show(failure)
        self._broken |= dict.fromkeys(test.sets_up, test.name)

    def _passed_over(self, test: Test) -> LaunchResult | None:
        if test.is_disabled:
            return parts.not_started(test, "skipped", "it is DISABLED")
        for glob, reason in self._launch.skipped_tests.items():
            if globs.matches_case(glob, test.name):
                return replace(parts.not_started(test, "skipped", f"waived: {reason}"), notes=[f"waived: {reason}"])
        if culprit := next((self._broken[each] for each in sorted(test.requires) if each in self._broken), None):
            self._broken |= dict.fromkeys(test.sets_up, culprit)
            return parts.not_started(test, "cancelled", f"not run, because its set-up {culprit} failed")
        if self._kit.agent.lost or ((self.blame or self.error) and not self._cleans_up(test)):
            return parts.not_started(test, "cancelled", "not run, because of a fault of the machine")
        if self._is_red and self._kit.context.options.fail_fast and not self._cleans_up(test):
            return parts.not_started(test, "cancelled", "not run, because of --fail-fast")
        return None

    def _cleans_up(self, test: Test) -> bool:
        """After a test that has run."""
        return any(test.cleans_up & (turn.test.sets_up | turn.test.requires) for turn in self._turns.values())

    async def as_it_is_now(self, test: Test) -> Test:
        """An earlier test may have built its program, or made a file that it requires."""
        test = self._latest.get(test.name, test)
        if (test.obstacle or not command_of(test).path) and len(self._turns) > self._turns_at_listing:
            try:
                await self.list_tests()
            except (NotListed, GpumatrixError):  # the test then fails for what it lacks
                return test
        return self._latest.get(test.name, test)

    def results(self) -> Iterable[LaunchResult]:
        for test in self._chosen:
            if test.name in self._turns:
                yield self._turns[test.name].result
            else:
                unreached = parts.not_started(test, "cancelled", "the launch was interrupted")
                yield self._not_started.get(test.name, unreached)

    @cached_property
    def result(self) -> LaunchResult:
        launch = self._launch
        bare = LaunchResult(launch.name, launch.ranks, "cancelled", kind=launch.kind)
        if self._job is None or self._started is None:
            return bare
        turns = self._turns.values()
        if self._not_listed:
            result = total.judged(launch, bare, [Failure("nothing-ran", self._not_listed, log="listing.log")])
        else:
            is_cut_short = not self._is_finished or bool(self.blame or self.error)
            result = total.total(
                launch, list(self.results()), {sign for each in turns for sign in each.seen}, is_cut_short
            )
        attempts = [attempt for _, attempt in sorted(each for turn in turns for each in turn.attempts.items())]
        devices = list(dict.fromkeys(device for attempt in attempts for device in attempt.gpus or ()))
        seconds = round(time.time() - self._started, 3)
        result = replace(result, seconds=seconds, reason=result.reason or self.machine_fault)
        return self._described(result, self._job, devices, self._notes, attempts)
