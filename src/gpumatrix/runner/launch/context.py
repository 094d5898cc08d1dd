"""What a launch needs in order to start ranks, however often it does."""

from copy import copy
from dataclasses import replace
from typing import Self

from gpumatrix.ctest.members import Member
from gpumatrix.environment.conda import tools
from gpumatrix.matrix import Launch
from gpumatrix.results import Failure
from gpumatrix.results.progress import FailureSeen
from gpumatrix.runner.launch.claims import Claims, Reservation
from gpumatrix.runner.launch.past_results import PastResults
from gpumatrix.runner.launch.wrappers import Wrapping
from gpumatrix.runner.session import SessionRun
from gpumatrix.runtime.agent import Runner
from gpumatrix.store.paths import remove
from gpumatrix.supervisor.protocol import Job, SanitizerSpec
from gpumatrix.workspace.folders import Workspace
from gpumatrix.workspace.jobs import launch_job, own_watch
from gpumatrix.workspace.tools import Toolbox

MOST_SHOWN = 10  # failures of one launch, before it ends


class LaunchContext:
    def __init__(self, workspace: Workspace, agent: Runner, session: SessionRun, launch: Launch) -> None:
        self.workspace, self.context, self.agent, self.session = workspace, workspace.context, agent, session
        self.label = f"{session.plan.session.name}/{launch.name}"
        self.folder = session.folder / launch.name
        self.memory = PastResults(self.context, session, launch)
        self.launch = self.memory.launch_with_limits()
        self.claims = Claims(self.context, session.plan, launch, self.memory.seconds)
        job = launch_job(workspace, session.plan, launch, self.folder, [])
        self.toolbox = Toolbox(workspace, agent, job, session.folder)
        self.wrapping = Wrapping(launch, workspace.values_for(session.plan))
        self.attempts = 0  # that have been started
        self.shown: set[str | None] = set()  # the tests whose failure has been
        self._checking: SanitizerSpec | None = None
        self._whole = self  # of the launch that this may be a member of
        self._member: Member | None = None

    def for_member(self, member: Member) -> Self:
        """For one test of a launch whose framework has members. It shares the launch's tools."""
        kit = copy(self)
        kit.launch, kit._member = member.launch, member
        kit.label, kit.folder = f"{self.label}/{member.test.name}", self.folder / member.folder
        kit.claims = Claims(self.context, self.session.plan, member.launch, None)
        kit.wrapping = replace(self.wrapping, launch=member.launch)
        kit.attempts = kit.folder.exists() + len(list(kit.folder.glob("attempt-*")))
        return kit

    async def find_tools(self) -> None:
        """Before it holds any GPU, since they may have to be fetched."""
        if self.launch.wrapper:
            (program, *_), *_ = self.wrapping.words(str(self.folder))
            path = await self.toolbox.require(program)
            self.wrapping = replace(self.wrapping, program=path if program in tools.PINS else None)
        if self.launch.sanitize:
            self._checking = await self.toolbox.checking(self.launch.sanitize)

    def start_over(self, launch: Launch) -> None:
        """The attempts so far are forgotten."""
        self.launch, self.attempts = launch, 0
        remove(self.folder)

    def job(self, holding: Reservation, seed: int | None = None) -> Job:
        self.folder.mkdir(exist_ok=True)
        job, *of_others = [self._job_on(node, holding, seed) for node in holding.nodes or [""]]
        if self.context.cluster:
            visible = [each["env"]["CUDA_VISIBLE_DEVICES"] for each in (job, *of_others)]
            job["spread"] = self.context.cluster.spread(holding.nodes, self.launch.ranks_by_node, visible)
        return job

    def _job_on(self, node: str, holding: Reservation, seed: int | None) -> Job:
        gpus = [gpu.uuid for gpu in holding.gpus if gpu.node == node]
        job = launch_job(self.workspace, self.session.plan, self.launch, self.folder, gpus, seed)
        job["checking"] = self._checking
        if self._member:
            job["watch"] = {**job["watch"], **own_watch(self._whole.launch)}
            self._member.adjust(job)
        return job

    def show(self, failure: Failure) -> None:
        """Before the launch ends: the first few, and one for each test."""
        test, whole = failure.test, self._whole.launch
        if self._member:
            test = self._member.name_of(test)
        is_expected = whole.waiver("xfail") or (self._member and whole.expects_to_fail(self._member.test.name))
        if test in self.shown or len(self.shown) >= MOST_SHOWN or is_expected:
            return
        self.shown.add(test)
        shown = Failure(failure.cause, failure.message, failure.rank, test, node=failure.node)
        self.context.emit(FailureSeen(self._whole.label, shown))
