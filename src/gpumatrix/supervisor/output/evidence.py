"""Gathers from the logs what explains a failure: each test's own output, and the traces of crashes."""

from __future__ import annotations

import glob
import os
from typing import Iterator

from ..events import Excerpt, LogClosed, Trace
from ..protocol import seats_of
from ..ranks.tracker import Ranks
from .logs import Log, last_lines
from .traces import TraceReader, without_traces

LINES = 15


def of_log(log: Log, rank: int | None, ranks: Ranks, env: dict[str, str]) -> Iterator[LogClosed | Excerpt | Trace]:
    """Closes it. Only a job that went wrong has its logs read again."""
    if rank == ranks.own[0]:
        log.write(_dumps(ranks.scratch, "crash-*"))
    log.close()
    went_wrong = ranks.any_ended_badly or ranks.reporting.had_trouble or ranks.job["debugged"] is not None
    text = log.text() if went_wrong else ""
    tail = _tail(text, ranks) if went_wrong else "\n".join(log.last_lines(LINES))
    closed = LogClosed(event="log", rank=rank, file=os.path.basename(log.path), tail=tail, counts=log.counts)
    if rank is None and 0 not in ranks.own:
        if not os.path.getsize(log.path):  # a daemon seldom says anything
            os.unlink(log.path)
            return
        closed["node"] = seats_of(ranks.job)[ranks.job["spread"]["here"]]["node"]
    yield closed
    if ranks.reporting.listener and rank is not None:
        for test in ranks.reporting.troubled_tests(rank):
            if (own := ranks.reporting.listener.own_output(text, test)) is not None:
                yield Excerpt(event="excerpt", rank=rank, test=test, text=_tail(own, ranks))
    is_debugged = rank is not None and rank == ranks.job["debugged"]
    dump = _dumps(ranks.scratch, "python-*").decode(errors="backslashreplace") if is_debugged else ""
    is_wrapped = ranks.job["wrappers"] or ranks.job["checking"]
    pid = None if rank is None or is_wrapped else ranks.pids.get(rank)
    yield from TraceReader(ranks.job, env).read(text, rank, pid, dump)


def _tail(text: str, ranks: Ranks) -> str:
    text = without_traces(text[-(1 << 18) :])
    if ranks.reporting.listener:
        text = ranks.reporting.listener.banners.sub("", text)
    return "\n".join(last_lines(text, LINES))


def _dumps(scratch: str, pattern: str) -> bytes:
    """Those of these files into which Python has written its stacks."""
    content = b""
    for path in glob.glob(f"{glob.escape(scratch)}/{pattern}"):
        with open(path, "rb") as file:
            text = file.read()
        content += text if b"most recent call first" in text else b""
    return content
