"""Runs one launch on the agents of its nodes, keeps their supervisors in step, and merges their events."""

import asyncio
import heapq
import json
import os
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from gpumatrix.runtime.agent import Agent, JobControls, JobWatcher, RunningJob
from gpumatrix.supervisor.events import Deadlocked, Event, StackSnapshot
from gpumatrix.supervisor.hangs.stalls import StallQuestion, StallWatch
from gpumatrix.supervisor.nodes.peers import Message
from gpumatrix.supervisor.protocol import Job, own_ranks

TICK = 0.25  # seconds between two looks at the ranks' progress
LOOKING_TICK = 0.02  # the same, while the nodes' answers are awaited
_NAME_STARTS = len(b'{"event": "')
_PROGRESS = frozenset({b"rank-started", b"tests-started", b"test-started", b"test-ended"})
# What any rank has said before one of these must come first, so that the first failure does. Higher ones come later.
_ENDINGS = {b"rank-taken-down": 1, b"rank-ended": 1, b"launcher-ended": 2, b"stopping": 3}


class MultiNodeJob(JobControls):
    """A job on several nodes, with the events and the controls of a job on one host."""

    def __init__(self, job: Job, agents: Sequence[Agent], on_line: Callable[[bytes], None]) -> None:
        """Takes one agent for each of the job's nodes."""
        self._job, self._agents = job, agents
        self._names = [share["node"] for share in job["placement"]["shares"]]
        self._merger = Merger(self._names, on_line, self._on_message, self._on_ending)
        self._node_jobs: list[RunningJob] = []
        self._ids = count()
        self._questions: dict[tuple[int, int], asyncio.Future[Any]] = {}  # by node and id
        self._closed: set[int] = set()
        self._done: set[int] = set()
        self._is_stopping = False
        self._has_new_ending = asyncio.Event()
        self._prompt_node = 0

    async def run(self, watch: JobWatcher | None) -> None:
        """Raises an ExceptionGroup where an agent is lost. The other nodes have then ended their ranks."""
        token = f"j{os.urandom(4).hex()}"
        try:
            async with asyncio.TaskGroup() as tasks:
                node_jobs = [tasks.create_task(self._run_on_node(node, token)) for node in range(len(self._agents))]
                await asyncio.sleep(0)  # in which they start
                helpers = [self._begin(), self._order_endings(), *([watch(self)] if watch else [])]
                beside = [tasks.create_task(each) for each in helpers]
                await asyncio.wait(node_jobs)
                for task in beside:
                    task.cancel()
        finally:
            self._merger.finish()

    def request(self, request: str) -> None:
        verb, _, _ = request.partition(" ")
        if verb == "stop":  # the first node knows whether the launcher still runs. The others follow its event.
            self._node_jobs[0].request(request)
        elif verb in ("type", "size"):
            self._node_jobs[self._prompt_node].request(request)
        else:
            for node_job in self._node_jobs:
                node_job.request(request)

    async def _run_on_node(self, node: int, token: str) -> None:
        job = self._job.copy()
        job["placement"] = {**job["placement"], "node_index": node, "token": token}
        if node:  # the first reads the JUnit files, and so holds their lock
            job["junit"], job["locks"] = [], [(path, alone) for path, alone in job["locks"] if not alone]
        if job["debugged_rank"] in own_ranks(job):
            self._prompt_node = node
        self._node_jobs.append(running := self._agents[node].start(job, partial(self._merger.feed, node)))
        await self._agents[node].wait_for(running)
        self._on_closed(node)

    def _on_closed(self, node: int) -> None:
        self._closed.add(node)
        for (asked, _), answer in self._questions.items():
            if asked == node and not answer.done():
                answer.set_result(None)
        if node not in self._done:  # its supervisor has failed, or was killed
            self._stop_all("cancelled")

    async def _begin(self) -> None:
        port, *_ = await self._ask_all("ready")
        if not self._closed:
            self._tell_all("go", port=port)
            await self._watch_for_stalls()

    def _on_message(self, node: int, message: Message) -> None:
        match message["what"]:
            case "answer":
                if (answer := self._questions.get((node, message["id"]))) and not answer.done():
                    answer.set_result(message["value"])
            case "daemon":
                self._start_daemon(message)
            case "daemon-ended":
                self._tell(0, **message)
            case "done":
                self._on_done(node)

    def _start_daemon(self, request: Message) -> None:
        """A launcher may drop the domain of a name."""
        for node, name in enumerate(self._names):
            if request["host"] in (name, name.partition(".")[0]):
                self._tell(node, **request)
                return
        complaint = f"gpumatrix: {request['host']} is not among this launch's nodes\n"
        self._tell(0, "daemon-ended", number=request["number"], status=255, complaint=complaint)

    def _on_done(self, node: int) -> None:
        if not self._done and not self._is_stopping:
            self._tell_all("wind-up")
        self._done.add(node)
        if len(self._done) == len(self._node_jobs):
            self._tell_all("finish")

    def _on_ending(self, node: int, event: Message) -> None:
        if event["event"] == "stopping" and not self._is_stopping:
            self._stop_all(event["reason"], but=node)
        self._has_new_ending.set()

    def _stop_all(self, reason: str, but: int | None = None) -> None:
        self._is_stopping = True
        for node, node_job in enumerate(self._node_jobs):
            if node != but:
                node_job.request(f"stop {reason}")

    async def _order_endings(self) -> None:
        """An ending counts once every node has spoken after it. So none that the loss of a node brings about does."""
        while True:
            await self._has_new_ending.wait()
            self._has_new_ending.clear()
            await self._ask_all("ping")
            if not self._has_new_ending.is_set():
                self._merger.release()

    async def _watch_for_stalls(self) -> None:
        started = time.monotonic()

        def report(event: StackSnapshot | Deadlocked) -> None:
            event["t"] = round(time.monotonic() - started, 3)
            self._merger.add(event)

        with closing(StallWatch(self._job, self, report)) as stalls:
            while not self._is_stopping:
                stalls.step(self._merger.last_progress)
                await asyncio.sleep(LOOKING_TICK if stalls.is_looking else TICK)

    def ask(self, question: StallQuestion) -> Generator[None, None, list[Any]]:
        """Passes a question of the StallWatch on to every node's RankInspector."""
        answers = asyncio.create_task(self._ask_all(question))
        try:
            while not answers.done():
                yield None
            return answers.result()
        finally:
            answers.cancel()

    def end_look(self) -> None:
        self._tell_all("release")

    async def _ask_all(self, what: str) -> list[Any]:
        """Every node's answer; None for one whose supervisor has ended."""
        number, loop = next(self._ids), asyncio.get_running_loop()
        answers = [loop.create_future() for _ in self._node_jobs]
        for node, answer in enumerate(answers):
            self._questions[node, number] = answer
            if node in self._closed:
                answer.set_result(None)
        self._tell_all(what, id=number)
        try:
            return await asyncio.gather(*answers)
        finally:
            for node in range(len(answers)):
                del self._questions[node, number]

    def _tell_all(self, what: str, **details: Any) -> None:
        for node in range(len(self._node_jobs)):
            self._tell(node, what, **details)

    def _tell(self, node: int, what: str, **details: Any) -> None:
        self._node_jobs[node].request(f"peer {json.dumps({'what': what, **details})}")


