"""Starts a launch's ranks as often as `next_attempt` asks, and follows their events."""

import asyncio
import json
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from posixpath import join

from gpumatrix.errors import GpumatrixError, Unavailable, plural
from gpumatrix.plan.attempts import FOR_RESULTS, Attempt, next_attempt
from gpumatrix.results import AttemptResult, Failure, attempt_folder
from gpumatrix.results.progress import Noted, OutputSeen
from gpumatrix.runner.launch.context import MOST_SHOWN, LaunchContext
from gpumatrix.runner.launch.finish import on_its_node
from gpumatrix.runtime.agent import Controls
from gpumatrix.store.paths import remove
from gpumatrix.supervisor import events
from gpumatrix.supervisor.protocol import Job, Part, SanitizerSpec, nodes_of
from gpumatrix.supervisor.sanitizers import SANITIZERS
from gpumatrix.verdict import AttemptState, Ledger
from gpumatrix.verdict.attempt.listing import sound_list
from gpumatrix.verdict.attempt.state import StopRule
from gpumatrix.verdict.blame import stacks
from gpumatrix.verdict.blame.tool_findings import finding_of, is_a_sanitizers
from gpumatrix.workspace.context import Activity, Context
from gpumatrix.workspace.steps import supervisor_error

TICK = 0.1  # seconds between two looks at an attempt
_WHICH = {"resume": " that were left", "retry": " that are retried"}


