"""Asks NCCL's RAS service, which answers even while the kernels hang, whether the ranks' collectives differ."""

from __future__ import annotations

import re
import socket
import time
from contextlib import suppress
from itertools import permutations
from typing import Callable, Generator, Mapping, NamedTuple

from ..events import NcclMismatch
from ..plugin import gpumatrix_ports
from ..protocol import Job

VARIABLE = "NCCL_RAS_ADDR"
FIRST_LOOK_SECONDS = 5  # each interval is twice the last
LONGEST_INTERVAL_SECONDS = 60
CONFIRMING_SECONDS = 2
ANSWER_SECONDS = 15
_OTHERS = -1  # stands for the ranks of the majority, which a large communicator does not list
_COMMUNICATOR = re.compile(r"^#\d+-\d+ \(\w+\) MISMATCH\n((?:(?:  .*)?\n)*)", re.MULTILINE)
_KIND = re.compile(r"ranks have different (\w+) operation counts\n((?:  .*\n)*)")
_COUNT = re.compile(r"launched (?:up to operation (\d+)|any operations)")
_RANK = re.compile(r"Rank (\d+) .* process (\d+)")


class Communicator(NamedTuple):
    counts: dict[str, dict[int, int]]  # by the kind of collective, where they differ, and by its own ranks
    pids: dict[int, int]


def variables(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """Gives the service a port of its own, since by default the first job on a host answers for all."""
    return {VARIABLE: f"127.0.0.1:{gpumatrix_ports.reserve()}"} if job["on_gpu"] and VARIABLE not in env else {}


class NcclWatch:
    def __init__(self, port: int, scale: float, name: Callable[[int], int | None]) -> None:
        """`name` gives a process's rank by its pid."""
        self._port, self._scale, self._name = port, scale, name
        self._progress = 0.0
        self._look = self._watch()

    def step(self, last_progress: float) -> NcclMismatch | None:
        """Does a little, and never waits."""
        if last_progress > self._progress:
            self._look.close()
            self._progress, self._look = last_progress, self._watch()
        return next(self._look)

    def _watch(self) -> Generator[NcclMismatch | None, None, None]:
        interval = FIRST_LOOK_SECONDS * self._scale
        while True:
            yield from _pause(interval)
            interval = min(2 * interval, LONGEST_INTERVAL_SECONDS)
            communicators = counts_in((yield from self._ask()))
            if not (found := list(filter(None, (mismatch_in(each, self._name) for each in communicators)))):
                continue
            yield from _pause(CONFIRMING_SECONDS * self._scale)
            if counts_in((yield from self._ask())) == communicators:  # the ranks were not asked at the same moment
                yield from found

    def _ask(self) -> Generator[None, None, str]:
        answer, deadline = b"", time.monotonic() + ANSWER_SECONDS
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port), timeout=1) as connection:
            connection.sendall(b"VERBOSE STATUS\n")
            connection.setblocking(False)
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    while more := connection.recv(1 << 16):
                        answer += more
                    return answer.decode(errors="replace")
                yield None
        return ""


def mismatch_in(communicator: Communicator, name: Callable[[int], int | None]) -> NcclMismatch | None:
    """Two ranks that are each ahead of the other have parted. One that is only behind may be slow."""
    ahead: dict[tuple[int, int], str] = {}  # in which kind the first rank is ahead of the second
    for one, other in permutations([*communicator.pids, _OTHERS], 2):
        for kind, counts in communicator.counts.items():
            first, second = (counts.get(rank, counts.get(_OTHERS)) for rank in (one, other))
            if first is not None and second is not None and first > second:
                ahead.setdefault((one, other), kind)
    for one, other in sorted(ahead, key=lambda pair: (pair[::-1] not in ahead, pair))[:1]:
        first_rank, second_rank = (name(communicator.pids.get(rank, 0)) for rank in (one, other))
        return NcclMismatch(
            event="nccl-mismatch",
            ranks=(first_rank, second_rank),
            calls=(ahead[one, other], ahead.get((other, one))),
        )
    return None


def counts_in(status: str) -> list[Communicator]:
    communicators = []
    for text in _COMMUNICATOR.findall(status):
        communicator = Communicator({}, {})
        for kind, lines in _KIND.findall(text):
            counts = communicator.counts[kind] = {}
            unlisted: list[int] = []
            for line in lines.splitlines():
                if launched := _COUNT.search(line):
                    unlisted.append(count := int(launched[1] or 0))
                if rank := _RANK.search(line):
                    counts[int(rank[1])], communicator.pids[int(rank[1])] = count, int(rank[2])
                    unlisted = [each for each in unlisted if each != count]
            counts.update({_OTHERS: unlisted[0]} if len(unlisted) == 1 else {})
        communicators.append(communicator)
    return communicators


def _pause(seconds: float) -> Generator[None, None, None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield None
