"""What a launch needs in order to start ranks, however often it does."""

from dataclasses import replace

from gpumatrix.environment import tools
from gpumatrix.execution.claims import Claims, Holding
from gpumatrix.execution.jobs import launch_job
from gpumatrix.execution.memory import Memory
from gpumatrix.execution.session import SessionRun
from gpumatrix.execution.toolbox import Toolbox
from gpumatrix.execution.workspace import Workspace
from gpumatrix.execution.wrappers import Wrapping
from gpumatrix.matrix import Launch
from gpumatrix.runtime.agent import Agent
from gpumatrix.store.paths import remove
from gpumatrix.supervisor.protocol import Checking, Job


class Kit:
    def __init__(self, workspace: Workspace, agent: Agent, session: SessionRun, launch: Launch) -> None:
        self.workspace, self.context, self.agent, self.session = workspace, workspace.context, agent, session
        self.label = f"{session.plan.session.name}/{launch.name}"
        self.folder = session.folder / launch.name
        self.memory = Memory(self.context, session, launch)
        self.launch = self.memory.launch_with_limits()
        self.claims = Claims(self.context, session.plan, launch, self.memory.seconds)
        job = launch_job(workspace, session.plan, launch, self.folder, [])
        self.toolbox = Toolbox(workspace, agent, job, session.folder)
        self.wrapping = Wrapping(launch, workspace.values | session.plan.session.axes)
        self.attempts = 0  # that have been started
        self.shown: set[str | None] = set()  # the tests whose failure has been
        self._checking: Checking | None = None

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

    def job(self, holding: Holding, seed: int | None = None) -> Job:
        self.folder.mkdir(exist_ok=True)
        gpus = [gpu.uuid for gpu in holding.gpus]
        job = launch_job(self.workspace, self.session.plan, self.launch, self.folder, gpus, seed)
        job["checking"] = self._checking
        return job
