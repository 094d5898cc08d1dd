"""A whole run: plans the sessions, runs them side by side, and writes their reports however it ends."""

import asyncio
import os
import platform
import resource
import signal
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace

from gpumatrix.cluster import slurm
from gpumatrix.cluster.nodes import Cluster
from gpumatrix.cluster.survey import shared_folders
from gpumatrix.environment.variables import download_settings
from gpumatrix.errors import GpumatrixError, from_os_error
from gpumatrix.machine.host import inspect_host
from gpumatrix.machine.locks import GpuLocks
from gpumatrix.machine.scheduler import Limits, Scheduler
from gpumatrix.manifest.tables import Container, Image
from gpumatrix.matrix import Session, session_at
from gpumatrix.plan import Options, build_key, plan_session
from gpumatrix.plan.tailoring import check_launches
from gpumatrix.projects import Project
from gpumatrix.reports import warm_up, write_reports
from gpumatrix.results import LaunchResult, Record
from gpumatrix.results.history import RunHistory
from gpumatrix.results.progress import ActivityStarted, LaunchEnded, Listener, Noted, RunEvent
from gpumatrix.results.runs.earlier import note_own_files, remove_replaced
from gpumatrix.results.runs.shards import describe_shard
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.results.source.fingerprint import Checkout
from gpumatrix.results.source.leftovers import Leftovers
from gpumatrix.results.source.provenance import describe_source
from gpumatrix.runner.group import Group
from gpumatrix.runner.launch_writes import CLOCK_TICK, LaunchWrites
from gpumatrix.runner.on_cluster import AllocationGate, require_plain_cache
from gpumatrix.runner.requirements import check_requirements
from gpumatrix.runner.session import SessionRun
from gpumatrix.runner.settings import recorded_settings
from gpumatrix.runtime import choose_runtime
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import Runtime
from gpumatrix.store import paths
from gpumatrix.store.paths import digest
from gpumatrix.workspace.context import LocalMachine, RunContext
from gpumatrix.workspace.variables import passed_variables

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Visit = Callable[[Group, SessionRun], Awaitable[None]]


