"""What all parts of one run share."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

from gpumatrix.cluster.nodes import Cluster
from gpumatrix.machine.cluster_scheduler import ClusterScheduler
from gpumatrix.machine.gpus import Gpu
from gpumatrix.machine.health import Health, health_of_all
from gpumatrix.machine.host import Host, has_fabric
from gpumatrix.machine.locks import GpuLocks
from gpumatrix.machine.scheduler import Scheduler
from gpumatrix.manifest.tables import Build, Prepare
from gpumatrix.plan import Options
from gpumatrix.projects import Project
from gpumatrix.results.activities import Activity as Activity
from gpumatrix.results.activities import activity
from gpumatrix.results.progress import Listener, Noted, RunEvent
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.runtime.base import Runtime
from gpumatrix.workspace.durations import Durations
from gpumatrix.workspace.variables import passed_variables


@dataclass(frozen=True)
class Context:
    project: Project
    options: Options
    host: Host
    runtime: Runtime
    scheduler: Scheduler
    gpu_locks: GpuLocks | None
    terminal: Listener  # or any other listener: it is only ever given events
    secrets: Secrets
    durations: Durations
    cluster: Cluster | None = None  # with it, `host` and `scheduler` are only for the build

    @property
    def site(self) -> Host:
        """Where the launches run."""
        return self.cluster.host if self.cluster else self.host

    @property
    def packer(self) -> Scheduler | ClusterScheduler:
        """Of the launches."""
        return self.cluster.scheduler if self.cluster else self.scheduler

    @property
    def has_fabric(self) -> bool:
        """Whether the launches' hosts have RDMA devices."""
        if self.cluster:
            return any(survey.has_fabric for survey in self.cluster.surveys.values())
        return has_fabric()

    def health(self, gpus: Sequence[Gpu]) -> dict[Gpu, Health]:
        """It blocks, so call it in a thread."""
        return self.cluster.health(gpus) if self.cluster else health_of_all(gpus)

    @cached_property
    def passed_env(self) -> dict[str, str]:
        return passed_variables(self.project.manifest, self.options.passed_env)

    def passed_to(self, step: Build | Prepare) -> dict[str, str]:
        """The caller's variables that the build or a prepare step gets."""
        if step.pass_env is None:
            return self.passed_env
        return passed_variables(self.project.manifest, os.environ | self.passed_env, step.pass_env)

    def emit(self, event: RunEvent) -> None:
        self.terminal(event)

    def note_once(self, text: str) -> None:
        self.emit(Noted(text, once=True))

    def activity(self, label: str, announce: bool = True) -> AbstractContextManager[Activity]:
        return activity(self.emit, label, announce)
