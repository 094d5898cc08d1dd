"""One process that the program has started, with its log."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field

from ..events import SPAWNER, InnerProcess, Wait
from ..output.logs import Log

KEPT_OUTPUT = 1 << 16  # bytes, in which its trace is looked for


@dataclass(eq=False)
class Process:
    id: str
    pid: int
    rank: int  # the launch's own, from which it descends
    started: float  # Unix time
    parent: int = 0
    program: str = ""
    starter: str = ""
    group: int | None = None
    number: int | None = None
    test: str | None = None
    is_shared: bool = False
    is_inner: bool = True  # otherwise it is one of the launch's own ranks, or runs the tests of one
    is_python: bool = False
    ended_at: float | None = None
    ended_in: str | None = None
    status: int | None = None
    is_awaited: bool = False  # so its parent knows of its end
    is_killed: bool = False
    failed_at: float | None = None  # if it has not gone on since
    wait: Wait | None = None
    terminal: int | None = None  # our copy of its end of that, which keeps the terminal open
    log: Log | None = None
    output: bytes = b""  # the end of it
    log_name: str | None = None
    tail: str = ""
    told: InnerProcess | None = field(default=None, repr=False)

    @property
    def is_alive(self) -> bool:
        return self.ended_at is None

    @property
    def is_of_mpi(self) -> bool:
        return self.starter in ("mpiexec", SPAWNER)

    @property
    def is_spawned(self) -> bool:
        return self.starter == SPAWNER

    def close_terminal(self) -> None:
        if self.terminal is not None:
            with suppress(OSError):
                os.close(self.terminal)
            self.terminal = None

    def as_event(self) -> InnerProcess:
        return InnerProcess(
            event="inner-process",
            id=self.id,
            rank=self.rank,
            group=self.group,
            number=self.number,
            starter=self.starter,
            program=self.program,
            test=self.test,
            is_shared=self.is_shared,
            has_ended=not self.is_alive,
            ended_in=self.ended_in,
            ended_at=self.ended_at,
            status=self.status,
            is_killed=self.is_killed,
            is_idle=self.is_alive and self.failed_at is not None,
            log=self.log_name,
            tail=self.tail,
        )