class Run:
    """It tells `terminal`, which may be any listener, what happens.

    `visit` says what to do with each session once it is built: by default, run its launches.
    """

    def __init__(
        self,
        project: Project,
        sessions: Sequence[Session],
        options: Options,
        terminal: Listener,
        visit: Visit = Group.run_session,
    ) -> None:
        self._project, self._options, self._terminal, self._visit = project, options, terminal, visit
        self._host = inspect_host()
        self._offer = slurm.offer(options.slurm_args) if options.cluster and not options.build_only else None
        site = self._offer.as_host() if self._offer else self._host
        self._plans = [plan_session(project.manifest, session, site, options) for session in sessions]
        if self._offer:  # which GPUs is only known once the nodes are
            self._plans = [replace(plan, gpus=()) for plan in self._plans]
        check_launches([launch for plan in self._plans for launch in plan.launches], options)
        self._secrets = _find_secrets(project, sessions, options)
        self.history = RunHistory.of(project, self._note)
        self._checkout = Checkout(project.source)
        self._launch_writes = LaunchWrites(self._checkout)
        self._signal: int | None = None
        self._why_cancelled = "the run was interrupted"
        self._work: asyncio.Task[None] | None = None
        self.sessions: list[SessionRun] = []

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
            cleanup.callback(self.history.save)
            for plan in self._plans:
                declared = session_at(self._project.manifest, plan.session.suite, plan.session.axes)
                all_launches = len(plan.session.launches) >= len(declared.launches)
                session = SessionRun(plan, self._options, self._on_launch, self._secrets, all_launches)
                self.sessions.append(session)
                cleanup.callback(session.release)
                cleanup.callback(self._report, session)
            self._describe()
            self._work = asyncio.create_task(self._guarded(self._run_groups(cleanup), self.sessions))
            with suppress(asyncio.CancelledError):
                await self._work

    def _emit(self, event: RunEvent) -> None:
        self._terminal(event if isinstance(event, ActivityStarted) else self._secrets.scrubbed(event))

    def _note(self, text: str) -> None:
        self._emit(Noted(text))

    def _interrupt(self, number: int) -> None:
        if self._signal is None:
            self._signal = number
            self._note(f"{signal.Signals(number).name}: ending everything")
            self._cancel()

    def _cancel(self) -> None:
        if self._work and not self._work.cancelling():  # a second cancellation would cut the clean-up short
            self._work.cancel()

    def _on_launch(self, session: str, result: LaunchResult) -> None:
        self._emit(LaunchEnded(session, result))
        only_filtered = self._options.filter is not None and result.cause == "nothing-ran"
        if result.status == "failed" and self._options.fail_fast and not only_filtered:
            self._why_cancelled = f"--fail-fast, after {session}/{result.name}"
            self._cancel()

    def _describe(self) -> None:
        options, host = self._options, self._host
        source = describe_source(self._project, self._checkout, self._secrets, options.record_untracked)
        settings = recorded_settings(self._project, options, self._secrets)
        machine = {"cores": str(host.cores), "memory": f"{round(host.memory / 1024)} GiB", "kernel": platform.release()}
        for session in self.sessions:
            waivers = dict.fromkeys(waiver for launch in session.plan.session.launches for waiver in launch.waivers)
            session.record.source = source
            session.record.settings = replace(settings, waivers=[vars(waiver) for waiver in waivers])
            if options.division:
                session.record.shard = describe_shard(options.division, session.record.code)
            session.record.machine = machine | {"driver": host.inventory.driver or "none"}
            session.record.runtime = options.runtime or "host"
            if session.folder.name != session.record.session:
                self._note(f"another run is writing {session.record.session}; these results go to {session.folder}")

    async def _run_groups(self, cleanup: ExitStack) -> None:
        groups = self._groups()
        if not self._options.build_only:
            plans = [plan for plan in self._plans if plan.launches or not self._options.allow_skips]
            check_requirements(self._project, plans)
        if not groups:
            return
        runtime, line = await in_thread(lambda: choose_runtime(self._options, self._container_key()))
        self._note(line)
        self._announce(runtime)
        context = self._context(runtime, cleanup)
        providing = asyncio.Lock()
        cleanup.callback(self._note_writing, runtime)
        warming_up = in_thread(warm_up)  # while the environment starts, and this process only waits
        async with self._mustered(context, groups) as muster, asyncio.TaskGroup() as tasks:
            for sessions in groups:
                tasks.create_task(self._run_group(context, sessions, providing, muster))
        await warming_up

    def _note_writing(self, runtime: Runtime) -> None:
        """Where launches may have written into the checkout, later runs must not take that for other code."""
        kind = self._project.manifest.project.source
        launches = [launch for session in self.sessions for launch in session.results.values() if launch.started]
        may_write = kind == "writable" or (kind == "read-only" and not runtime.isolated)
        starts = [launch.started or 0 for launch in launches if may_write]
        span = (min(starts) - CLOCK_TICK, time.time() - CLOCK_TICK) if starts else None
        if starts and kind == "read-only":
            self._launch_writes.note(self.sessions, min(starts))
        if may_write:
            self._checkout.note_own_writes()
        Leftovers(self._checkout.top).note_run(span)

    @asynccontextmanager
    async def _mustered(
        self, context: RunContext, groups: list[list[SessionRun]]
    ) -> AsyncIterator[AllocationGate | None]:
        if not (cluster := context.cluster):
            yield None
            return
        require_plain_cache(context.runtime)
        if cluster.offer.job and self._options.slurm_args:
            self._note(f"--slurm-args is not used, since this run is inside job {cluster.offer.job}")
        async with cluster.opened(shared_folders(self._project, groups[0][0].folder), self._on_cluster_fault):
            yield AllocationGate(cluster, self._project.manifest, self._options, groups)

    def _on_cluster_fault(self, error: GpumatrixError) -> None:
        for session in self.sessions:
            if not session.closed and self._signal is None:
                session.lose_to_cluster(error)
        self._cancel()

    def _container_key(self) -> str | None:
        if any(plan.launches and plan.session.image != Image() for plan in self._plans):
            return "an [image]"
        return "a [container] table" if self._project.manifest.container != Container() else None

    def _announce(self, runtime: Runtime) -> None:
        for session in self.sessions:
            session.record.runtime = runtime.name
            if not runtime.isolated and session.plan.session.image != self._project.manifest.image:
                note = "the host runtime does not use the image that an axis asks for; --runtime docker does"
                session.record.notes.append(note)
                self._emit(Noted(note, once=True))
            if session.plan.launches:
                for note in session.plan.notes:
                    self._emit(Noted(note, once=True))

    def _context(self, runtime: Runtime, cleanup: ExitStack) -> RunContext:
        locks = None
        if uuids := {gpu.uuid for plan in self._plans for gpu in plan.gpus}:
            locks = GpuLocks(paths.locks(), uuids)
            cleanup.callback(locks.close)
        options = self._options
        scheduler = Scheduler(Limits(self._host.free_memory, options.jobs, options.slots), locks, self._note)
        context = RunContext(
            self._project,
            options,
            self._secrets,
            self.history,
            self._emit,
            runtime,
            LocalMachine(self._host, scheduler, locks),
        )
        return replace(context, cluster=Cluster(self._offer, options, self._emit)) if self._offer else context

    def _groups(self) -> list[list[SessionRun]]:
        groups = defaultdict(list)
        for session in self.sessions:
            if session.plan.launches:
                groups[build_key(self._project.manifest, session.plan.session)].append(session)
        return list(groups.values())

    async def _run_group(
        self, context: RunContext, sessions: list[SessionRun], providing: asyncio.Lock, muster: AllocationGate | None
    ) -> None:
        async def run_session(group: Group, session: SessionRun) -> None:
            await self._guarded(self._visit(group, session), [session])
            self._report(session)

        async def run_all() -> None:
            async with Group.ready(context, sessions, providing, muster) as group, asyncio.TaskGroup() as tasks:
                for session in sessions:
                    tasks.create_task(run_session(group, session))

        await self._guarded(run_all(), sessions)
        if muster:
            muster.go_on_without(sessions)

    async def _guarded(self, work: Awaitable[None], sessions: Sequence[SessionRun]) -> None:
        """An expected error ends the sessions that it concerns, and no others."""
        try:
            await work
        except* (GpumatrixError, OSError) as errors:
            for session in sessions:
                session.fail(_first_error(errors))

    def _notice_edits(self, session: SessionRun) -> None:
        """Nobody knows which version of a file the launches had if it was edited meanwhile."""
        if session.results and (edited := self._checkout.edited_since(self.sessions[0].record.started)):
            record, source = session.record, session.record.source
            fingerprint = digest(source.fingerprint, source.commit, self.sessions[0].record.started)
            record.source = replace(source, fingerprint=fingerprint, omitted=sorted({*source.omitted, *edited}))
            record.notes.append(f"{edited[0]} was changed during the run, so these results count for no other run")

    def _report(self, session: SessionRun) -> None:
        if session.closed:
            return
        try:
            session.scrub_remaining_files()
            self._notice_edits(session)
            if self._project.manifest.project.source == "read-only":
                self._launch_writes.check(session)
            write_reports(session.close(self._signal, self._why_cancelled), session.folder)
            note_own_files(session.folder, session.record)
            remove_replaced(session.folder, session.record)
        except OSError as error:
            session.close(self._signal, self._why_cancelled, write_error=from_os_error(error))


def _find_secrets(project: Project, sessions: Sequence[Session], options: Options) -> Secrets:
    manifest = project.manifest
    declared = [launch.env for session in sessions for launch in session.launches]
    declared += [step.env for step in manifest.prepare.values()]
    declared += [manifest.build.env, download_settings(None), *(session.image.build_args for session in sessions)]
    wrappers = [options.wrapper or (), *(launch.wrapper for session in sessions for launch in session.launches)]
    declared += [dict(word.split("=", 1) for word in words if "=" in word) for words in wrappers if words]
    passed = passed_variables(manifest, options.passed_env)
    return Secrets(os.environ, options.env, *declared, passed=passed, recorded=manifest.project.record_env)


def _first_error(errors: ExceptionGroup[GpumatrixError | OSError]) -> GpumatrixError:
    first = errors.exceptions[0]
    if isinstance(first, ExceptionGroup):
        return _first_error(first)
    return from_os_error(first) if isinstance(first, OSError) else first


def _allow_open_files(sessions: int) -> None:
    """Each session holds a lock on its results folder, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < sessions + 512:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(sessions + 512, hard), hard))
