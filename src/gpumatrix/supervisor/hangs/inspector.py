"""Looks at the ranks of one node when a StallWatch asks: takes their stacks, or proves them blocked."""

from __future__ import annotations

import glob
from contextlib import closing
from functools import partial
from typing import Any, Callable, Generator, get_args

from .. import processes
from ..inner.registry import InnerProcesses
from ..launchers import LAUNCHERS
from ..nodes.peers import Message, Peers
from ..ranks.tracker import Ranks
from . import deadlock, stacks
from .stalls import BLOCKED, LEAVING, MOVING, StallQuestion

MOST_TRAFFIC = 10 << 20  # bytes during a proof. With more, a call that has not returned may be a long transfer.


class RankInspector:
    def __init__(self, ranks: Ranks, inner: InnerProcesses, env: dict[str, str]) -> None:
        self._ranks, self._inner, self._env = ranks, inner, env
        self._has_all_ranks = len(ranks.own) == ranks.count
        self._look: Generator[None, None, None] | None = None
        self._state = MOVING

    def serve(self, peers: Peers) -> None:
        """Answers the StallWatch of a cluster's controller from now on."""

        def on_question(message: Message) -> None:
            self._begin(message["what"], partial(peers.answer, message))

        for question in get_args(StallQuestion):
            peers.on(question, on_question)
        peers.on("release", lambda _: self.end_look())

    def ask(self, question: StallQuestion) -> Generator[None, None, list[Any]]:
        """Answers the StallWatch of a single host."""
        answers: list[Any] = []
        self._begin(question, answers.append)
        while not answers:
            yield None
        return answers

    @property
    def is_looking(self) -> bool:
        return self._look is not None

    def step(self) -> None:
        if self._look and next(self._look, True):
            self.end_look()

    def end_look(self) -> None:
        if self._look:
            self._look.close()
        self._look, self._state = None, MOVING

    def _begin(self, question: StallQuestion, answer: Callable[[Any], None]) -> None:
        if question == "still-blocked":
            self.step()
            answer(self._state if self._ranks.are_alone() else MOVING)
            return
        self.end_look()
        if question == "gone":
            answer(len(self._ranks.pids) == len(self._ranks.own) and not self._ranks.living_pids())
        elif question == "joining":
            self._look = self._find_joining(answer)
        else:
            self._look = self._take_stacks(answer) if question == "stacks" else self._prove_blocked(answer)

    def _find_joining(self, answer: Callable[[Any], None]) -> Generator[None, None, None]:
        """Answers whether a rank is in MPI_Init. A job that a rank has started by itself does not count."""
        launcher, ranks = LAUNCHERS[str(self._ranks.job["launcher"])], self._ranks.processes()
        with_mpi = [
            pid for pid in ranks if ranks[pid] is not None and launcher.library.search(processes.read(pid, "maps"))
        ]
        pids = [pid for pid in with_mpi if not stacks.has_ancestor(pid, ranks)]
        threads = yield from stacks.native_threads(pids, self._ranks.scratch, self._env)
        calls = {launcher.call_of(frame.function) for pid in pids if pid in threads for frame in threads[pid].frames}
        answer(not calls.isdisjoint(launcher.first_calls))

    def _take_stacks(self, answer: Callable[[Any], None]) -> Generator[None, None, None]:
        answer(
            (yield from stacks.sample(self._ranks.processes(), self._inner.numbers(), self._ranks.scratch, self._env))
        )

    def _prove_blocked(self, answer: Callable[[Any], None]) -> Generator[None, None, None]:
        """Goes on watching after its answer, because the other nodes' proofs may end later."""
        traffic_before = self._traffic()
        with closing(self._states()) as states:
            for state in states:
                if state and self._state == MOVING:
                    if self._traffic() - traffic_before > MOST_TRAFFIC:
                        break
                    self._state = state
                    answer(state)
                yield None
        if self._state == MOVING:
            answer(MOVING)

    def _states(self) -> Generator[str | None, None, None]:
        """Yields None while the proof is under way, and then the ranks' state until one of them may have moved."""
        ranks, launcher = self._ranks, LAUNCHERS[str(self._ranks.job["launcher"])]
        if not ranks.are_alone():
            return
        if not (pids := ranks.living_pids()):
            while True:
                yield LEAVING
        with closing(deadlock.watch(pids, ranks.job, launcher, ranks.scratch, self._env, self._has_all_ranks)) as watch:
            for calls in watch:
                if calls is None:
                    yield None
                else:
                    yield LEAVING if calls == {launcher.last_call} else BLOCKED

    def _traffic(self) -> int:
        """The bytes that the node has sent and received so far, for any program."""
        if self._has_all_ranks:
            return 0
        devices = [line.replace(":", " ").split() for line in processes.read("self", "net/dev").splitlines()[2:]]
        tcp_bytes = sum(int(fields[1]) + int(fields[9]) for fields in devices if fields[0] != "lo")
        rdma_counters = glob.glob("/sys/class/infiniband/*/ports/*/counters/port_*_data")  # in words of four bytes
        counts = (stacks.read_output(path).strip() for path in rdma_counters)
        return tcp_bytes + 4 * sum(int(count) for count in counts if count.isdigit())
