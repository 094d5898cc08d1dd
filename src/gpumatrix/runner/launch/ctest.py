"""Runs a `ctest` launch: lists CTest's tests, and starts each as a part, when its order and its fixtures allow."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property

from gpumatrix.ctest import selection
from gpumatrix.ctest.commands import command_of
from gpumatrix.ctest.parts import CtestPart, CtestParts
from gpumatrix.ctest.tests import SEPARATOR, CtestTest, owner, read_tests
from gpumatrix.errors import BuildFailed, GpumatrixError, UsageError, plural
from gpumatrix.frameworks import FRAMEWORKS, globs
from gpumatrix.manifest.placeholders import fill
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.gpus import TooFewHealthy
from gpumatrix.runner.launch.junit_files import write_junit_files
from gpumatrix.runner.launch.part import PartRun
from gpumatrix.runner.launch.rounds import Round
from gpumatrix.runtime.base import probe_command
from gpumatrix.store.limits import LARGEST_RESULTS, read_limited
from gpumatrix.store.locks import Lock
from gpumatrix.store.paths import remove
from gpumatrix.supervisor.output.logs import last_lines, plain_text
from gpumatrix.supervisor.probes.ctest_probe import ListingRequest
from gpumatrix.supervisor.protocol import Job
from gpumatrix.verdict.judge import judge_launch
from gpumatrix.verdict.ledger.ledger import Ledger, NotStarted
from gpumatrix.verdict.ledger.part import Part
from gpumatrix.verdict.part_result import PartResult, join_tries, judge_unstarted
from gpumatrix.workspace.jobs import step_like
from gpumatrix.workspace.steps import StepFailed, run_step

_SIGNATURES = {name: each.signature.decode() for name, each in FRAMEWORKS.items() if each.signature}


class NotListed(Exception):
    """CTest could not list its tests."""


class CtestRound(Round):
    def __init__(self, context: LaunchContext, seed: int, notes: Sequence[str] = ()) -> None:
        super().__init__(context, seed, [*notes, *selection.notes_on_arguments(context.launch.args)])
        self._has_several_parts = True
        self._why_no_parts: NotStarted | None = None  # it counts only if there are none
        self._chosen: selection.Chosen = {}
        self._latest: dict[str, CtestTest] = {}  # by name, as CTest last listed them
        self._runs_at_listing = 0
        self._by_test: dict[str, PartRun | PartResult] = {}  # a result where the test was not started
        self._broken: dict[str, str] = {}  # by fixture: the test that has failed to set it up
        self._used_fixtures: set[str] = set()
        self._is_red = False
        self._temporary = context.workspace.tree / "ctest-tmp"

    async def _run_parts(self) -> None:
        try:
            async with self._alone_in_the_tree():
                tests = await self._list_tests()
                await self._run_tests(selection.with_fixtures(tests, self._choose(tests)))
            self._why_no_parts = NotStarted("failed", f"no case passed: {self._why_no_test()}")
        except NotListed as error:
            self._why_no_parts = NotStarted("failed", str(error), log="listing.log")

    def _part_results(self) -> list[PartResult]:
        results = []
        for test, case_filters in self._chosen.items():
            found = self._by_test.get(test.name) or judge_unstarted(self._parts.plain_part(test))
            if isinstance(found, PartResult):
                results.append(found)
            elif not (case_filters and _selects_no_case(found)):
                results.append(self._result_of(found))
        return results or [judge_unstarted(Part(self._launch), self._why_no_parts)]

    def _why_no_test(self) -> str:
        launch = self._launch
        if launch.filter:
            return f"filter {' and '.join(map(repr, launch.filter.splitlines()))} selects no test"
        remedy = "the project must call enable_testing(), and [build] turn its tests on"
        return f"CTest lists no test in that folder; {launch.hint or ('check `args`' if launch.args else remedy)}"

    @asynccontextmanager
    async def _alone_in_the_tree(self) -> AsyncIterator[None]:
        """Keeps other `ctest` launches out: tests are written for one CTest at a time, and write where they like."""
        with Lock(self._context.workspace.tree / "ctest.lock") as lock:
            while not lock.take():
                await asyncio.sleep(0.05)
            self._temporary.mkdir(exist_ok=True)
            try:
                yield
            finally:
                remove(self._temporary)

    async def _list_tests(self) -> list[CtestTest]:
        async with self._context.reserver.reserve() as reservation:
            if not self._job:
                self._started = time.time()
            self._job = self._context.job_for(Part(self._launch), reservation, self.seed)
            self._runs_at_listing = len(self.runs)
            tests = await _ask_ctest(self._context, self._job)
        self._latest = {test.name: test for test in tests}
        return tests

    def _choose(self, tests: Sequence[CtestTest]) -> selection.Chosen:
        launch = self._launch
        chosen = selection.choose(tests, launch.filter and fill(launch.filter, self._context.wrapping.values))
        if launch.narrowing.tests is None:
            return chosen
        owners = {case: owner(case, self._latest) for case in launch.narrowing.tests}
        if gone := [case for case, test in owners.items() if test is None]:
            self._run_all_tests(f"{gone[0]} is not among its tests now, so all of them ran")
            return chosen
        wanted = set(owners.values())
        return {test: cases for test, cases in chosen.items() if test in wanted}

    @cached_property
    def _parts(self) -> CtestParts:
        def read_log(name: str) -> str:
            return plain_text(self._context.folder / name)

        scale = self._context.run_context.options.timeout_scale
        return CtestParts(self._launch, list(self._latest.values()), scale, str(self._temporary), read_log)

    async def _run_tests(self, chosen: selection.Chosen) -> None:
        waiting = selection.in_order(chosen)
        self._chosen |= {test: chosen[test] for test in waiting}
        split, site = self._launch.split, self._context.run_context.launch_machine.host
        most = split if isinstance(split, int) else site.cores * (len(site.nodes) or 1)
        running: dict[asyncio.Task[None], CtestTest] = {}
        async with asyncio.TaskGroup() as tasks:
            while waiting:
                if len(running) < most and (test := selection.next_to_start(waiting, running.values())):
                    waiting.remove(test)
                    running[tasks.create_task(self._run_test(test))] = test
                else:
                    ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running = {task: test for task, test in running.items() if task not in ended}

    async def _run_test(self, chosen: CtestTest) -> None:
        why_not = self._why_passed_over(chosen)
        test = chosen if why_not else await self._as_it_is_now(chosen)
        if test.obstacle and not why_not:
            why_not = NotStarted("failed", test.obstacle, test.file, test.line)
        if why_not:
            self._by_test[test.name] = result = judge_unstarted(self._parts.plain_part(test), why_not)
        else:
            self._used_fixtures |= test.sets_up | test.requires
            try:
                result = await self._start(test, self._chosen[chosen])
            except TooFewHealthy as error:
                self.machine_blame = self.machine_blame or str(error)
                return
            except GpumatrixError as error:
                self.error = self.error or error
                return
        if result.failures or result.was_waived:
            self._broken |= dict.fromkeys(test.sets_up, test.name)
        for failure in result.failures:
            self._is_red = True
            self._context.show(failure)

    async def _start(self, test: CtestTest, case_filters: Sequence[str]) -> PartResult:
        part = self._parts.part(test, case_filters)
        run = await self._run_alone(part)
        if not (run.machine_blame or run.error) and len(run.tries) == 1 and run.ledger.first.ignored_framework:
            note = f"its program holds {part.launch.kind}, but told of no test, so it ran again as a plain program"
            run = await self._run_alone(self._parts.plain_part(test), note)
        elif case_filters and _selects_no_case(run):
            return PartResult(run.ledger, [run.ledger], [])
        return run.result

    async def _run_alone(self, part: CtestPart, *notes: str) -> PartRun:
        ledger = Ledger(part)
        ledger.notes += notes
        if part.command.why_as_is:
            ledger.notes.append(f"started as it is, and not followed by rank, because {part.command.why_as_is}")
        reserver = self._context.reserver_for(part)
        async with reserver.reserve() as reservation:
            ledger.notes += reserver.notes
            self._by_test[part.test.name] = run = PartRun(self._context, ledger, reservation, self.seed)
            await self._run_part(run)
        if paths := run.wanted_reports:  # at once, since a later test may read them
            write_junit_files(self._context, paths, judge_launch(part.launch, [join_tries(*run.tries)]))
        return run

    def _has_a_failed_test(self) -> bool:
        sound = (each for each in self._by_test.values() if isinstance(each, PartRun) and not each.machine_blame)
        return any(run.has_ended and run.result.failures for run in sound)

    def _why_passed_over(self, test: CtestTest) -> NotStarted | None:
        if test.is_disabled:
            return NotStarted("skipped", "it is DISABLED")
        for glob, reason in self._launch.skipped_tests.items():
            if globs.matches_case(glob, test.name):
                return NotStarted("skipped", f"waived: {reason}", is_noted=True)
        if culprit := next((self._broken[each] for each in sorted(test.requires) if each in self._broken), None):
            self._broken |= dict.fromkeys(test.sets_up, culprit)
            return NotStarted("unfinished", f"not run, because its set-up {culprit} failed")
        cleans_up = bool(test.cleans_up & self._used_fixtures)
        if self._context.agent.lost or ((self.machine_blame or self.error) and not cleans_up):
            return NotStarted("unfinished", "not run, because of a fault of the machine", is_interruption=True)
        if self._is_red and self._context.run_context.options.fail_fast and not cleans_up:
            return NotStarted("unfinished", "not run, because of --fail-fast")
        return None

    async def _as_it_is_now(self, test: CtestTest) -> CtestTest:
        """Lists the tests again if an earlier one may have made this one's program, or a file that it requires."""
        test = self._latest.get(test.name, test)
        if (test.obstacle or not command_of(test).path) and len(self.runs) > self._runs_at_listing:
            with suppress(NotListed, GpumatrixError):  # the test then fails for what it lacks
                await self._list_tests()
        return self._latest.get(test.name, test)

    @asynccontextmanager
    async def one_test(self, case: str | None) -> AsyncIterator[tuple[Part, str | None]]:
        """Gets one test ready for a debugger, between its set-up and its clean-up.

        The test is that of a report's case, or else the only one that the filter selects. This yields its part, and
        the name that the case has in it.
        """
        label = self._context.label
        async with self._alone_in_the_tree():
            try:
                tests = await self._list_tests()
            except NotListed as error:
                raise BuildFailed(f"{label}: {error}") from None
            chosen = self._choose(tests)
            test = (case and owner(case, self._latest)) or _the_only(label, list(chosen))
            ordered = selection.in_order(selection.with_fixtures(tests, {test: ()}))
            position = ordered.index(test)
            try:
                await self._run_tests(dict.fromkeys(ordered[:position], ()))
                now = await self._as_it_is_now(test)
                if now.obstacle:
                    raise BuildFailed(f"{label}: {test.name} cannot start: {now.obstacle}")
                inner = (case or "").removeprefix(test.name).removeprefix(SEPARATOR)
                yield self._parts.part(now, chosen.get(test, ())), inner or None
            finally:
                await self._run_tests(dict.fromkeys(ordered[position + 1 :], ()))


