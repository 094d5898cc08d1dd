"""Our end of the channel to an agent: sends jobs, and hands each job its lines."""

import asyncio
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import ParamSpec, Protocol, TypeVar

from gpumatrix.errors import Unavailable
from gpumatrix.runtime.base import SILENCE_SECONDS, Channel
from gpumatrix.supervisor.events import StopReason
from gpumatrix.supervisor.processes import GRACE_SECONDS
from gpumatrix.supervisor.protocol import Job, Lines

P = ParamSpec("P")
T = TypeVar("T")
TURN_SECONDS = 1
SUSPENDED_SECONDS = 10  # between two questions about a suspended agent
CANCEL_SECONDS = GRACE_SECONDS + 1


def in_thread(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> asyncio.Future[T]:
    """Calls a function in a thread that, unlike those of asyncio.to_thread, never keeps a run from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return asyncio.wrap_future(future)


class JobControls(ABC):
    """What can be asked of a job while it runs."""

    @abstractmethod
    def request(self, request: str) -> None: ...

    def stop(self, reason: StopReason) -> None:
        self.request(f"stop {reason}")

    def type(self, data: bytes) -> None:
        """Types into the terminal of a job that has a prompt."""
        self.request(f"type {data.hex()}")

    def resize(self, columns: int, rows: int) -> None:
        self.request(f"size {columns} {rows}")

    def offer_debugger(self, path: str | None) -> None:
        self.request(f"debugger {json.dumps(path)}")


class RunningJob(JobControls):
    """A job that has been sent."""

    def __init__(self, number: int, channel: Channel, on_line: Callable[[bytes], None]) -> None:
        self.number, self.channel, self.on_line = number, channel, on_line
        self.closed = asyncio.Event()

    def request(self, request: str) -> None:
        with suppress(OSError, ValueError):  # the channel is closed
            self.channel.send(f"{self.number} {request}\n".encode())


JobWatcher = Callable[[JobControls], Coroutine[None, None, None]]


class JobRunner(Protocol):
    """What runs jobs: an agent, or the agents of a cluster's nodes."""

    @property
    def lost(self) -> str | None: ...

    async def run(self, job: Job, on_line: Callable[[bytes], None], watch: JobWatcher | None = None) -> None: ...


class Agent:
    def __init__(
        self, channel: Channel, is_remote: bool = False, is_suspended: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """A silent agent is waited for as long as `is_suspended` says so."""
        self.channel, self._is_suspended = channel, is_suspended
        self._is_remote = is_remote  # a remote agent ends by itself unless it hears from us
        self.lost: str | None = None  # why, once it is
        self._jobs: dict[int, RunningJob] = {}
        self._numbers = count(1)
        self._lines = Lines()
        self._stderr = b""
        self._greeted = asyncio.Event()
        self._ended = asyncio.Event()
        self._silent_for = 0

    async def run(self, job: Job, on_line: Callable[[bytes], None], watch: JobWatcher | None = None) -> None:
        """Returns when the job's last process is gone, also when it is cancelled. `watch` runs beside the job."""
        await self.wait_for(self.start(job, on_line), watch)

    def start(self, job: Job, on_line: Callable[[bytes], None]) -> RunningJob:
        self._check()
        running = RunningJob(next(self._numbers), self.channel, on_line)
        self._jobs[running.number] = running
        with suppress(OSError):  # the reader will tell why
            self.channel.send(f"{running.number} {json.dumps(job)}\n".encode())
        return running

    async def wait_for(self, running: RunningJob, watch: JobWatcher | None = None) -> None:
        watcher = watch and asyncio.create_task(watch(running))
        try:
            await running.closed.wait()
        except asyncio.CancelledError:
            running.stop("cancelled")
            with suppress(TimeoutError):
                await asyncio.wait_for(running.closed.wait(), CANCEL_SECONDS)
            raise
        finally:
            if watcher:
                watcher.cancel()
        if running.number in self._jobs:
            self._check()

    async def wait_until_lost(self) -> None:
        await self._ended.wait()

    def _check(self) -> None:
        if self.lost:
            raise Unavailable(self.lost)

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        """Hands the channel's output to the loop, from a thread.

        It waits for the loop, or many agents would fill our memory. Not for ever: the loop may be writing to us.
        """
        with suppress(RuntimeError):  # the loop is closed
            with suppress(OSError, ValueError):
                for stream, data in self.channel.receive():
                    is_taken = threading.Event()
                    loop.call_soon_threadsafe(self._take, stream, data)
                    loop.call_soon_threadsafe(is_taken.set)
                    is_taken.wait(TURN_SECONDS)
            loop.call_soon_threadsafe(self._end)

    def _take(self, stream: int, data: bytes) -> None:
        self._silent_for = 0
        if stream == 2:
            self._stderr = (self._stderr + data)[-2000:]
            return
        for line in self._lines.feed(data):
            number, _, rest = line.partition(b" ")
            if line.endswith(b"0 alive"):  # an image's start-up files may print before it
                self._greeted.set()
                continue
            running = self._jobs.get(int(number)) if number.isdigit() else None
            if running is None:
                continue
            if rest == b"closed":
                self._jobs.pop(running.number).closed.set()
            else:
                running.on_line(rest)

    def _end(self) -> None:
        stderr = self._stderr.decode(errors="replace").strip()
        self.lost = self.lost or self.channel.explain_loss(stderr, self._greeted.is_set())
        for event in (self._greeted, self._ended, *(running.closed for running in self._jobs.values())):
            event.set()

    async def _watch_silence(self) -> None:
        while True:
            if self._silent_for < self._silence_limit():
                await asyncio.sleep(1)
                self._silent_for += 1
                if self._is_remote:
                    with suppress(OSError, ValueError):
                        self.channel.send(b"0 alive\n")
            elif self._is_suspended and await self._is_suspended():
                await asyncio.sleep(SUSPENDED_SECONDS)
            elif self._silent_for:  # it may have spoken while we asked
                break
        self._stderr = f"it has not answered for {self._silence_limit()} s".encode()
        self._end()

    def _silence_limit(self) -> int:
        return SILENCE_SECONDS if self._greeted.is_set() else self.channel.start_seconds

    @asynccontextmanager
    async def connected(self) -> AsyncIterator["Agent"]:
        connecting = in_thread(self.channel.connect)
        watchdog = None
        try:
            await asyncio.shield(connecting)
            threading.Thread(target=self._read, args=(asyncio.get_running_loop(),), daemon=True).start()
            watchdog = asyncio.create_task(self._watch_silence())
            await self._greeted.wait()
            self._check()
            yield self
        finally:
            await asyncio.wait([connecting], timeout=1.5)
            self.channel.hang_up()
            if watchdog:
                watchdog.cancel()
            task = asyncio.current_task()
            await asyncio.wait([in_thread(self.channel.dispose)], timeout=2.5 if task and task.cancelling() else 15)
