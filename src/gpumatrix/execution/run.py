"""A whole run: plans the sessions, runs them side by side, and writes their reports however it ends."""

import asyncio
import os
import platform
import resource
import signal
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from gpumatrix import paths
from gpumatrix.errors import GpumatrixError, Unavailable, from_os_error
from gpumatrix.execution.context import Context, passed_variables
from gpumatrix.execution.durations import Durations
from gpumatrix.execution.group import Group
from gpumatrix.execution.prepare import check_requirements
from gpumatrix.execution.session import SessionRun
from gpumatrix.host import inspect_host
from gpumatrix.locks import GpuLocks
from gpumatrix.matrix import Session
from gpumatrix.options import Options
from gpumatrix.plan import Plan, build_key, place
from gpumatrix.project import Project
from gpumatrix.provenance import describe_source
from gpumatrix.reports import write_reports
from gpumatrix.reports.terminal import Terminal
from gpumatrix.results import LaunchResult, Record, Settings
from gpumatrix.runtime import choose_runtime
from gpumatrix.runtime.agent import in_thread
from gpumatrix.scheduler import Limits, Scheduler
from gpumatrix.variables import Secrets, download_settings

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
Visit = Callable[[Group, SessionRun], Awaitable[None]]


class Run:
    """`visit` says what to do with each session once it is built: by default, run its launches."""

    def __init__(
        self,
        project: Project,
        sessions: Sequence[Session],
        options: Options,
        terminal: Terminal,
        visit: Visit = Group.run_session,
    ) -> None:
        self._project, self._options, self._terminal, self._visit = project, options, terminal, visit
        self._host = inspect_host()
        self._plans = [self._plan(session) for session in sessions]
        declared = [launch.env for session in sessions for launch in session.launches]
        declared += [step.env for step in project.manifest.prepare.values()]
        declared += [project.manifest.build.env, project.manifest.image.build_args, download_settings(None)]
        self._secrets = Secrets(os.environ, options.env, *declared)
        self._durations = Durations(project.manifest.project.name)
        self._signal: int | None = None
        self._why_cancelled = "the run was interrupted"
        self._work: asyncio.Task[None] | None = None
        self.sessions: list[SessionRun] = []

    def _plan(self, session: Session) -> Plan:
        if self._options.build_only:
            return Plan(session, "gpu" if self._options.device == "gpu" else "cpu")
        return place(self._project.manifest, session, self._host, self._options.device)

    def execute(self) -> list[Record]:
        if self._project.check:
            self._project.check([plan.session for plan in self._plans])
        _allow_open_files(len(self._plans))
        handlers = {number: signal.getsignal(number) for number in _ENDING}
        try:
            asyncio.run(self._until_done_or_cancelled())
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return [session.record for session in self.sessions]

    async def _until_done_or_cancelled(self) -> None:
        for number in _ENDING:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt, number)
        with ExitStack() as cleanup:
            cleanup.callback(self._durations.save)
            for plan in self._plans:
                self.sessions.append(session := SessionRun(plan, self._options, self._on_launch))
                cleanup.callback(session.release)
                cleanup.callback(self._report, session)
            self._describe()
            self._work = asyncio.create_task(self._guarded(self._run_groups(cleanup), self.sessions))
            with suppress(asyncio.CancelledError):
                await self._work

    def _interrupt(self, number: int) -> None:
        if self._signal is None:
            self._signal = number
            self._terminal.say(f"{signal.Signals(number).name}: ending everything")
            self._cancel()

    def _cancel(self) -> None:
        if self._work and not self._work.cancelling():  # a second cancellation would cut the clean-up short
            self._work.cancel()

    def _on_launch(self, session: str, result: LaunchResult) -> None:
        self._terminal.launch_ended(session, result)
        only_filtered = self._options.filter is not None and result.cause == "nothing-ran"
        if result.status == "failed" and self._options.fail_fast and not only_filtered:
            self._why_cancelled = f"--fail-fast, after {session}/{result.name}"
            self._cancel()

    def _describe(self) -> None:
        options, manifest, host = self._options, self._project.manifest, self._host
        source = describe_source(self._project, self._secrets)
        settings = Settings(
            seed=options.seed,
            env=self._secrets.hide_env(options.env),
            passed_env=self._secrets.hide_env(passed_variables(manifest, options.passed_env)),
            filter=options.filter,
            timeout_scale=options.timeout_scale,
            image=options.image,
            models=str(self._project.models) if self._project.models else None,
        )
        machine = {"cores": str(host.cores), "memory": f"{round(host.memory / 1024)} GiB", "kernel": platform.release()}
        for session in self.sessions:
            waivers = dict.fromkeys(waiver for launch in session.plan.session.launches for waiver in launch.waivers)
            session.record.source, session.record.settings = source, replace(settings, waivers=list(map(vars, waivers)))
            session.record.machine = machine | {"driver": host.inventory.driver or "none"}
            session.record.runtime = options.runtime or "host"
            if session.folder.name != session.record.session:
                self._terminal.say(
                    f"another run is writing {session.record.session}; these results go to {session.folder}"
                )

    async def _run_groups(self, cleanup: ExitStack) -> None:
        groups = self._groups()
        if not self._options.build_only:
            plans = [plan for plan in self._plans if plan.launches or not self._options.allow_skips]
            check_requirements(self._project, plans)
        if not groups:
            return
        runtime, line = await in_thread(lambda: choose_runtime(self._options))
        self._terminal.say(line)
        for session in self.sessions:
            session.record.runtime = runtime.name
            for note in session.plan.notes if session.plan.launches else ():
                self._terminal.say_once(note)
        uuids = {gpu.uuid for plan in self._plans for gpu in plan.gpus}
        locks = GpuLocks(paths.locks(), uuids) if uuids else None
        if locks:
            cleanup.callback(locks.close)
        options, terminal = self._options, self._terminal
        scheduler = Scheduler(Limits(self._host.free_memory, options.jobs, options.slots), locks, terminal.say)
        context = Context(
            self._project, options, self._host, runtime, scheduler, locks, terminal, self._secrets, self._durations
        )
        providing = asyncio.Lock()
        async with asyncio.TaskGroup() as tasks:
            for sessions in groups:
                tasks.create_task(self._guarded(self._run_group(context, sessions, providing), sessions))

    def _groups(self) -> list[list[SessionRun]]:
        groups = defaultdict(list)
        for session in self.sessions:
            if session.plan.launches:
                groups[build_key(self._project.manifest, session.plan.session)].append(session)
        return list(groups.values())

    async def _run_group(self, context: Context, sessions: list[SessionRun], providing: asyncio.Lock) -> None:
        async def run_session(group: Group, session: SessionRun) -> None:
            await self._guarded(self._visit(group, session), [session])
            self._report(session)

        async with Group.ready(context, sessions, providing) as group, asyncio.TaskGroup() as tasks:
            for session in sessions:
                tasks.create_task(run_session(group, session))

    async def _guarded(self, work: Awaitable[None], sessions: Sequence[SessionRun]) -> None:
        """An expected error ends the sessions that it concerns, and no others."""
        error: BaseException | None = None
        try:
            await work
        except* (GpumatrixError, OSError) as errors:
            error = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        for session in sessions if error else ():
            session.fail(from_os_error(error) if isinstance(error, OSError) else error)  # type: ignore[arg-type]

    def _report(self, session: SessionRun) -> None:
        if session.closed:
            return
        record = session.close(self._signal, self._why_cancelled)
        record.error = record.error and self._secrets.hide(record.error)
        try:
            write_reports(record, session.folder)
        except OSError as error:
            record.error = str(from_os_error(error))
            record.exit_code, record.verdict = Unavailable.exit_code, "incomplete"


def _allow_open_files(sessions: int) -> None:
    """Each session holds a lock on its results folder, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < sessions + 512:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(sessions + 512, hard), hard))
