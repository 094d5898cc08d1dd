"""Looks at this node's ranks when the controller asks, which alone knows whether any node makes progress."""

from __future__ import annotations

import glob
from contextlib import closing
from typing import Generator

from .. import processes
from ..launchers import LAUNCHERS
from ..nodes.peers import Message, Peers
from ..ranks.tracker import Ranks
from . import deadlock, stacks

MOST_TRAFFIC = 10 << 20  # bytes during a proof. With more, a call that has not returned may be a long transfer.
MOVING, BLOCKED, LEAVING = "moving", "blocked", "leaving"  # the last: its ranks are in MPI's last call, or gone


class NodeLooks:
    """It stands in for a StallWatch."""

    def __init__(self, ranks: Ranks, env: dict[str, str], peers: Peers) -> None:
        self._ranks, self._env, self._peers = ranks, env, peers
        self._look: Generator[None, None, None] | None = None
        self._state = MOVING
        peers.on("where", lambda question: self._begin(self._telling_where(question)))
        peers.on("blocked", lambda question: self._begin(self._proving(question)))
        peers.on("still-blocked", self._confirm)
        peers.on("release", lambda _: self.close())

    @property
    def is_looking(self) -> bool:
        return self._look is not None

    def step(self) -> None:
        if self._look and next(self._look, True):
            self.close()

    def close(self) -> None:
        if self._look:
            self._look.close()
        self._look, self._state = None, MOVING

    def _begin(self, look: Generator[None, None, None]) -> None:
        self.close()
        self._look = look

    def _telling_where(self, question: Message) -> Generator[None, None, None]:
        found = yield from stacks.glance_at_all(self._ranks.processes(), self._ranks.scratch, self._env)
        self._peers.answer(question, found)

    def _proving(self, question: Message) -> Generator[None, None, None]:
        """Once it has answered, it goes on watching: the other nodes' proofs may end later."""
        traffic_before = self._traffic()
        with closing(self._states()) as states:
            for state in states:
                if state and self._state == MOVING:
                    if self._traffic() - traffic_before > MOST_TRAFFIC:
                        break
                    self._state = state
                    self._peers.answer(question, state)
                yield None
        if self._state == MOVING:
            self._peers.answer(question, MOVING)

    def _states(self) -> Generator[str | None, None, None]:
        """None while the proof is under way. It ends when a rank may have moved."""
        ranks, launcher = self._ranks, LAUNCHERS[str(self._ranks.job["launcher"])]
        if not ranks.are_alone():
            return
        if not (pids := ranks.lone_pids()):
            while True:
                yield LEAVING
        with closing(
            deadlock.watch(pids, launcher, ranks.scratch, self._env, ranks.job["wait_scale"], even_at_the_end=True)
        ) as watch:
            for calls in watch:
                yield None if calls is None else LEAVING if calls == {launcher.last_call} else BLOCKED

    def _confirm(self, question: Message) -> None:
        self.step()
        self._peers.answer(question, self._state if self._ranks.are_alone() else MOVING)

    def _traffic(self) -> int:
        """The bytes that the node has sent and received so far, for any program."""
        if len(self._ranks.own) == self._ranks.count:
            return 0
        devices = [line.replace(":", " ").split() for line in processes.read("self", "net/dev").splitlines()[2:]]
        of_tcp = sum(int(fields[1]) + int(fields[9]) for fields in devices if fields[0] != "lo")
        of_rdma = glob.glob("/sys/class/infiniband/*/ports/*/counters/port_*_data")  # in words of four bytes
        return of_tcp + 4 * sum(map(_counter, of_rdma))


def _counter(path: str) -> int:
    text = stacks.read_output(path).strip()
    return int(text) if text.isdigit() else 0
