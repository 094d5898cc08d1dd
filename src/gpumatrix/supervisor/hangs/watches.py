"""Runs all that looks at a launch's processes while it lasts."""

from __future__ import annotations

from ..inner.registry import InnerProcesses
from ..nodes.peers import Peers
from ..protocol import STEP
from ..ranks.scanner import INTERVAL, ProcessScanner
from ..ranks.tracker import Ranks
from . import nccl
from .inspector import RankInspector
from .stalls import StallWatch
from .stuck import StuckWatch

IDLE_INTERVAL = 0.25  # seconds


class Watches:
    def __init__(
        self, ranks: Ranks, inner: InnerProcesses, peers: Peers | None, env: dict[str, str], launch_env: dict[str, str]
    ) -> None:
        job = ranks.job
        self._ranks, self._inner = ranks, inner
        self._scanner = ProcessScanner(ranks)
        self._inspector = RankInspector(ranks, inner, env)
        self._stalls = None if peers else StallWatch(job, self._inspector, ranks.emit.send)
        if peers:  # the controller has the StallWatch for all nodes
            self._inspector.serve(peers)
        self._stuck = StuckWatch(ranks, inner, env)
        port = launch_env.get(nccl.VARIABLE, "").rpartition(":")[2] if nccl.VARIABLE not in env else ""
        self._nccl = nccl.NcclWatch(int(port), job["wait_scale"], self._rank_of) if port and 0 in ranks.own else None

    @property
    def interval(self) -> float:
        """The seconds until the next step is due."""
        is_looking = self._inspector.is_looking or self._scanner.is_looking or self._stuck.is_looking
        return INTERVAL if is_looking and self._ranks.job["framework"] != STEP else IDLE_INTERVAL

    def step(self) -> None:
        """Does a little, and never waits."""
        self._scanner.step()
        self._inspector.step()
        if self._stalls:
            self._stalls.step(self._ranks.last_progress)
        if self._ranks.job["debugged_rank"] is None:
            self._stuck.step()
        if self._nccl and (mismatch := self._nccl.step(self._ranks.last_progress)):
            self._ranks.emit.send(mismatch)

    def close(self) -> None:
        self._inspector.end_look()
        self._stuck.close()

    def _rank_of(self, pid: int) -> int | None:
        inner = self._inner.numbers()
        return inner[pid] if pid in inner else self._ranks.processes().get(pid)