class Attempts:
    """Of one set of ranks, on its devices."""

    def __init__(
        self,
        kit: LaunchContext,
        job: Job,
        devices: list[str],
        ledger: Ledger,
        listed: Sequence[str] = (),
        sets: Sequence["Attempts"] = (),
    ) -> None:
        """Where the ledger has only some of the launch's tests, `listed` has them all. `sets` may run the others."""
        self._kit, self._context, self._label, self._launch = kit, kit.context, kit.label, ledger.launch
        self.job, self.devices, self.ledger = job, devices, ledger
        self._listed, self._sets = listed, sets
        self._nodes = nodes_of(job)
        self.diagnoses = 0
        self.results: dict[int, AttemptResult] = {}  # by number
        self.wanted_reports: dict[str, None] = {}  # paths in the environment

    async def list_tests(self, activity: Activity) -> list[str]:
        """Before any has run. Empty where anything goes wrong. The rest of the timeout is left for them."""
        history = await self._make(Attempt("listing", self._launch.timeout / 2), None, activity)
        self._require_supervisor(history)
        return sound_list(history)

    async def make_all(self, activity: Activity) -> None:
        while attempt := self._next():
            if self.ledger.accounts:
                self._show_faults()
            if attempt.purpose == "retry":
                what = plural(len(attempt.tests), "test") if attempt.tests else "it"
                self._context.emit(Noted(f"{self._label}: retrying {what}"))
            self.diagnoses += attempt.purpose == "diagnosis"
            try:
                checking = await self._checking(attempt)
            except Unavailable as error:
                self.ledger.forgo(attempt, str(error).partition("\n")[0])
                continue
            self._require_supervisor(await self._make(attempt, checking, activity))

    def _next(self) -> Attempt | None:
        elsewhere = sum(each.diagnoses for each in self._sets if each is not self)
        return next_attempt(self._launch, self.ledger.standing, elsewhere)

    def _require_supervisor(self, history: AttemptState) -> None:
        if history.errors:
            raise supervisor_error(history.errors[0])
        if self.ledger.interruption:
            raise Unavailable(f"the supervisor of {self._label} was killed from outside; see `dmesg`, and run again")

    async def _checking(self, attempt: Attempt) -> SanitizerSpec | None:
        if attempt.purpose in FOR_RESULTS:
            return self.job["checking"]
        if not attempt.sanitizer:
            return None
        if not self.job["on_gpu"] and not await self._kit.toolbox.find(SANITIZERS[attempt.sanitizer].program):
            raise Unavailable("the launch has no GPU")  # so nothing is fetched for it
        return await self._kit.toolbox.checking(attempt.sanitizer, attempt.rank)

    async def _make(self, attempt: Attempt, checking: SanitizerSpec | None, activity: Activity) -> AttemptState:
        self._kit.attempts += attempt.purpose != "listing"
        number, started = self._kit.attempts, time.time()
        name = "listing" if attempt.purpose == "listing" else attempt_folder(number)
        folder = Path(self.job["log"], name)
        folder.mkdir(exist_ok=True)
        history = AttemptState(self._launch, self._kit.workspace.launcher, self._nodes)
        try:
            await self._follow(attempt, self._job_for(attempt, checking, folder), history, activity)
        finally:
            (folder / ".part.json").unlink(missing_ok=True)
            self.ledger.add(attempt, history, number)
            self.wanted_reports |= history.wanted_reports
            if attempt.purpose != "listing":
                logs = [join(name, each) for each in self.ledger.logs[number]]
                test = attempt.tests[0] if attempt.tests and attempt.purpose == "diagnosis" else None
                result = AttemptResult(attempt.purpose, started, history.seconds, logs, test, nodes=self._nodes)
                self.results[number] = result
            elif history.ranks[0].listed:  # otherwise its logs say why not
                remove(folder)
        return history

    def _job_for(self, attempt: Attempt, checking: SanitizerSpec | None, folder: Path) -> Job:
        job = self.job.copy()
        job["log"], job["timeout"] = str(folder), attempt.timeout
        job["lists"], job["debugged"] = attempt.purpose == "listing", None if attempt.sanitizer else attempt.rank
        job["checking"], job["wrappers"] = checking, self._kit.wrapping.words(str(folder))
        job["catalogue"] = str(Path(self.job["log"], ".tests.json"))
        if job["lists"]:
            job["followed"] = []
        if attempt.tests is not None:
            wanted = set(attempt.tests)
            others = [test for test in self._listed or self.ledger.tests if test not in wanted]
            part = Part(tests=list(attempt.tests), others=others, broken=list(attempt.broken))
            (folder / ".part.json").write_text(json.dumps(part))
            job["part"] = str(folder / ".part.json")
        return job

    async def _follow(self, attempt: Attempt, job: Job, history: AttemptState, activity: Activity) -> None:
        progressed = time.monotonic()

        def on_line(line: bytes) -> None:
            nonlocal progressed
            if history.feed(line):
                progressed = time.monotonic()
            for echo in history.take_echoes():
                if echo["event"] == "output":
                    show_output(self._context, self._label, echo)

        async def watch(running: Controls) -> None:
            while not history.stopped:
                await asyncio.sleep(TICK)
                activity.show(self._progress(attempt, history))
                if attempt.purpose in FOR_RESULTS:
                    self._show_news(history)
                if (patience := _patience(attempt, history)) and time.monotonic() - progressed >= patience.seconds:
                    running.stop(patience.reason)
                    break
            activity.show("ending the ranks")
            while not history.wants_debugger:
                await asyncio.sleep(TICK)
            running.offer_debugger(await self._gpu_debugger(history))

        await self._kit.agent.run(job, on_line, watch)

    async def _gpu_debugger(self, history: AttemptState) -> str | None:
        try:
            return await self._kit.toolbox.require("cuda-gdb")
        except GpumatrixError as error:
            history.notes.append(f"the ranks' kernels are not known: {str(error).splitlines()[0]}")
            return None

    def _progress(self, attempt: Attempt, history: AttemptState) -> str:
        if attempt.purpose == "listing":
            return "listing its tests"
        if attempt.purpose == "diagnosis":
            test = ", ".join(attempt.tests or ())
            return f"running {test} under {attempt.sanitizer or 'the debugger'}"
        done = max(len(rank.endings) for rank in history.ranks)
        of = "" if attempt.tests is None else f" of the {len(attempt.tests)}{_WHICH.get(attempt.purpose, '')}"
        test = history.current_test() or ""
        return f"{plural(self._launch.ranks, 'rank')}, {done} done{of}  {test}"

    def _show_news(self, history: AttemptState) -> None:
        while history.whereabouts:
            where = stacks.describe(history, history.whereabouts.pop(0))
            self._context.emit(Noted(f"{self._label}: {where}"))
        for (rank, test), (problem, *_) in islice(history.problems.items(), MOST_SHOWN * len(history.ranks)):
            self._show(Failure(problem["cause"], problem["message"], rank if self._launch.has_launcher else None, test))
        for found in islice((each for each in history.findings if each["is_failure"]), MOST_SHOWN * len(history.ranks)):
            number = found["rank"] if self._launch.has_launcher else None
            where = "".join(f" in {frame}" for frame in finding_of(found).frames[:1])
            self._show(Failure("assertion", f"{found['tool']}: {found['kind']}{where}", number, found["test"]))

    def _show_faults(self) -> None:
        """Those of the last attempt that ran tests."""
        for failure in self.ledger.failures_of(max(self.ledger.accounts)):
            self._show(failure)

    def _show(self, failure: Failure) -> None:
        is_waivable = failure.cause == "assertion" or is_a_sanitizers(failure)
        if not (is_waivable and self._launch.expects_to_fail(failure.test)):
            self._kit.show(on_its_node(failure, self._nodes))


def show_output(context: Context, label: str, output: events.Output) -> None:
    context.emit(OutputSeen(label, output["rank"], output["text"]))


def _patience(attempt: Attempt, history: AttemptState) -> StopRule | None:
    """A listing has only its timeout. A tool slows its rank down, so only its answer or a death ends a diagnosis."""
    patience = history.patience()
    if attempt.sanitizer and (history.refusal or any(each["kernel"] for each in history.findings)):
        return StopRule("spoiled", 0)
    if attempt.purpose == "listing" or (attempt.purpose == "diagnosis" and patience and patience.reason != "died"):
        return None
    return patience