def _selects_no_case(run: PartRun) -> bool:
    """Says whether a filter for cases has matched none in this test, which is then no part of the launch."""
    outcomes = run.result.tries[0].outcomes.values()
    failures = [failure for outcome in outcomes for failure in outcome.failures]
    return bool(failures) and failures[0].cause == "nothing-ran" and not any(outcome.cases for outcome in outcomes)


def _the_only(label: str, tests: list[CtestTest]) -> CtestTest:
    if len(tests) == 1:
        return tests[0]
    lines = "".join(f"\n  {test.name}" for test in tests[:20])
    raise UsageError(f"{label} has {plural(len(tests), 'test')}; choose one with --filter '^NAME$'{lines}")


async def _ask_ctest(context: LaunchContext, job: Job) -> list[CtestTest]:
    """Lists the tests with the variables of the launch's job, since CTest may start a program to discover them."""
    answer, log = context.folder / ".tests.json", context.folder / "listing.log"
    _, _, folder, *_ = command = job["argv"]
    question = ListingRequest(
        command=command, folder=folder, launcher=job["mpi"]["mpirun"], signatures=_SIGNATURES, answer=str(answer)
    )
    probe = probe_command("python3", context.run_context.runtime.library, module="ctest_probe")
    step = step_like(job, [*probe, json.dumps(question)], log)
    step["cwd"], step["locks"] = "/", job["locks"]
    try:
        with context.run_context.activity(context.label, announce=False) as activity:
            activity.show("listing its tests")
            await run_step(context.agent, step, "ctest")
    except StepFailed as error:
        said = "\n".join(last_lines(error.output, 8)) or error.step.summary
        raise NotListed(f"CTest could not list its tests; check `ctest`, `args` and [build]:\n{said}") from None
    log.unlink()
    tests = read_tests(json.loads(read_limited(answer, LARGEST_RESULTS, "divide the tests among several launches")))
    answer.unlink()
    return tests