class _Held(NamedTuple):
    lateness: int
    arrival: int
    line: bytes


class Merger:
    """Makes one stream of events out of those of a job's nodes, as if one supervisor had seen all the ranks.

    Most lines pass through unread. Its own last line comes only if the stream of every node was whole.
    `on_ending` hears of each event that must wait for the other nodes. Lines are then held until `release`.
    """

    def __init__(
        self,
        nodes: Sequence[str],
        on_line: Callable[[bytes], None],
        on_message: Callable[[int, Message], None],
        on_ending: Callable[[int, Message], None],
    ) -> None:
        self._nodes, self._on_line, self._on_message, self._on_ending = nodes, on_line, on_message, on_ending
        self.last_progress = 0.0  # when a rank last started, or started or ended a test
        self._checksums = [0] * len(nodes)
        self._whole = [False] * len(nodes)
        self._checksum = 0
        self._held: list[list[_Held]] | None = None  # by node
        self._arrivals = count()
        self._has_stopped = False

    def feed(self, node: int, line: bytes) -> None:
        checksum_before = self._checksums[node]
        self._checksums[node] = zlib.crc32(b"\n", zlib.crc32(line, checksum_before))
        name = line[_NAME_STARTS : line.find(b'"', _NAME_STARTS)]
        self._whole[node] = False
        if name in _PROGRESS:
            self.last_progress = time.monotonic()
        elif name in (b"end", b"peer", b"error") or name in _ENDINGS:
            self._read(node, name, line, checksum_before)
            return
        self._take(node, line)

    def add(self, event: Event) -> None:
        """Adds an event that no single node could tell."""
        self._take(0, json.dumps(event).encode())

    def release(self) -> None:
        held, self._held = self._held or [], None
        for each in heapq.merge(*held):  # it compares only the first of each node, and so keeps their own order
            if each.lateness == _ENDINGS[b"stopping"]:
                if self._has_stopped:
                    continue
                self._has_stopped = True
            self._pass_on(each.line)

    def finish(self) -> None:
        self.release()
        if all(self._whole):
            self._on_line(json.dumps({"event": "end", "checksum": self._checksum}).encode())

    def _read(self, node: int, name: bytes, line: bytes, checksum_before: int) -> None:
        try:
            event = json.loads(line)
        except ValueError:  # its node's checksum will be wrong too
            return
        if name == b"end":
            self._whole[node] = event.get("checksum") == checksum_before
        elif name == b"peer":
            self._on_message(node, event)
        elif name == b"error":
            self._take(node, json.dumps({**event, "text": f"on node {self._nodes[node]}: {event['text']}"}).encode())
        elif len(self._nodes) == 1 or (name == b"rank-ended" and event.get("status") == 0):
            self._take(node, line)
        else:
            self._held = self._held or [[] for _ in self._nodes]
            self._take(node, line, _ENDINGS[name])
            self._on_ending(node, event)

    def _take(self, node: int, line: bytes, lateness: int = 0) -> None:
        if self._held is None:
            self._pass_on(line)
        else:
            self._held[node].append(_Held(lateness, next(self._arrivals), line))

    def _pass_on(self, line: bytes) -> None:
        self._checksum = zlib.crc32(b"\n", zlib.crc32(line, self._checksum))
        self._on_line(line)
