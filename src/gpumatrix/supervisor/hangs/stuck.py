"""Proves that a test waits for ever for processes that it has started. Whatever is in doubt counts as alive."""

from __future__ import annotations

import os
import re
import time
from contextlib import closing
from typing import Generator

from .. import processes, sleep
from ..events import InnerStuck
from ..inner.process import Process
from ..inner.registry import InnerProcesses
from ..launchers import HELPERS, LAUNCHERS
from ..protocol import SHORT_WAIT_SECONDS
from ..ranks.tracker import Ranks
from . import deadlock
from .stacks import ONLY_STARTS
from .stalls import FIRST_LOOK_SECONDS, LONGEST_INTERVAL_SECONDS

AFTER_FAILURE_SECONDS = 1  # until the first look
WATCH_SECONDS = 8
AFTER_FAILURE_SCALE = 0.6  # of the watch for a deadlock in MPI, which has no other evidence
MOST_LOAD = 0.1  # of a processor, for a process that does nothing
_Proof = Generator[None, None, bool]


class StuckWatch:
    def __init__(self, ranks: Ranks, inner: InnerProcesses, env: dict[str, str]) -> None:
        self._ranks, self._job, self._inner, self._env = ranks, ranks.job, inner, env
        self._scale = self._job["wait_scale"]
        self._looks: dict[int, Generator[None, None, None]] = {}  # by rank
        self._progress = 0.0
        self.is_looking = False

    def step(self) -> None:
        """Does a little, and never waits."""
        if self._ranks.last_progress > self._progress:
            self.close()
            self._progress = self._ranks.last_progress
        if time.monotonic() - self._progress < AFTER_FAILURE_SECONDS or self._job["sanitizer"]:
            return
        for rank in self._ranks.own:
            next(self._looks.setdefault(rank, self._watch(rank)))

    def close(self) -> None:
        for look in self._looks.values():
            look.close()
        self._looks, self.is_looking = {}, False

    def _watch(self, rank: int) -> Generator[None, None, None]:
        """Looks soon after each failure, and otherwise at growing intervals."""
        interval = FIRST_LOOK_SECONDS * self._scale
        seen: set[Process] = set()
        next_look = self._progress + interval
        while True:
            failed = self._inner.failed_in_this_test(rank)
            waiting = [each for each in self._inner.living() if each.rank == rank and each.wait]
            if not seen.issuperset([*failed, *waiting]):
                seen.update(failed, waiting)
                interval, next_look = 2 * self._scale, time.monotonic() + AFTER_FAILURE_SECONDS
            if time.monotonic() < next_look:
                yield None
                continue
            self.is_looking = True
            is_stuck = yield from self._is_stuck(rank, failed, waiting)
            self.is_looking = False
            if is_stuck:
                self._ranks.emit.send(InnerStuck(event="inner-stuck", rank=rank, is_deadlock=not failed))
            next_look, interval = time.monotonic() + interval, min(2 * interval, LONGEST_INTERVAL_SECONDS)

    def _is_stuck(self, rank: int, failed: list[Process], waiting: list[Process]) -> _Proof:
        # A parent that has seen a plain child end is in control.
        missed = [each for each in failed if each.group is not None or not each.is_awaited]
        for group in self._mpi_groups(rank):
            if (yield from self._is_blocked_in_mpi(rank, group, missed)):
                return True
        if not missed and not waiting:
            return False
        has_lost_a_server = any(each.is_shared and not each.is_alive and not each.is_awaited for each in missed)
        is_stuck = yield from self._all_sleep(rank, waiting, may_poll=has_lost_a_server)
        return is_stuck and all(each.failed_at for each in missed) and all(each.wait for each in waiting)

    def _family(self, rank: int) -> list[int]:
        """The rank's own processes and its workers, without those that only start others."""
        workers = {each.pid for each in self._inner.living() if each.rank == rank}
        pids = [pid for pid, owner in self._ranks.processes().items() if owner == rank or pid in workers]
        return [pid for pid in pids if processes.program(pid) not in (None, *HELPERS) and not self._only_starts(pid)]

    def _only_starts(self, pid: int) -> bool:
        has_workers = any(each.parent == pid and each.starter == "torchrun" for each in self._inner.living())
        return has_workers or bool(ONLY_STARTS.search(processes.read(pid, "cmdline")))

    def _all_sleep(self, rank: int, waiting: list[Process], may_poll: bool) -> _Proof:
        """Whether no process has anything to wake it. With `may_poll`, they may go on asking a server that is gone."""
        family = self._family(rank)
        blocked = {each.pid for each in waiting if each.wait and each.wait["is_blocked"]}
        sleepers = [pid for pid in family if pid not in blocked]
        before = {pid: (sleep.wake_ups(pid, pid), sleep.cpu_seconds(pid)) for pid in sleepers}
        refused = _refused_connections()
        seconds = WATCH_SECONDS * self._scale
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if not may_poll and not all(sleep.seconds_left(pid, pid) > SHORT_WAIT_SECONDS for pid in sleepers):
                return False
            yield None
        if self._has_a_waker(family, since=time.time() - seconds):
            return False
        may_poll = may_poll and _refused_connections() > refused
        for pid, (wake_ups, cpu_seconds) in before.items():
            has_woken = sleep.wake_ups(pid, pid) > wake_ups + may_poll
            if sleep.cpu_seconds(pid) - cpu_seconds > MOST_LOAD * seconds or (has_woken and not may_poll):
                return False
            if not has_woken and sleep.seconds_left(pid, pid) <= SHORT_WAIT_SECONDS:
                return False
            limits = (sleep.seconds_left(pid, each) for each in processes.threads(pid) if each != pid or not has_woken)
            if any(sleep.POLLING_SECONDS < limit <= SHORT_WAIT_SECONDS for limit in limits):
                return False
        return bool(family) and self._family(rank) == family

    def _has_a_waker(self, family: list[int], since: float) -> bool:
        """Whether a thread of the test's own is at work or soon will be, or an alarm is near."""
        path = f"{self._ranks.scratch}/inner/wakers"
        if not os.path.exists(path):
            return False
        with open(path) as file:
            wakers = {(kind, float(value)) for kind, value in re.findall(r"(\w+) (\S+)\n", file.read())}
        threads = ((pid, each) for pid in family for each in processes.threads(pid) if ("thread", each) in wakers)
        alarms = (clock for kind, clock in wakers if kind == "alarm")
        return any(sleep.seconds_left(*thread) <= SHORT_WAIT_SECONDS for thread in threads) or any(
            since < clock < time.time() + SHORT_WAIT_SECONDS for clock in alarms
        )

    def _mpi_groups(self, rank: int) -> list[list[Process]]:
        groups: dict[int | None, list[Process]] = {}
        for each in self._inner.living():
            if each.rank == rank and each.is_of_mpi:
                groups.setdefault(each.group, []).append(each)
        return list(groups.values())

    def _is_blocked_in_mpi(self, rank: int, group: list[Process], failed: list[Process]) -> _Proof:
        """The ranks of mpiexec hear only from each other. Spawned ones also hear from their parent."""
        if not self._job["launcher"]:
            return False
        idle = [each for each in group if each in failed and each.is_spawned]
        pids = [each.pid for each in group if each not in idle]
        family = self._family(rank)
        if any(processes.parent(pid) in pids for pid in family):
            return False
        asleep = []
        if group[0].is_spawned:
            others = [pid for pid in family if all(each.pid != pid for each in group)]
            asleep = [pid for pid in others if sleep.seconds_left(pid, pid) > SHORT_WAIT_SECONDS]
            pids += [pid for pid in others if pid not in asleep]
            if self._ranks.count > 1:
                return False
        before = [sleep.wake_ups(pid, pid) for pid in asleep]
        launcher = LAUNCHERS[self._job["launcher"]]
        scratch = f"{self._ranks.scratch}/inner"
        job = self._job.copy()
        job["wait_scale"] *= AFTER_FAILURE_SCALE if failed else 1
        with closing(deadlock.watch(pids, job, launcher, scratch, self._env, not idle)) as watch:
            for calls in watch if pids else ():
                if calls:
                    return before == [sleep.wake_ups(pid, pid) for pid in asleep] and all(
                        each.failed_at for each in idle
                    )
                yield None
        return False


def _refused_connections() -> int:
    """How many attempts to connect over TCP have failed in this network."""
    rows = [line.split() for line in processes.read(os.getpid(), "net/snmp").splitlines() if line.startswith("Tcp:")]
    return int(dict(zip(*rows)).get("AttemptFails", 0))
