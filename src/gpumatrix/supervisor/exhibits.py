"""Gathers from the closed logs what explains a failure: each test's own output, and the traces of crashes."""

from __future__ import annotations

import glob
import os
from typing import Iterator

from .events import Excerpt, LogClosed, Trace
from .logs import Log, last_lines
from .ranks import Ranks
from .traces import TraceReader, without_traces

LINES = 15


def of_log(log: Log, rank: int | None, ranks: Ranks, env: dict[str, str]) -> Iterator[LogClosed | Excerpt | Trace]:
    """Only a job that went wrong has its logs read again."""
    went_wrong = ranks.had_trouble or ranks.job["debugged"] is not None
    text = log.text() if went_wrong else ""
    tail = _tail(text) if went_wrong else "\n".join(log.last_lines(LINES))
    yield LogClosed(event="log", rank=rank, file=os.path.basename(log.path), tail=tail, counts=log.counts)
    if ranks.listener and rank is not None:
        for test in ranks.troubled_tests(rank):
            if (own := ranks.listener.own_output(text, test)) is not None:
                yield Excerpt(event="excerpt", rank=rank, test=test, text=_tail(own))
    is_debugged = rank is not None and rank == ranks.job["debugged"]
    dump = _python_dumps(ranks.scratch) if is_debugged else ""
    yield from TraceReader(ranks.job, env).read(text, rank, None if rank is None else ranks.pids.get(rank), dump)


def _tail(text: str) -> str:
    return "\n".join(last_lines(without_traces(text[-(1 << 18) :]), LINES))


def _python_dumps(scratch: str) -> str:
    text = ""
    for path in glob.glob(f"{glob.escape(scratch)}/python-*"):
        with open(path, errors="backslashreplace") as file:
            text += file.read()
    return text
