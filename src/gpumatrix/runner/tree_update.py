"""Brings a build tree up to date: its copy of the source, its Python packages, the build and the prepare steps."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from gpumatrix.build.builder import Builder
from gpumatrix.build.inputs import Inputs
from gpumatrix.build.prepare import PrepareStep, PrepareSteps, StepConflict
from gpumatrix.build.python.packages import PythonPackages
from gpumatrix.build.snapshot import Snapshot
from gpumatrix.build.source_copy import SourceCopy
from gpumatrix.build.stale_files import remove_stale_bytecode
from gpumatrix.build.step_outputs import StepOutputs
from gpumatrix.errors import BuildFailed, GpumatrixError, Unavailable
from gpumatrix.manifest.placeholders import fill
from gpumatrix.plan.work import build_targets
from gpumatrix.results import FailedStep
from gpumatrix.runner.agents import GroupAgents
from gpumatrix.runner.needs import require_launcher
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.agent import in_thread
from gpumatrix.store import sources
from gpumatrix.store.locks import Lock, whoami
from gpumatrix.store.paths import remove
from gpumatrix.store.pins import python_name
from gpumatrix.workspace.folders import Workspace
from gpumatrix.workspace.steps import StepFailed


class TreeUpdate:
    """Makes what is outdated in one build tree. Each scan finds the keys of the packages, build and steps anew."""

    def __init__(self, workspace: Workspace, sessions: Sequence[SessionRun], agents: GroupAgents) -> None:
        self._workspace, self._context, self._sessions, self._agents = workspace, workspace.context, sessions, agents
        launches = [launch for session in sessions for launch in session.plan.launches]
        self._targets = build_targets(self._context.project.manifest, launches)
        self._snapshot = Snapshot(workspace)
        options = self._context.options
        self._must_rebuild = options.rebuild
        self._must_reinstall = bool(workspace.wanted.requirements) and (options.rebuild or options.locking)
        self._failed_steps: dict[str, GpumatrixError] = {}  # by id
        self._conflicts: dict[str, StepConflict] = {}  # by the id of the step that has lost its files
        self._out = sessions[0].folder  # for the logs of the steps

    async def bring_up_to_date(self, lock: Lock) -> None:
        """Updates the tree if need be, and returns with its lock shared.

        An update takes the lock alone, and whoever waited then finds the work done.
        """
        holder = whoami(self._sessions[0].record.session)
        await in_thread(self._scan)
        scan_is_fresh, pause = True, 0.05
        while not (lock.take(alone=False) and await in_thread(self._is_current)):
            if lock.take(holder=holder):
                if not scan_is_fresh:  # the source may have changed meanwhile
                    await in_thread(self._scan)
                await self._update()
            else:
                self._context.note_once(f"waiting for the build tree, which {lock.holder()} is using")
                self._agents.wait_for_another_run()
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, 1)
            scan_is_fresh = False
        lock.sign(holder)
        await in_thread(remove_stale_bytecode, self._workspace)
        self._record_packages()

    def require_steps(self, session: SessionRun, names: Iterable[str] | None = None) -> None:
        """Raises the error of the first of these steps that has failed. By default, of all that the session needs."""
        names = self._steps.names(session.plan) if names is None else names
        self._require_ids(self._steps.ids(session.plan, names))

    def _require_ids(self, ids: Iterable[str]) -> None:
        for each in ids:
            if each in self._failed_steps:
                raise self._failed_steps[each]

    def _scan(self) -> None:
        self._inputs = Inputs(self._workspace)
        self._source_copy = SourceCopy(self._workspace, self._inputs)
        self._python = PythonPackages(self._workspace)
        self._build = Builder(self._workspace, self._targets, self._inputs, self._source_copy)
        self._scan_steps()

    def _scan_steps(self) -> None:
        plans = [session.plan for session in self._sessions]
        self._steps = PrepareSteps(self._workspace, self._snapshot, plans, self._inputs, self._build, self._python.key)

    def _is_current(self) -> bool:
        return self._is_built() and self._is_prepared() and self._snapshot.is_intact()

    def _is_built(self) -> bool:
        if self._must_reinstall or self._must_rebuild:
            return False
        return self._python.is_current() and self._source_copy.is_current() and self._build.is_current()

    def _is_prepared(self) -> bool:
        if all(session.error for session in self._sessions):
            return True
        untried = [step for step in self._steps.outdated() if step.id not in self._failed_steps]
        return not untried and self._steps.is_tidy()

    async def _update(self) -> None:
        await in_thread(self._undo_launches)
        if not (self._is_built() and self._is_prepared()):
            await in_thread(self._undo_outdated_steps)
            self._snapshot.suspend()
            await self._make()
        if self._snapshot.is_suspended:
            await in_thread(self._snapshot.take)

    def _undo_launches(self) -> None:
        lost = self._snapshot.restore()
        if lost is None:  # nothing tells what launches have done to this tree, so it has been emptied
            for state in self._workspace.tree.glob("*.json"):
                state.unlink()
            self._scan_steps()
            self._snapshot.suspend()
        elif lost:
            self._mark_for_remaking(lost)

    def _undo_outdated_steps(self) -> None:
        if changed := self._steps.changed_by_outdated():
            for name in changed:
                with suppress(FileNotFoundError):
                    remove(self._workspace.tree / name)
            self._mark_for_remaking(changed)

    def _mark_for_remaking(self, names: Iterable[str]) -> None:
        """Tells whoever made these files that they are gone."""
        lost = {self._workspace.tree / name for name in names}
        copied = self._source_copy.forget(lost)
        of_others = copied | self._python.forget(lost) | StepOutputs(self._workspace).forget(lost)
        self._build.forget(
            lost - of_others, [self._source_copy.paths[path] for path in copied & self._source_copy.paths.keys()]
        )
        self._snapshot.suspend()

    async def _make(self) -> None:
        if not self._source_copy.is_current():
            with self._context.activity("source") as activity:
                await in_thread(self._source_copy.update)
                activity.finish("copied")
        await in_thread(remove_stale_bytecode, self._workspace)
        if self._must_reinstall or not self._python.is_current():
            await self._python.update(await self._agents.for_build(), self._out / "packages.log", self._must_reinstall)
        self._record_packages()  # also for a build that fails
        if self._must_rebuild or not self._build.is_current():
            await self._build.run(await self._agents.for_build(), self._out / "build.log", self._must_rebuild)
        self._must_reinstall = self._must_rebuild = False
        await in_thread(StepOutputs(self._workspace).forget_incomplete)
        await in_thread(self._scan_steps)
        for session in self._sessions:
            self.check_built(session)
        if not self._is_prepared():
            await self._prepare()

    def _record_packages(self) -> None:
        """Gives the sessions the installed versions, and tells the workspace where the files came from."""
        if not self._workspace.wanted.requirements:
            return
        found = self._python.installed()
        self._workspace.take_origins(found.origins)
        for note in found.notes:
            self._context.note_once(note)
        for session in self._sessions:
            record, pins = session.record, session.record.versions
            below = {name: each for name, each in record.packages.items() if python_name(name) not in found.versions}
            if pins:
                pins = replace(pins, pip=found.pins, build=found.build_pins, dependencies=found.dependencies)
            session.record_packages(below | found.versions, pins)
            for note in found.notes:
                if note not in record.notes:
                    session.note(note)

    async def _prepare(self) -> None:
        """Runs the outdated steps. One that fails takes only the steps and launches that need it along."""
        await in_thread(self._steps.remove_outdated)
        if self._agents.awaits_nodes:
            await self._prepare_without_nodes()
        for step in self._steps.outdated():
            await self._run_step(step)
        self._steps.hand_out()
        for step in self._steps.outdated():
            undone = BuildFailed(f"prepare step {step.label!r} lost its files to its failed run for another session")
            self._failed_steps.setdefault(step.id, self._conflicts.get(step.id, undone))

    async def _prepare_without_nodes(self) -> None:
        """Runs the steps that need no GPU, and then gets the nodes if others are left."""
        waiting: set[str] = set()
        for step in self._steps.outdated():
            if (step.is_on_gpus and not self._obstacle(step)) or not waiting.isdisjoint(step.needs):
                waiting.add(step.id)
            else:
                await self._run_step(step)
        if waiting:
            await self._agents.for_gpu_steps()
            await in_thread(self._scan_steps)  # with the sessions' final plans

    async def _run_step(self, step: PrepareStep) -> None:
        try:
            if obstacle := self._obstacle(step):
                self._failed_steps[step.id] = obstacle
            else:
                agent = await (self._agents.for_gpu_steps() if step.is_on_gpus else self._agents.for_build())
                await self._steps.run(step, agent, self._out)
        except StepConflict as error:
            self._failed_steps[step.id] = self._conflicts[error.rival.id] = error
        except BuildFailed as error:
            self._failed_steps[step.id] = error

    def _obstacle(self, step: PrepareStep) -> GpumatrixError | None:
        try:
            self._require_ids([step.id, *step.needs])
            if step.table.ranks:
                require_launcher(self._workspace, self._workspace.shared_env | step.table.env, step.folder)
        except (BuildFailed, Unavailable) as error:
            return error
        return None

    def check_built(self, session: SessionRun) -> None:
        """Fails the session if the build has left out its transport."""
        workspace, transport = self._workspace, session.plan.session.transport
        if not transport or not workspace.builds:
            return
        values = workspace.on_host | session.plan.session.axes
        for pattern in self._context.project.manifest.transports[transport].built:
            wanted = fill(pattern, values)
            if not sources.expand(workspace.build, [wanted]):
                message = (
                    f"the build left out transport {transport!r}: it made no {wanted}; "
                    "install that transport's library in the environment, then run with --rebuild"
                )
                session.fail(StepFailed(message, FailedStep("build", message)))
