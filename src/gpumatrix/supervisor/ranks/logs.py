"""Keeps a log for each rank and for the launcher, and at the end gathers from them what explains a failure."""

from __future__ import annotations

import glob
import os
import time
from functools import partial
from typing import Iterator

from ..events import Excerpt, LogClosed, LogMarker, MarkerSeen, Progress, Trace
from ..launchers import DEFAULT, LAUNCHERS
from ..loop import Reader
from ..output import endings, fortran, transcript
from ..output.logs import LiveOutput, Log, last_lines, last_text
from ..output.traces import TraceReader, without_traces
from ..protocol import STEP, own_share
from ..sanitizers.findings import Findings
from . import wrapping
from .servers import ServerOutput
from .tracker import RankReaders, Ranks

TAIL_LINES = 15
LAST_BYTES = 1 << 13  # of a log, in which MPI's reason for an abort is looked for


class RankLogs:
    """The logs of a job on this node. The rank None stands for the launcher, or for a step's only process."""

    def __init__(self, ranks: Ranks, env: dict[str, str]) -> None:
        self._ranks, self._job, self._emit, self._env = ranks, ranks.job, ranks.emit, env
        self._is_step = ranks.job["framework"] == STEP
        self._launcher = LAUNCHERS[ranks.job["launcher"] or DEFAULT.name]
        self._trace_reader = TraceReader(ranks.job, env)
        self._logs: dict[int | None, Log] = {}
        self._of_stdout: list[Log] = []
        self._findings: dict[int | None, Findings] = {}
        self._shown = ""  # the last line of a step that was sent as its progress
        self._of_servers: ServerOutput | None = None  # takes all output once the other logs are closed
        self._transcript: transcript.TranscriptWriter | None = None
        if self._job.get("keeps_transcript") and not self._job["list_only"] and not self._job["prompt"]:
            self._transcript = transcript.TranscriptWriter(f"{self._job['log']}/{transcript.FILE}")
        self.later_deadline: float | None = None  # once the output has met `timeout_after_match`
        after_match = self._job.get("timeout_after_match")
        self._watch = transcript.MatchWatch(after_match["patterns"] if after_match else (), self._move_deadline)
        ranks.reporting.between_tests = self._read_report_files

    @property
    def of_launcher(self) -> Log:
        return self._logs[None]

    def open(self, rank: int | None) -> Reader:
        def on_seen(name: LogMarker, line: str) -> None:
            self._emit.send(MarkerSeen(event="seen", name=name, rank=rank, line=line))

        job, reporting, readers = self._job, self._ranks.reporting, []
        if not self._is_step:
            self._findings[rank] = Findings(job, rank, wrapping.sanitizer_of(job, rank), reporting, self._emit)
            readers.append(self._findings[rank].feed)
            readers.append(self._watch.feed)
        if reporting.starts:
            readers.append(reporting.starts.count_summaries)
        if self._transcript and not job.get("parts_stderr"):
            readers.append(partial(self._transcript.feed, rank))
        if rank in job["followed_ranks"]:
            readers.append(LiveOutput(rank, self._emit).feed)
        self._logs[rank] = Log(self._path(rank), job["markers"], reporting.scrubber, on_seen, job["counters"], readers)
        return lambda data: (self._of_servers or self._logs[rank]).write(data)

    def open_rank(self, rank: int) -> RankReaders:
        log = self.open(rank)

        def insert(data: bytes) -> None:
            (self._of_servers.write if self._of_servers else self._logs[rank].insert)(data)

        if not self._job.get("parts_stderr"):
            return RankReaders(log, log, insert)
        stdout = self._open_stdout(rank, log)
        return RankReaders(log, stdout, stdout)

    def _open_stdout(self, rank: int, log: Reader) -> Reader:
        """Returns a reader that feeds both the rank's `log` and the transcript, where stderr must stay out of that."""
        if not self._transcript:
            return log
        readers = [partial(self._transcript.feed, rank)]
        stdout = Log(os.devnull, {}, self._ranks.reporting.scrubber, lambda *_: None, readers=readers)
        self._of_stdout.append(stdout)

        def write(data: bytes) -> None:
            log(data)
            if not self._of_servers:
                stdout.write(data)

        return write

    def open_for_servers(self) -> ServerOutput:
        """Opens the log for what is printed after the job's end."""
        self._of_servers = ServerOutput(self._ranks)
        return self._of_servers

    def _move_deadline(self) -> None:
        self.later_deadline = time.monotonic() + self._job["timeout_after_match"]["seconds"]

    def send_news(self) -> None:
        """Sends a launch's findings, or a step's last line."""
        for findings in self._findings.values():
            findings.send_settled()
        if self._is_step and (line := "".join(self.of_launcher.last_lines(1))) != self._shown:
            self._shown = line
            self._emit.send(Progress(event="progress", line=line))

    def close(self) -> None:
        for number in self._ranks.report_files:
            if number in self._findings:
                self._findings[number].feed_files(self._ranks.report_files[number].news())
        for rank, log in self._logs.items():
            for event in self._close(rank, log):
                self._emit.send(event)
        for log in self._of_stdout:
            log.close()
        if self._transcript:
            self._transcript.close()
        for findings in self._findings.values():
            findings.close()

    def _read_report_files(self, rank: int, sizes: dict[str, int] | None) -> None:
        """Reads them as a test starts or ends, so that each report is given to the test that ran."""
        files = self._ranks.report_files[rank]
        if rank in self._findings and (sizes is not None or files.are_likely):
            self._findings[rank].feed_files(files.news(sizes))

    def _path(self, rank: int | None) -> str:
        if self._is_step:
            return self._job["log"]
        if rank is not None:
            return f"{self._job['log']}/rank-{rank}.log"
        node = self._later_node()
        return f"{self._job['log']}/launcher-{node}.log" if node else f"{self._job['log']}/launcher.log"

    def _later_node(self) -> str | None:
        """This node's name, unless it is the job's first."""
        return None if 0 in self._ranks.own else own_share(self._job["placement"])["node"]

    def _close(self, rank: int | None, log: Log) -> Iterator[LogClosed | Excerpt | Trace]:
        """Closes a log. It is read again only if the job went wrong."""
        ranks = self._ranks
        if rank is not None:
            log.write(self._captured(rank))
            log.write(self._python_dumps(f"events-{rank}-crash-*"))
        if rank is not None and (files := ranks.report_files.get(rank)):
            files.copy_for_user()
            log.add_unread(files.text())
        log.close()
        has_failed = ranks.any_ended_badly or ranks.has_launcher_failed or ranks.reporting.had_trouble
        went_wrong = has_failed or self._job["debugged_rank"] is not None or self._has_ended_in_mpi(rank)
        text = log.text() if went_wrong else ""
        tail = self._tail(text) if went_wrong else "\n".join(log.last_lines(TAIL_LINES))
        closed = LogClosed(event="log", rank=rank, file=os.path.basename(log.path), tail=tail, counts=log.counts)
        if went_wrong and (words := fortran.last_words(tail) or self._launcher.last_words(text[-LAST_BYTES:])):
            closed["last_words"] = words
        if rank is None and (node := self._later_node()):
            if not os.path.getsize(log.path):  # a daemon seldom says anything
                os.unlink(log.path)
                return
            closed["node"] = node
        yield closed
        yield from self._excerpts(rank, text)
        yield from self._traces(rank, text)
        if went_wrong and rank is not None:
            yield from self._ending(rank, tail)

    def _excerpts(self, rank: int | None, text: str) -> Iterator[Excerpt]:
        reporting = self._ranks.reporting
        if not reporting.listener or rank is None:
            return
        for test in reporting.troubled_tests(rank):
            if (own := reporting.listener.own_output(text, test)) is not None:
                yield Excerpt(event="excerpt", rank=rank, test=test, text=self._tail(own))

    def _traces(self, rank: int | None, text: str) -> Iterator[Trace]:
        is_debugged = rank is not None and rank == self._job["debugged_rank"]
        dump = self._python_dumps("python-*").decode(errors="replace") if is_debugged else ""
        is_wrapped = self._job["wrappers"] or self._job["sanitizer"]
        pid = None if rank is None or is_wrapped else self._ranks.pids.get(rank)
        return self._trace_reader.read(text, rank, pid, dump)

    def _has_ended_in_mpi(self, rank: int | None) -> bool:
        """Without a launcher, only the note of its ending tells an MPI_Abort with the code 0 from a quotation."""
        pid = None if rank is None or self._job["ranks"] else self._ranks.pids.get(rank)
        return bool(rank is not None and pid and endings.of_process(self._ranks.scratch, rank, pid))

    def _ending(self, rank: int, tail: str) -> Iterator[Trace]:
        pid = self._ranks.pids.get(rank)
        if not (ending := endings.of_rank(self._job, self._ranks.scratch, rank, pid)):
            return
        has_script_raised = "Traceback (most recent call last)" in tail
        if ending.pid == pid or ending.has_used_mpi or not has_script_raised:
            yield self._trace_reader.of_ending(ending, rank, is_own=ending.pid == pid)

    def _tail(self, text: str) -> str:
        text = self._launcher.boilerplate.sub("", without_traces(text[-(1 << 18) :]))
        if listener := self._ranks.reporting.listener:
            text = listener.banners.sub("", text)
        return "\n".join(last_lines(text, TAIL_LINES))

    def _captured(self, rank: int) -> bytes:
        """What pytest was still holding back when the rank ended. See plugin/gpumatrix_capture.py."""
        paths = glob.glob(f"{glob.escape(self._ranks.scratch)}/events-{rank}-captured-*")
        text = "".join(map(last_text, sorted(paths, key=os.path.getmtime)))
        return f"\n[gpumatrix] pytest had captured:\n{text}\n".encode() if text else b""

    def _python_dumps(self, pattern: str) -> bytes:
        """The content of the matching scratch files into which Python has written its stacks."""
        content = b""
        for path in glob.glob(f"{glob.escape(self._ranks.scratch)}/{pattern}"):
            with open(path, "rb") as file:
                text = file.read()
            if b"most recent call first" in text:
                content += text
        return content
