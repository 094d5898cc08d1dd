"""What all parts of one run share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gpumatrix import _released
from gpumatrix.execution.durations import Durations
from gpumatrix.execution.variables import passed_variables
from gpumatrix.machine.host import Host
from gpumatrix.machine.locks import GpuLocks
from gpumatrix.machine.scheduler import Scheduler
from gpumatrix.plan import Options
from gpumatrix.projects import Project
from gpumatrix.results.progress import ActivityEnded, ActivityProgressed, ActivityStarted, Listener, Noted, RunEvent
from gpumatrix.results.secrets import Secrets
from gpumatrix.runtime.base import Runtime

if not TYPE_CHECKING:
    __getattr__ = _released.moved_names(__name__)


class Activity:
    """Something that takes a while."""

    def __init__(self, started: ActivityStarted, listener: Listener) -> None:
        self._started, self._listener = started, listener
        self.result: str | None = None

    def show(self, detail: str) -> None:
        self._listener(ActivityProgressed(self._started, detail))

    def finish(self, result: str) -> None:
        self.result = result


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

    @cached_property
    def passed_env(self) -> dict[str, str]:
        return passed_variables(self.project.manifest, self.options.passed_env)

    def emit(self, event: RunEvent) -> None:
        self.terminal(event)

    def note_once(self, text: str) -> None:
        self.emit(Noted(text, once=True))

    @contextmanager
    def activity(self, label: str, announce: bool = True) -> Iterator[Activity]:
        started = ActivityStarted(label, announce)
        activity = Activity(started, self.emit)
        self.emit(started)
        try:
            yield activity
        finally:
            self.emit(ActivityEnded(started, activity.result))
